"""Keras's `PyDataset`, read through the same adapter as in `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from benchmarks.batches import Batch, batch_indices, load_batch
from benchmarks.loaders.base import Loader, grid
from benchmarks.workloads import REMOTE_CALLS, Workload


class _Batches(keras.utils.PyDataset):
    def __init__(self, workload: Workload, threads: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._workload = workload
        self._threads = threads

    @property
    def num_batches(self) -> None:
        return None  # Endless, which spares it a restart of its workers for each epoch.

    def __getitem__(self, step: int) -> Batch:
        return load_batch(self._workload, batch_indices(self._workload, step), self._threads)


@contextmanager
def _open(workload: Workload, *, threads: int = 0, **settings: Any) -> Iterator[tf.data.Dataset]:
    adapter = PyDatasetAdapter(_Batches(workload, threads, **settings))
    dataset = adapter.get_tf_dataset()
    adapter.on_epoch_begin()
    yield dataset


_BUSY = [
    *grid(workers=[1, 2, 3]),
    *grid(workers=[2], max_queue_size=[2]),
    *grid(workers=[2, 3], use_multiprocessing=[True]),
]

LOADER = Loader(
    _open,
    best={
        "large": {"workers": 2, "max_queue_size": 2},
        "jpeg": {"workers": 3},
        "tiny": {"workers": 1},
        "tail": {"workers": 3, "use_multiprocessing": True},
        "python": {"workers": 3, "use_multiprocessing": True},
        "remote": {"workers": 4, "threads": REMOTE_CALLS},
    },
    candidates={
        "large": _BUSY,
        "jpeg": _BUSY,
        "tiny": _BUSY,
        "tail": _BUSY,
        "python": _BUSY,
        "remote": grid(workers=[2, 4], threads=[REMOTE_CALLS]),
    },
)
