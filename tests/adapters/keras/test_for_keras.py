"""`for_keras` and both callbacks on one backend. test_backends.py runs this file on the others."""

import itertools
import time

import keras
import numpy as np
import pytest
import scipy.sparse
from models import Stateless

import tfmpload
from tfmpload import CheckpointCallback, Stream, for_keras

pytestmark = pytest.mark.filterwarnings("error:Your input ran out", "error:.shuffle=True. was")

BACKEND = keras.backend.backend()


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"It is about {backend}.")


@pytest.fixture
def data(make_loader):
    def make(source, load=None, **options):
        def noisy(item):
            return np.float32(np.cos(np.arange(6) * item) + tfmpload.rng().normal(size=6)), item % 3

        options = {"batch_size": 4, "seed": 0, "num_workers": 0, **options}
        return for_keras(make_loader(source, load or noisy, **options))

    return make


def growing():
    return range(10 + 4 * tfmpload.sample_info().epoch)


def classifier(*layers, **options):
    layers = layers or (keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))
    model = keras.Sequential([keras.layers.Dense(8), *layers, keras.layers.Dense(3, "softmax")])
    model.build((None, 6))
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", **options)
    return model


@pytest.mark.parametrize("execution", [1, 4])
def test_fit_takes_the_right_steps(data, execution):
    model = classifier(keras.layers.Identity(), steps_per_execution=execution)
    for source, options, steps, epoch in [
        (range(10), {}, 9, 3),
        (growing, {}, 3 + 4 + 5, 3),
        (range(10), {"steps_per_epoch": 4}, 12, 4),
        (Stream([5], range, endless=True), {"steps_per_epoch": 4}, 12, 9),
    ]:
        training, validation, before = data(source), data(growing), int(model.optimizer.iterations)
        history = model.fit(training, validation_data=validation, epochs=3, verbose=0, **options)
        assert int(model.optimizer.iterations) - before == steps
        assert len(history.history["val_loss"]) == validation.loader.epoch == 3
        assert training.loader.epoch >= epoch if options else training.loader.epoch == epoch


def test_an_earlier_keras_counts_a_streams_steps_right(data, monkeypatch, tmp_path):
    monkeypatch.setattr(keras, "__version__", min(keras.__version__, "3.15.1"))
    model, training = classifier(keras.layers.Identity()), data(growing)
    checkpoint = CheckpointCallback(tmp_path, training)
    model.fit(training, validation_data=data(growing), callbacks=[checkpoint], verbose=0)
    assert int(model.optimizer.iterations) == 3
    model.fit(training, verbose=0)
    assert int(model.optimizer.iterations) == 3 + 4


def test_a_sparse_matrix_is_predicted_as_its_dense_form(make_loader):
    matrix = scipy.sparse.random(10, 6, 0.4, "csr", np.float32, 0)
    inputs = keras.Input((6,), sparse=BACKEND != "torch")
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    found = model.predict(for_keras(make_loader(matrix, batch_size=5, num_workers=0)), verbose=0)
    assert np.allclose(found, matrix @ model.get_weights()[0], atol=1e-6)


def test_predict_keeps_the_order_and_class_weight_counts(data):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.ones((1, 1))])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    for source in (range(12), lambda: range(12)):
        numbers = data(source, lambda item: (np.float32([item]), np.int32(item % 2)), num_workers=1)
        assert model.predict(numbers, verbose=0).ravel().tolist() == list(range(12))
        assert model.evaluate(numbers, verbose=0) == pytest.approx(5)
        history = model.fit(numbers, class_weight={0: 0.0, 1: 4.0}, verbose=0)
        assert history.history["loss"] == [pytest.approx(10)]
    with pytest.raises(ValueError, match="returns the y"):
        model.fit(numbers, np.zeros(12))
    with pytest.raises(TypeError, match="for_keras needs batch_size"):
        for_keras(range(3))


class Crash(Exception):
    pass


