"""What `for_keras` takes, and what takes its result. test_backends.py runs it on every backend."""

import copy
import itertools

import keras
import numpy as np
import pytest

import tfmpload
from tfmpload import CheckpointCallback, Loader, for_keras

pytestmark = pytest.mark.filterwarnings("error:Your input ran out")

INLINE = {"seed": 0, "num_workers": 0}
X = np.random.default_rng(0).normal(size=(22, 4)).astype(np.float32)
Y = X.sum(1)


def regressor(*layers, shape=(4,), **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def weights_of(model):
    return [each.tobytes() for each in model.get_weights()]


def test_it_takes_a_loaders_arguments_and_can_be_looked_at():
    data = for_keras((X, Y), lambda pair: (pair[0] * 2, pair[1]), batch_size=8, **INLINE)
    assert len(data) == 3 and np.array_equal(next(iter(data))[0], X[:8] * 2)
    assert np.array_equal(np.concatenate([y for _, y in data]), Y) and data.loader.epoch == 1
    assert copy.deepcopy(data).loader is data.loader
    endless = for_keras(tfmpload.Stream([3], range, endless=True), batch_size=2, **INLINE)
    with pytest.raises(TypeError, match="has no len"):
        len(endless or ())
    with pytest.raises(TypeError, match="pass shuffle to the Loader itself"):
        for_keras(data.loader, shuffle=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'workers'"):
        for_keras(X, batch_size=2, workers=2)


@pytest.mark.parametrize("kind", ["collate", "generator", "sampler", "list"])
def test_batches_that_the_user_pads_need_no_signature(make_loader, kind):
    def pad(rows):
        longest = max(map(len, rows))
        padded = np.stack([np.pad(row, ((0, longest - len(row)), (0, 0))) for row in rows])
        return padded, padded.sum((1, 2))

    rows = [np.ones((length, 2), np.float32) for length in [3] * 9 + list(range(4, 10))]
    batches = [pad(rows[start : start + 3]) for start in range(0, len(rows), 3)]
    loader = {
        "collate": lambda: make_loader(rows, batch_size=3, collate=pad),
        "generator": lambda: make_loader(lambda: iter(batches), batch_size=None),
        "sampler": lambda: Loader(
            rows, batch_size=3, collate=pad, sampler=lambda _: range(15), **INLINE
        ),
        "list": lambda: Loader(batches, batch_size=None, **INLINE),
    }[kind]()
    model = regressor(keras.layers.GlobalAveragePooling1D(), shape=(None, 2))
    expected = np.concatenate([keras.ops.convert_to_numpy(model(x)) for x, _ in batches])
    data = for_keras(loader)
    assert np.allclose(model.predict(data, verbose=0), expected, atol=1e-6)
    model.fit(data, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 10


def test_an_optional_input_may_be_none(make_loader, tmp_path):
    class Either(keras.Layer):
        def call(self, a, b=None):
            return a if b is None else a + b

    inputs = {name: keras.Input((4,), name=name, optional=name == "b") for name in "ab"}
    model = keras.Model(inputs, keras.layers.Dense(1)(Either()(inputs["a"], inputs["b"])))
    model.compile("sgd", "mse")
    data = for_keras(make_loader(range(22), lambda n: ({"a": X[n], "b": None}, Y[n]), batch_size=8))
    model.fit(
        data, callbacks=[CheckpointCallback(tmp_path, data), tfmpload.Monitor(data)], verbose=0
    )
    kernel, bias = model.get_weights()
    assert int(model.optimizer.iterations) == 3
    assert np.allclose(model.predict(data, verbose=0), X @ kernel + bias, atol=1e-5)


@pytest.mark.parametrize("execution", [1, 2])
def test_a_bad_file_leaves_the_model_as_it_was(execution):
    def load(index):
        if index == bad:
            raise OSError("It is damaged.")
        return X[index], Y[index]

    model = regressor(keras.layers.BatchNormalization(), steps_per_execution=execution)
    model.fit(X, Y, verbose=0)
    before, expected = weights_of(model), model.predict(X, verbose=0)
    for bad, call in itertools.product([0, 5, 13], [model.predict, model.evaluate]):  # noqa: B007
        with pytest.raises(Exception, match="It is damaged"):
            call(for_keras(range(22), load, batch_size=4, **INLINE), verbose=0)
        assert weights_of(model) == before
    assert np.array_equal(model.predict(X, verbose=0), expected)


@pytest.mark.parametrize("stated", [22, 9, 40])
def test_an_iterables_len_is_shown_and_cuts_nothing(stated):
    class Rows:
        def __iter__(self):
            return zip(X, Y, strict=True)

        def __len__(self):
            return stated

    data, model = for_keras(Rows(), batch_size=4, **INLINE), regressor()
    history = model.fit(data, validation_data=data, epochs=2, verbose=0)
    assert history.params["steps"] == len(data) == -(-stated // 4)
    assert int(model.optimizer.iterations) == 12 and len(model.predict(data, verbose=0)) == 22


def test_fit_resumes_with_an_endless_sampler(tmp_path):
    def endless(epoch):
        while True:
            yield from np.random.randint(0, 22, 1000).tolist()

    def fit(folder, *callbacks):
        data, model = for_keras((X, Y), batch_size=4, sampler=endless, **INLINE), regressor()
        callbacks = [*callbacks, CheckpointCallback(tmp_path / folder, data, every_steps=1)]
        model.fit(data, steps_per_epoch=3, epochs=3, callbacks=callbacks, verbose=0)
        return weights_of(model), data.loader.global_step

    def crash(batch, logs):
        if next(steps) == 4:
            raise ZeroDivisionError

    steps = itertools.count()
    with pytest.raises(ZeroDivisionError):
        fit("broken", keras.callbacks.LambdaCallback(on_train_batch_begin=crash))
    assert fit("broken") == (expected := fit("unbroken")) and expected[1] == 9


def test_make_dataset_points_to_for_keras_without_tensorflow(run_script):
    script = "import sys, tfmpload; sys.modules['tensorflow'] = None; tfmpload.make_dataset([1])"
    assert "call tfmpload.for_keras" in run_script(script, returncode=1).stderr
