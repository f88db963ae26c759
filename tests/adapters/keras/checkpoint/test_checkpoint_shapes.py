"""A resume is bit-identical whichever shape of batch it meets first.

Set TFMPLOAD_SWEEP=1 to resume after every step of an epoch, for more sizes.
"""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmpload

pytestmark = pytest.mark.timeout(240)

IS_SWEEP = bool(os.environ.get("TFMPLOAD_SWEEP"))
SIZES = [(29, 8), (31, 7), (33, 10), (23, 6)] if IS_SWEEP else [(29, 8)]


def trained(folder, length, rows, *, is_padded, jit, stop_at=None):
    def load(item):
        width = 3 + item * 7 % 5 * 3 if is_padded else 3
        return np.float32(np.random.normal(item % 3, 1, (width, 5))), item % 3

    def stop(step, logs):
        model.stop_training = int(model.optimizer.iterations) == stop_at

    keras.utils.set_random_seed(0)
    options = {"collate": tfmpload.Pad() if is_padded else None, "shuffle": True, "num_workers": 0}
    dataset = tfmpload.make_dataset(range(length), load, batch_size=rows, seed=0, **options)
    validation = tfmpload.make_dataset(range(8), load, batch_size=3, seed=1, **options)
    layers = keras.layers
    hidden = [layers.Dense(8), layers.GlobalAveragePooling1D(), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((None, 5)), *hidden, layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=jit)
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=stop),
        tfmpload.CheckpointCallback(folder, dataset),
    ]
    history = model.fit(
        dataset, validation_data=validation, epochs=2, verbose=0, shuffle=False, callbacks=callbacks
    )
    return [weights.tobytes() for weights in model.get_weights()], history.history


@pytest.mark.parametrize(("length", "rows"), SIZES)
@pytest.mark.parametrize("is_padded", [False, True], ids=["fixed", "padded"])
@pytest.mark.parametrize("jit", [False, True], ids=["graph", "xla"])
def test_a_resume_is_exact_whatever_shape_comes_first(tmp_path, length, rows, is_padded, jit):
    options = {"length": length, "rows": rows, "is_padded": is_padded, "jit": jit}
    whole = trained(tmp_path / "whole", **options)
    before_the_short_one = length // rows
    for step in range(1, before_the_short_one + 3) if IS_SWEEP else [before_the_short_one]:
        trained(tmp_path / str(step), stop_at=step, **options)
        assert trained(tmp_path / str(step), **options) == whole, f"resumed after step {step}"


@pytest.mark.parametrize("loses_shapes", [False, True])
def test_a_model_that_needs_static_sizes_still_trains(tmp_path, loses_shapes):
    class NeedsSizes(keras.layers.Layer):
        def call(self, inputs):
            return tf.reshape(inputs, [int(inputs.shape[0]), int(inputs.shape[1])])

    def through_numpy(*batch):
        return tuple(tf.numpy_function(np.copy, [part], part.dtype) for part in batch)

    dataset = tfmpload.make_dataset((np.ones((10, 2), "f"), np.ones((10, 1), "f")), batch_size=4)
    model = keras.Sequential([NeedsSizes(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [tfmpload.CheckpointCallback(tmp_path, dataset)]
    data = dataset.map(through_numpy) if loses_shapes else dataset
    model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=callbacks)
    model.train_on_batch(np.ones((3, 2), "f"), np.ones((3, 1), "f"))
    assert int(model.optimizer.iterations) == 7
