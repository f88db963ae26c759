"""Passes under tf.data and Keras, which may repeat a loader and read ahead of their steps."""

import contextlib
import itertools
import json
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import wait_until

import tfmpload

FIT = {"verbose": 0, "shuffle": False}
TAILS = {"plain": lambda batches: batches, "prefetch": lambda batches: batches.prefetch(5)}


class Recorder(keras.Model):
    """Notes the batches of its steps."""

    def __init__(self):
        super().__init__()
        self.__dict__.update(trained=[], scored=[])
        self.compile("sgd", run_eagerly=True)

    def call(self, batch):
        return batch

    def train_step(self, batch):
        self.trained.append(np.ravel(batch).tolist())
        return {"loss": 0.0}

    def test_step(self, batch):
        self.scored.append(np.ravel(batch).tolist())
        return {"loss": 0.0}


@pytest.fixture(params=TAILS)
def tail(request):
    return TAILS[request.param]


@pytest.fixture
def data(make_dataset):
    def make(source=range(32), **options):
        options = {"batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 0, **options}
        return make_dataset(source, lambda item: item + tfmpload.rng().random(), **options)

    return make


def read(batches, count=None):
    return [batch.numpy().tolist() for batch in itertools.islice(batches, count)]


def test_each_epoch_over_take_is_a_new_one(data, tail):
    model, whole = Recorder(), data()
    model.fit(tail(data()).take(6), epochs=3, **FIT)
    assert model.trained == [batch for _ in range(3) for batch in read(whole)[:6]]


def test_a_look_behind_prefetch_is_a_look(data):
    dataset = data()
    iterator = iter(dataset.prefetch(4))
    first = read(iterator, 1)
    wait_until(lambda: dataset.loader.stats()["batches"] > 3)
    assert dataset.loader.batch_idx == 1
    del iterator
    assert read(dataset) == first + read(data())[1:]


@pytest.mark.parametrize("is_endless", [False, True])
def test_repeated_data_goes_on_through_fits_loops_looks_and_evaluations(data, tail, is_endless):
    source = tfmpload.Stream([32], range, endless=True) if is_endless else range(32)
    dataset, model = data(source), Recorder()
    batches = tail(dataset if is_endless else dataset.repeat())
    for steps in (3, 1, 4):
        model.fit(batches, steps_per_epoch=steps, epochs=2, **FIT)
        read(dataset, 1)
        model.evaluate(dataset, steps=8, verbose=0)
        model.trained += read(batches, 2)
    assert model.trained == read(data(source).repeat(), 22)


@pytest.mark.parametrize("steps, repeats", [(3, False), (7, False), (7, True)])
def test_validation_steps_score_the_same_rows_in_each_epoch(data, tail, steps, repeats):
    model, validation = Recorder(), tail(data().repeat() if repeats else data())
    model.fit(data(), epochs=3, validation_data=validation, validation_steps=steps, **FIT)
    assert model.scored == read(data(), steps) * 3


def test_whole_evaluations_get_new_draws(data, tail):
    model, whole = Recorder(), data()
    options = {"validation_data": tail(data().repeat()), "validation_steps": 8}
    model.fit(data(), epochs=3, **options, **FIT)
    assert model.scored == read(whole) + read(whole) + read(whole)


@pytest.mark.parametrize("end", ["steps_per_epoch", "stop_training", "set_status"])
def test_predict_gives_all_rows_wherever_the_loader_stands(data, tmp_path, end):
    dataset, model = data(shuffle=False), Recorder()
    callbacks = [tfmpload.CheckpointCallback(tmp_path, dataset)]
    if end == "steps_per_epoch":
        model.fit(dataset.repeat().prefetch(2), steps_per_epoch=5, callbacks=callbacks, **FIT)
    elif end == "stop_training":
        stop = lambda step, logs: setattr(model, "stop_training", step == 4)  # noqa: E731
        callbacks.insert(0, keras.callbacks.LambdaCallback(on_train_batch_end=stop))
        model.fit(dataset, callbacks=callbacks, **FIT)
    else:
        read(dataset, 5)
        dataset.loader.set_status(dataset.loader.get_status())
    first, second = (model.predict(dataset, verbose=0) for _ in range(2))
    assert np.floor(first).tolist() == np.floor(second).tolist() == list(range(32))
    assert first.tolist() != second.tolist()
    if end != "stop_training":  # That has left its pass, and with it the epoch.
        assert (dataset.loader.epoch, dataset.loader.batch_idx) == (0, 5)


def test_evaluating_the_training_data_in_a_callback_leaves_fit_whole(data, tail):
    dataset, model, scorer = data(), Recorder(), Recorder()
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: scorer.evaluate(dataset, verbose=0),
        on_train_batch_end=lambda step, logs: step == 1 and scorer.evaluate(dataset, verbose=0),
    )
    model.fit(dataset.repeat(), steps_per_epoch=4, epochs=3, callbacks=[score], **FIT)
    assert model.trained == read(data().repeat(), 12)
    assert sorted(np.floor(scorer.scored).ravel()) == sorted([*range(32)] * 6)