class Crasher(Stateless):
    """Lets each run take one step, and ends it before the next, or in the validation."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.on_test_begin()

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1

    def on_test_begin(self, logs=None):
        if self.steps:
            raise Crash


class Steering(keras.callbacks.Callback):
    """The weights decide how long an epoch is, and what `load` adds."""

    count = None

    def on_epoch_begin(self, epoch, logs=None):
        self.count = 4 + 4 * epoch + int(abs(self.model.get_weights()[0][0, 0]) * 1e6) % 2 * 2
        self.loader.set_params({"shift": epoch})

    def order(self, epoch):
        return np.random.permutation(20)[: self.count or 2]


@pytest.mark.parametrize("steps", [None, 3])
def test_a_steered_fit_resumes_after_every_step(data, tmp_path, steps):
    def load(item):
        return np.float32(np.arange(6) + tfmpload.sample_info().params.get("shift", 9)), item % 3

    def fit(name, *callbacks):
        steering = Steering()
        training = data(range(20), load, sampler=steering.order, batch_size=2)
        steering.loader = training.loader
        checkpoint = CheckpointCallback(tmp_path / name, training, every_steps=1)
        options = {"epochs": 2, "steps_per_epoch": steps, "verbose": 0}
        model.fit(training, callbacks=[steering, *callbacks, checkpoint], **options)
        return training.loader.get_status(), [each.tobytes() for each in model.get_weights()]

    model = classifier(keras.layers.Identity())
    model.optimizer.build(model.trainable_variables)
    start = [(each, each.numpy()) for each in model.variables + model.optimizer.variables]
    expected = fit("unbroken")
    assert expected[0]["step"] in ((6, 7, 8) if steps is None else (6,))
    for variable, value in start:
        variable.assign(value)
    for crashes in itertools.count():
        try:
            assert fit("broken", Crasher()) == expected and crashes >= 5
            break
        except Crash:
            assert crashes < 9


def sweep(data, folder, model, source=range(10), **options):
    """Checks that a crash after every step changes no bit. Returns the number of crashes."""

    def fit(name, *callbacks):
        training, validation = data(source, shuffle=True, drop_remainder=True), data(range(4))
        checkpoint = CheckpointCallback(folder / name, training, every_steps=1)
        options.update(epochs=2, verbose=0, class_weight={0: 1.0, 1: 0.3, 2: 2.5})
        history = model.fit(
            training, validation_data=validation, callbacks=[*callbacks, checkpoint], **options
        )
        return history.history, [each.numpy().tobytes() for each in variables()]

    def variables():
        return model.variables + model.optimizer.variables

    def assign(values):
        for variable, value in zip(variables(), values, strict=True):
            variable.assign(value)

    model.optimizer.build(model.trainable_variables)
    first = [each.numpy() for each in variables()]
    keras.utils.set_random_seed(0)
    unbroken = fit("unbroken")
    assign(first)
    keras.utils.set_random_seed(0)
    for crashes in itertools.count():
        try:
            assert fit("broken", Crasher()) == unbroken
            return crashes
        except Crash:  # A new process would know nothing of this one. A new model compiles anew.
            assign([np.ones_like(each) for each in first])
            model.optimizer.learning_rate = 0.02
            keras.utils.set_random_seed(crashes + 1)
            assert crashes < 20


@pytest.mark.parametrize(
    ("source", "options", "execution", "crashes"),
    [
        (range(10), {}, 1, 4),
        (growing, {}, 1, 5),
        (range(14), {}, 2, 4),
        (range(14), {"steps_per_epoch": 2}, 1, 4),
    ],
    ids=["sized", "stream", "steps_per_execution", "steps_per_epoch"],
)
def test_a_crash_after_any_step_changes_no_bit(data, tmp_path, source, options, execution, crashes):
    model = classifier(steps_per_execution=execution)
    assert sweep(data, tmp_path, model, source, **options) == crashes


def damaged(item):
    """In batches of two from 13 items, the first, the fourth and the last have no good one."""
    if item in (0, 1, 6, 7, 12):
        raise OSError("It is damaged.")
    return np.float32(np.cos(np.arange(6) * item) + tfmpload.rng().normal(size=6)), item % 3


@pytest.mark.parametrize(
    ("source", "options", "execution", "crashes"),
    [
        (range(13), {}, 1, 8),
        (lambda: range(13), {}, 1, 8),
        (range(13), {}, 3, 4),
        (range(13), {"steps_per_epoch": 3}, 1, 6),
    ],
    ids=["sized", "stream", "steps_per_execution", "steps_per_epoch"],
)
def test_nor_does_one_between_dropped_batches(data, tmp_path, source, options, execution, crashes):
    def dropping(own, **given):
        return data(own, damaged, batch_size=2, on_error="drop") if given else data(own)

    model = classifier(keras.layers.Identity(), steps_per_execution=execution)
    assert sweep(dropping, tmp_path, model, source, **options) == crashes
    assert int(model.optimizer.iterations) == 2 * options.get("steps_per_epoch", 4)


def test_dropped_batches_are_left_out_and_predict_refuses_replaced_samples(data):
    model = classifier(keras.layers.Identity())
    training, others = (data(range(13), damaged, batch_size=2, on_error="drop") for _ in "ab")
    model.fit(training, validation_data=others, epochs=3, verbose=0)
    assert (int(model.optimizer.iterations), training.loader.epoch) == (12, 3)
    assert (len(model.predict(others, verbose=0)), others.loader.epoch) == (8, 4)
    replacing = data(range(13), damaged, on_error="replace")
    with pytest.raises(ValueError, match="another one's prediction"):
        model.predict(replacing, verbose=0)
    assert np.isfinite(model.evaluate(replacing, verbose=0))


@only_on("jax")
def test_it_resumes_on_several_devices_and_with_the_read_ahead(data, tmp_path, monkeypatch):
    from keras.src.backend.jax.trainer import JAXEpochIterator

    batches = JAXEpochIterator._get_iterator
    if ahead := getattr(JAXEpochIterator, "_one_batch_ahead_iterator", None):  # Since Keras 3.14.
        monkeypatch.setattr(JAXEpochIterator, "_get_iterator", lambda it: ahead(it, batches(it)))
    devices = keras.distribution.list_devices()
    assert len(devices) == 2
    with keras.distribution.DataParallel(devices=devices).scope():
        assert sweep(data, tmp_path, classifier(), growing) == 5


@only_on("torch")
def test_it_resumes_torchs_own_modules_and_with_the_read_ahead(data, tmp_path, monkeypatch):
    import torch

    from tfmpload.adapters.keras.backends.torch import BACKEND, one_ahead

    def with_a_worker(source, **options):
        return data(source, num_workers=int("shuffle" in options), **options)

    tensors = BACKEND.tensors
    monkeypatch.setattr(BACKEND, "tensors", lambda *given, **how: one_ahead(tensors(*given, **how)))
    module = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(8, momentum=0.5), torch.nn.Dropout())
    model = classifier(keras.layers.TorchModuleWrapper(module, output_shape=(None, 8)))
    fit = model.fit
    vars(model)["fit"] = lambda *given, **how: norm.reset_running_stats() or fit(*given, **how)
    assert sweep(with_a_worker, tmp_path, model) == 4


@pytest.mark.parametrize(("seconds", "is_starved"), [(0.02, True), (0, False)])
def test_monitor_tells_a_starved_model_from_a_fed_one(data, seconds, is_starved):
    def load(item):
        time.sleep(seconds)
        return np.zeros(6, np.float32), 0

    training = data(range(40), load)
    step = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: time.sleep(0.02 - seconds)
    )
    callbacks = [tfmpload.Monitor(training), step]
    history = classifier(keras.layers.Identity()).fit(
        training, epochs=2, callbacks=callbacks, verbose=0
    )
    assert (history.history["input_wait"][1] > 0.4) == is_starved


@pytest.mark.skipif(BACKEND == "tensorflow", reason="test_dataset.py has this for TensorFlow.")
def test_a_large_batch_reaches_the_backend_in_its_slot_and_keeps_that(data):
    from keras.src.trainers.data_adapters import get_data_adapter
    from support import in_shared_memory

    images = data(range(80), lambda item: np.full((256, 256), item, np.float32), num_workers=1)
    adapter = get_data_adapter(x=images, class_weight=None)
    if BACKEND == "jax":
        batches = list(map(pytest.importorskip("jax").device_put, adapter.get_jax_iterator()))
    else:
        batches = list(adapter.get_torch_dataloader())
    arrays = list(map(np.asarray, batches))
    assert np.concatenate(arrays)[:, -1, -1].tolist() == list(range(80))
    assert all(map(in_shared_memory, arrays[10:]))
