"""`adapt`, KerasTuner and KerasHub take what `for_keras` returns."""

import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from optional import HUB_PYTHON, needs_hub
from support import environment

import tfmpload
from tfmpload import for_keras

INLINE = {"batch_size": 8, "seed": 0, "num_workers": 0}
X = np.random.default_rng(0).normal(3, 2, size=(22, 4)).astype(np.float32)
WORDS = ["red", "green", "blue"] * 7 + ["rare"]


def test_normalization_adapts_to_every_sample():
    labelled = X if keras.__version__.startswith("3.12.") else (X, X[:, 0])  # It takes no labels.
    for source, axis, values in [(labelled, -1, X), (X[:, 0], None, X[:, 0])]:
        (layer := keras.layers.Normalization(axis)).adapt(for_keras(source, **INLINE))
        assert np.allclose(np.ravel(layer.mean), values.mean(0), atol=1e-5)
        assert np.allclose(np.ravel(layer.variance), values.var(0), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("TextVectorization", WORDS), ("StringLookup", WORDS), ("IntegerLookup", np.arange(22) % 9)],
)
def test_a_vocabulary_is_that_of_the_whole_array(kind, values):
    ours, theirs, early = (getattr(keras.layers, kind)() for _ in range(3))
    ours.adapt(for_keras(values, **INLINE))
    theirs.adapt(values)
    early.adapt(for_keras(values, **INLINE), steps=1)
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    assert len(early.get_vocabulary()) == len(ours.get_vocabulary()) - 1


def test_discretization_and_a_feature_space_adapt():
    (layer := keras.layers.Discretization(num_bins=2)).adapt(for_keras(X, **INLINE))
    assert layer.bin_boundaries == [pytest.approx(np.median(X), abs=0.3)]
    features = {"size": "float_normalized", "color": "string_categorical"}
    space = keras.utils.FeatureSpace(features)
    space.adapt(for_keras({"size": X[:, 0], "color": WORDS}, **INLINE))
    assert np.allclose(space.preprocessors["size"].mean, X[:, 0].mean())
    assert set(WORDS) < set(space.preprocessors["color"].get_vocabulary())


def test_adapt_takes_it_on_jax_where_keras_imports_tensorflow_late(run_script, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    script = """
        import keras, numpy as np, tfmpload
        data = tfmpload.for_keras(np.arange(9, dtype="f")[:, None], batch_size=4)
        (layer := keras.layers.Normalization()).adapt(data)
        print(np.ravel(layer.mean))
    """
    assert run_script(script).stdout.splitlines()[-1] == "[4.]"


def test_keras_tuner_trains_every_trial_on_whole_epochs(make_loader, tmp_path):
    import keras_tuner

    def build(hp):
        models.append(model := keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
        model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.0, 0.01])), "mse")
        return model

    class Holder(keras.callbacks.Callback):
        def __init__(self, data):
            super().__init__()
            self.data = data

    models, pairs = [], (X, X.sum(1))
    training = for_keras(make_loader(pairs, tuple, batch_size=8, shuffle=True))
    validation = for_keras(pairs, **INLINE)
    tuner = keras_tuner.GridSearch(build, "val_loss", directory=tmp_path)
    callbacks = [tfmpload.Monitor(training), Holder(validation)]
    tuner.search(training, validation_data=validation, epochs=2, callbacks=callbacks, verbose=0)
    assert [int(each.optimizer.iterations) for each in models[1:]] == [6, 6]
    assert tuner.get_best_hyperparameters()[0]["rate"] == 0.01


@needs_hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("backend", "hidden", "tests"),
    [
        ("tensorflow", "grain", ""),
        ("jax", "tensorflow", ""),
        ("jax", "grain", "language_model and own"),
    ],
)
def test_keras_hub(backend, hidden, tests):
    """Its tasks use tf.data where TensorFlow is installed, and otherwise Grain."""
    start = f"import sys, pytest; sys.modules[{hidden!r}] = None; sys.exit(pytest.main())"
    file = Path(__file__).with_name("keras_hub_cases.py")
    result = subprocess.run(
        [HUB_PYTHON, "-c", start, file, "-k", tests, "-q", "-p", "no:cacheprovider"],
        env=environment(KERAS_BACKEND=backend),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
