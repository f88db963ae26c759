"""Ways to hand a Python iterator's batches to tf.data. None of them copies an aligned array."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.workloads import Workload


def dtypes(workload: Workload) -> tuple[tf.DType, ...]:
    return tf.as_dtype(workload.dtype), tf.int64, *[tf.uint8] * bool(workload.image_shape)


def to_dataset(batches: Iterator[Any], workload: Workload, via: str) -> tf.data.Dataset:
    """Wrap `batches`.

    `via` is "signature" or "types", for `from_generator` with `output_signature` or with the
    older `output_types`; "dlpack", for `from_generator` on tensors that DLPack wraps; or
    "numpy_function", which calls `next`.
    """
    types = dtypes(workload)
    shapes: tuple[Any, ...] = (workload.batch_shape, (workload.batch_size,))
    if workload.image_shape:
        shapes += ((workload.batch_size, *workload.image_shape),)
    if via == "numpy_function":

        def next_arrays() -> list[np.ndarray]:
            return [np.asarray(part) for part in next(batches)]

        ticks = tf.data.Dataset.from_tensors(0).repeat()
        return ticks.map(lambda _: tuple(tf.numpy_function(next_arrays, [], types)))
    if via == "dlpack":
        parts = (tuple(map(_from_dlpack, batch)) for batch in batches)
    else:
        parts = (tuple(map(np.asarray, batch)) for batch in batches)
    if via == "types":
        return tf.data.Dataset.from_generator(lambda: parts, types, shapes)
    signature = tuple(map(tf.TensorSpec, shapes, types))
    return tf.data.Dataset.from_generator(lambda: parts, output_signature=signature)


def _from_dlpack(array: Any) -> tf.Tensor:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def finish(
    dataset: tf.data.Dataset, prefetch: int, threadpool: int = 0, autotune: bool = False
) -> tf.data.Dataset:
    """Prefetch exactly `prefetch` batches, with a private pool of `threadpool` threads if given."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.autotune.enabled = autotune  # It costs time for each batch, so tfmpload has it off too.
    if threadpool:
        options.threading.private_threadpool_size = threadpool
    return (dataset.prefetch(prefetch) if prefetch else dataset).with_options(options)
