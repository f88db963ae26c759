"""tf.data's parallel `map` over `tf.numpy_function`, a sample or a whole batch in each call."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from benchmarks.batches import Batch, Recycler, batch_indices, load_batch
from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import dtypes, finish
from benchmarks.workloads import REMOTE_CALLS, Workload


@contextmanager
def open_dataset(
    workload: Workload,
    *,
    calls: int,
    whole_batches: bool = True,
    recycle: bool = False,
    threads: int = 0,
    threadpool: int = 0,
    prefetch: int = 2,
) -> Iterator[tf.data.Dataset]:
    """`calls=0` maps serially. `recycle` is for the loader `hand_tuned`."""
    allocate = Recycler() if recycle else np.empty

    def batch(step: np.int64) -> Batch:
        return load_batch(workload, batch_indices(workload, int(step)), threads, allocate)

    def sample(index: np.int64) -> tuple[np.ndarray, np.int64]:
        value, stamp = workload[int(index)]
        return value, np.int64(stamp)

    def call(key: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.numpy_function(batch if whole_batches else sample, [key], dtypes(workload)))

    if whole_batches:
        dataset = tf.data.Dataset.range(2**62).map(call, num_parallel_calls=calls or None)
    else:
        indices = tf.data.Dataset.range(workload.size).shuffle(workload.size).repeat()
        dataset = indices.map(call, num_parallel_calls=calls).batch(workload.batch_size)
    yield finish(dataset, prefetch, threadpool, autotune=calls == tf.data.AUTOTUNE)


_BUSY = [
    *grid(calls=[0], prefetch=[0]),
    *grid(calls=[1, 2, tf.data.AUTOTUNE]),
    *grid(calls=[3, 4], threadpool=[4]),
    *grid(calls=[2], whole_batches=[False]),
    *grid(calls=[4], whole_batches=[False], threadpool=[4]),
]

LOADER = Loader(
    open_dataset,
    best={
        "large": {"calls": tf.data.AUTOTUNE},
        "jpeg": {"calls": 3, "threadpool": 4},
        "tiny": {"calls": 0, "prefetch": 0},
        "tokens": {"calls": 0, "prefetch": 0},
        "boxes": {"calls": 0, "prefetch": 0},
        "tail": {"calls": 1},
        "python": {"calls": 1},
        "remote": {"calls": 4, "threads": REMOTE_CALLS, "threadpool": 8},
    },
    also={
        "large": [
            {"calls": 2},
            {"calls": 2, "one_arena": True},
            {"calls": 3, "threadpool": 4},
            {"calls": 2, "whole_batches": False},
            {"calls": 4, "whole_batches": False, "threadpool": 4},
        ]
    },
    candidates={
        "large": _BUSY,
        "jpeg": _BUSY,
        "tiny": _BUSY,
        "tokens": [each for each in _BUSY if each.get("whole_batches", True)],
        "boxes": [each for each in _BUSY if each.get("whole_batches", True)],
        "tail": _BUSY,
        "python": _BUSY,
        "remote": [
            *grid(calls=[REMOTE_CALLS], whole_batches=[False], threadpool=[REMOTE_CALLS, 80]),
            *grid(calls=[2, 4], threads=[REMOTE_CALLS], threadpool=[8]),
        ],
    },
)
