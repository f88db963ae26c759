"""Shuffling and batching that the peers share. Their workers import this, but not TensorFlow."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

Batch = tuple[np.ndarray, np.ndarray]
Allocator = Callable[[tuple[int, ...], Any], np.ndarray]

_ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else.


def batch_indices(workload: Workload, step: int) -> list[int]:
    """Return the indices of batch `step`, in an endless run of shuffled epochs."""
    epoch, batch = divmod(step, workload.size // workload.batch_size)
    start = batch * workload.batch_size
    return _order(workload.size, epoch)[start : start + workload.batch_size].tolist()


def all_batch_indices(workload: Workload) -> Iterator[list[int]]:
    return (batch_indices(workload, step) for step in itertools.count())


@lru_cache(maxsize=2)
def _order(size: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(size)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a new array that TensorFlow can wrap without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)


class Recycler:
    """Allocates aligned arrays of one shape, and reuses each one's memory once it is dropped."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            memory = aligned_empty(shape, dtype)
        array = np.asarray(memory.data)  # Views of this array keep it alive, not `memory`.
        weakref.finalize(array, self._free.append, memory)
        return array


def load_batch(
    workload: Workload,
    indices: Sequence[int],
    threads: int = 0,
    allocate: Allocator = np.empty,
) -> Batch:
    """Write each sample once into its row.

    With `threads`, all calls in a process share one pool of that size, which bounds the calls of
    `load` in progress.
    """
    load = workload.load
    assert load is not None
    samples = _pool(threads).map(load, indices) if threads else map(load, indices)
    if None in workload.shape:
        return padded(list(samples))
    values = allocate(workload.batch_shape, workload.dtype)
    stamps = np.empty(workload.batch_size, np.int64)
    for row, sample in enumerate(samples):
        values[row], stamps[row] = sample
    return values, stamps


def batch_at(workload: Workload, step: int) -> Batch:
    return load_batch(workload, batch_indices(workload, step))


def stack(samples: Sequence[tuple[np.ndarray, int]]) -> Batch:
    values, stamps = zip(*samples, strict=True)
    return np.stack(values), np.array(stamps, np.int64)


def padded(samples: Sequence[Any]) -> Any:
    rows, stamps, *images = zip(*samples, strict=True)
    values = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for place, row in enumerate(rows):
        values[place, : len(row)] = row
    return values, np.array(stamps, np.int64), *map(np.stack, images)


_POOLS: dict[int, ThreadPoolExecutor] = {}


def _pool(threads: int) -> ThreadPoolExecutor:
    # `setdefault` is atomic, so threads that race here still end up with one pool.
    return _POOLS.get(threads) or _POOLS.setdefault(threads, ThreadPoolExecutor(threads))
