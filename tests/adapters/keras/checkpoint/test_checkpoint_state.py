"""A checkpoint leaves nothing out, and a resume never misleads."""

import functools
import shutil
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.callbacks.callback_list import CallbackList
from keras.src.trainers.epoch_iterator import EpochIterator
from models import data, fit, plain, stop_after
from support import FIXTURES

import tfmpload
from tfmpload import CheckpointCallback, StatusError

FIXTURE = FIXTURES / "checkpoint-format-2.npz"


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tfmpload"]


def make_scattered(run_eagerly=False):
    """Its state lies in every place but those that Keras lists."""
    keras.utils.set_random_seed(0)
    in_a_closure = tf.Variable(0.0)

    class Scattered(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = plain()
            self.optimizers = [keras.optimizers.SGD(0.01, 0.9)]
            self.parts = {"more": (keras.optimizers.RMSprop(),), "count": tf.Variable(0)}
            self.box = types.SimpleNamespace(head=plain(), noise=tf.random.Generator.from_seed(1))
            self.beta = tf.Variable(0.0, trainable=False)
            self.compile(run_eagerly=run_eagerly)

        def train_step(self, batch):
            self.beta.assign_add(0.1), in_a_closure.assign_add(0.1)
            self.parts["count"].assign_add(1)
            shift = self.beta + in_a_closure + self.box.noise.normal([])
            weights = self.net.trainable_weights + self.box.head.trainable_weights
            with tf.GradientTape() as tape:
                guess = self.net(batch[0]) + self.box.head(batch[0])
                loss = tf.reduce_mean((guess + shift - batch[1]) ** 2)
            gradients = tape.gradient(loss, weights)
            for optimizer in (self.net.optimizer, self.optimizers[0], self.parts["more"][0]):
                optimizer.apply(gradients, weights)
            return {"error": loss}

        def result(self):
            weights = self.net.get_weights() + self.box.head.get_weights()
            return [each.tobytes() for each in weights], int(self.parts["count"])

    return Scattered()


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_all_state_that_the_model_reaches_is_saved(tmp_path, caplog, run_eagerly):
    whole = fit(make_scattered(run_eagerly), tmp_path / "whole", 2)
    fit(make_scattered(run_eagerly), tmp_path / "broken", 2, stop_after(6))
    assert fit(make_scattered(run_eagerly), tmp_path / "broken", 2).result() == whole.result()
    [line] = said(caplog)
    assert line.endswith("broken/checkpoint-00000002.npz: epoch 1, after 2 of its steps.")


def test_format_2_is_still_read(tmp_path, caplog):
    """The fixture is this script's checkpoint after two steps of its second epoch."""
    whole = fit(make_scattered(), tmp_path / "whole", 2)
    shutil.copy(FIXTURE, tmp_path / "checkpoint-1.npz")
    resumed = fit(make_scattered(), tmp_path, 2)
    assert resumed.result()[1] == 8 and len(said(caplog)) == 1
    assert resumed.box.head.get_weights()[0] == pytest.approx(whole.box.head.get_weights()[0], 1e-4)


def test_state_that_has_come_gone_or_changed_its_shape_is_named(tmp_path, caplog):
    def having(**variables):
        model = plain()
        for name, value in variables.items():
            setattr(model, name, tf.Variable(value, trainable=False))
        return model

    fit(having(old=1.0, kept=1.0), tmp_path, 1)
    with pytest.raises(StatusError, match=r"in model\.kept, .*\(\) float32 there .*\(2,\)"):
        fit(having(kept=[1.0, 2.0]), tmp_path, 2)
    with pytest.raises(StatusError, match=r"values for model\.old, and the script has no such"):
        fit(having(new=1.0, kept=1.0), tmp_path, 2)
    fit(having(old=1.0, new=1.0, kept=1.0), tmp_path, 2)
    assert "nothing for model.new," in caplog.text


def test_a_generator_and_a_number_that_a_callback_changes_in_the_model_are_saved(tmp_path):
    def run(folder, *callbacks):
        model = plain()
        model.warmth, model.noise = 0.0, np.random.default_rng(0)

        def change(step, logs):
            model.warmth += model.noise.random()

        hook = keras.callbacks.LambdaCallback(on_train_batch_end=change)
        return fit(model, folder, 2, hook, *callbacks).warmth

    run(tmp_path / "broken", stop_after(6))
    assert run(tmp_path / "broken") == run(tmp_path / "whole")


class Noise(keras.layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.mark.parametrize(
    ("layer", "draw", "eagerly", "place"),
    [
        (Noise, abs, False, "in the model (RandomStandardNormal), so"),
        (Noise, abs, True, "in the model (RandomStandardNormal), so"),
        (keras.layers.Identity, tf.random.shuffle, True, "ops in the dataset's map, so"),
        (keras.layers.Identity, keras.layers.GaussianNoise, True, "ops in the dataset's map, so"),
        (lambda: keras.layers.Dropout(0.5), abs, False, None),
        (lambda: keras.layers.Dropout(0.5), abs, True, None),
    ],
)
def test_a_random_op_whose_state_cant_be_saved_is_named_once_at_the_first_save(
    tmp_path, caplog, layer, draw, eagerly, place
):
    if isinstance(draw, type):
        draw = functools.partial(draw(0.1), training=True)
    model, early = keras.Sequential([layer(), keras.layers.Dense(1)]), []
    model.compile("sgd", "mse", run_eagerly=eagerly)
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: early.append(len(said(caplog))))
    fit(model, tmp_path, 2, look, through=lambda data: data.map(lambda x, y: (draw(x), y)))
    assert early == [0, bool(place)]
    assert [place in line for line in said(caplog)] == [True] * bool(place)


def test_a_finished_run_says_each_time_that_it_trains_nothing(tmp_path, caplog):
    for _ in range(3):
        fit(plain(), tmp_path, 1)
    assert len(said(caplog)) == 2
    assert all(str(tmp_path) in each and "trains nothing" in each for each in said(caplog))


def test_a_rate_that_the_script_has_changed_counts_with_a_line(tmp_path, caplog):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    fit(plain(0.5), tmp_path, 1, halve)
    assert float(fit(plain(0.5), tmp_path, 2).optimizer.learning_rate) == 0.25
    assert "learning rate" not in caplog.text
    assert float(fit(plain(0.125), tmp_path, 3).optimizer.learning_rate) == 0.125
    assert "model.optimizer is now the script's, 0.125" in caplog.text


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_prefetch_to_device_trains_and_resumes_exactly(tmp_path, steps_per_epoch):
    def run(folder, *callbacks):
        keras.utils.set_random_seed(0)
        model, dataset = plain(), data(num_workers=1)
        to_device = tf.data.experimental.prefetch_to_device("/cpu:0", 2)
        history = model.fit(
            (dataset.repeat() if steps_per_epoch else dataset).apply(to_device),
            validation_data=data(seed=1).apply(to_device),
            epochs=3,
            steps_per_epoch=steps_per_epoch,
            callbacks=[*callbacks, tfmpload.Monitor(dataset), CheckpointCallback(folder, dataset)],
            verbose=0,
            shuffle=False,
        )
        dataset.loader.close()
        if not callbacks:
            assert 0 <= history.history.pop("input_wait")[-1] <= 1
        return int(model.optimizer.iterations), model.get_weights()[0].tobytes(), history.history

    whole = run(tmp_path / "whole")
    run(tmp_path / "broken", stop_after(5))
    assert run(tmp_path / "broken") == whole
    assert whole[0] == 3 * (steps_per_epoch or 4)


def test_tensorboard_goes_on_counting(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    for callbacks in ([stop_after(5)], []):
        board = keras.callbacks.TensorBoard(tmp_path / "logs", update_freq=1)
        fit(plain(), tmp_path / "run", 2, board, *callbacks)
    files = (tmp_path / "logs/train").iterdir()
    events = [event for path in files for event in EventFileLoader(str(path)).Load()]
    steps = [e.step for e in events for value in e.summary.value if value.tag == "batch_loss"]
    assert sorted(steps) == list(range(1, 9))


@pytest.mark.parametrize("change", ["renamed", "unused", "no initial epoch", "async"])
def test_a_keras_that_has_changed_is_refused_before_a_wrong_save(tmp_path, monkeypatch, change):
    fit(plain(), tmp_path, 1)
    model, steps, before = plain(), EpochIterator._enumerate_iterator, list(tmp_path.iterdir())

    def iterate(self):
        self._epoch_iterator = steps(self)
        return self

    if change in ("renamed", "unused"):
        monkeypatch.setattr(EpochIterator, "__iter__", iterate)
    if change == "renamed":
        monkeypatch.delattr(EpochIterator, "_enumerate_iterator")
    elif change == "no initial epoch":
        ignored = property(lambda self: None, lambda self, value: None)
        monkeypatch.setattr(type(model), "_initial_epoch", ignored, raising=False)
    elif change == "async":
        always = property(lambda self: True, lambda self, value: None)
        monkeypatch.setattr(CallbackList, "_async_train", always, raising=False)
    with pytest.raises(tfmpload.Error, match="can't resume it exactly"):
        fit(model, tmp_path, 3)
    assert list(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", ["CheckpointCallback", "Monitor"])
def test_a_model_of_keras_2_is_refused(tmp_path, name):
    from tensorflow.python import keras as keras_2  # The copy of it that TensorFlow still ships.

    dataset = data()
    callback = getattr(tfmpload, name)(*[tmp_path][name == "Monitor" :], dataset)
    with pytest.raises(tfmpload.Error, match=f"{name} needs Keras 3"):
        callback.set_model(keras_2.Sequential())