def test_a_status_behind_prefetch_is_the_loops(data):
    dataset = data()
    for step, _ in enumerate(dataset.map(tf.negative).prefetch(4), 1):
        wait_until(lambda: dataset.loader.stats()["batches"] >= min(step + 2, 8))  # noqa: B023
        status = json.loads(dataset.trackable.serialize())
        assert (status["epoch"], status["batch_idx"]) == divmod(step, 8)


def test_a_status_that_may_run_ahead_is_refused(data):
    dataset = data()
    for _ in dataset.unbatch().batch(3):
        with pytest.raises(tfmpload.StatusError, match="Unbatch"):
            dataset.loader.get_status()
    assert dataset.loader.get_status()["epoch"] == 1
    with pytest.raises(tfmpload.StatusError, match="After Unbatch"):
        next(dataset.trackable.follow(dataset.unbatch().batch(3)))

    iterator = iter(dataset.prefetch(2))
    tf.function(lambda batches: next(batches))(iterator)
    with pytest.raises(tfmpload.StatusError, match="follow"):
        dataset.trackable.serialize()


def test_a_status_behind_steps_that_hold_nothing_is_given(data):
    dataset = data()
    iterator = iter(dataset.map(tf.negative).filter(lambda _: True).enumerate().take(5))
    for step in range(1, 4):
        tf.function(lambda batches: next(batches))(iterator)
        assert dataset.loader.get_status()["batch_idx"] == step


def test_params_reach_the_next_batch_of_an_endless_dataset(make_dataset, tail):
    load = lambda _: float(tfmpload.sample_info().params.get("step", 0))  # noqa: E731
    dataset = make_dataset(tfmpload.Stream([9], range, endless=True), load, batch_size=1)
    model = Recorder()

    def steer(step, logs):
        dataset.loader.set_params({"step": len(model.trained) // 2})

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=steer)]
    model.fit(tail(dataset), epochs=2, steps_per_epoch=5, callbacks=callbacks, **FIT)
    assert model.trained == [[step // 2] for step in range(10)]
    for step, batch in enumerate(dataset.take(30), 10):
        assert batch == step // 2
        dataset.loader.set_params({"step": (step + 1) // 2})


@pytest.mark.parametrize("saves", [False, True])
def test_a_sampler_behind_prefetch_sees_what_the_callbacks_have_done(make_dataset, tmp_path, saves):
    chosen, model = [0], Recorder()
    dataset = make_dataset(np.arange(8.0), batch_size=1, sampler=lambda _: chosen * 4)

    def choose(epoch, logs):
        time.sleep(0.1)  # For tf.data to read ahead, as far as it is let.
        chosen[0] = epoch + 1

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=choose)]
    callbacks += [tfmpload.CheckpointCallback(tmp_path, dataset)] * saves
    model.fit(dataset.repeat().prefetch(2), epochs=3, steps_per_epoch=4, callbacks=callbacks, **FIT)
    assert model.trained == [[epoch] for epoch in range(3) for _ in range(4)]


@pytest.mark.parametrize("length", [7, None])
def test_a_pydatasets_hooks_run_in_each_epoch_of_fit(make_dataset, tail, tmp_path, length):
    class Levels(keras.utils.PyDataset):
        num_batches, level = length, 0

        def __getitem__(self, index):
            return np.array([self.level, index], "float32")

        def on_epoch_end(self):
            self.level += 1

    class Preempted(Exception):
        pass

    def trained(stop=None):
        def preempt(step, logs):
            if len(model.trained) == stop:
                raise Preempted

        dataset, model = make_dataset(Levels(), batch_size=None, num_workers=0), Recorder()
        saver = tfmpload.CheckpointCallback(tmp_path, dataset, every_steps=1)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=preempt), saver]
        options = {"epochs": 4, "steps_per_epoch": 3, "callbacks": callbacks, **FIT}
        with pytest.raises(Preempted) if stop else contextlib.nullcontext():
            model.fit(tail(dataset.repeat()), **options)
        return model.trained

    expected = [[step // 3, step % (length or 99)] for step in range(12)]
    # A resume restores the model's list too.
    assert [trained(stop=4), trained(stop=9), trained()] == [expected[:4], expected[:9], expected]


def test_checkpoints_of_a_stream_that_is_not_repeatable_are_refused_at_once(make_dataset, tmp_path):
    dataset, model = make_dataset(tf.data.Dataset.range(64).shuffle(64), batch_size=4), Recorder()
    with pytest.raises(tfmpload.StatusError, match="twice gave other items"):
        model.fit(dataset, callbacks=[tfmpload.CheckpointCallback(tmp_path, dataset)], **FIT)
    assert not model.trained
    model.fit(dataset, **FIT)
    assert sorted(np.ravel(model.trained)) == list(range(64))
