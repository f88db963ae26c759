"""torch's `DataLoader`. Its sampler is endless, so its workers persist across epochs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from benchmarks.batches import all_batch_indices, load_batch
from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import finish, to_dataset
from benchmarks.workloads import REMOTE_CALLS, Workload


class _Batches(Dataset[Any]):
    """Loads a list of indices as one batch.

    `collate` is "default" for torch's own; "shared" to write each sample once into a tensor in
    shared memory; or "numpy" for plain arrays, which a worker sends through its pipe.
    """

    def __init__(self, workload: Workload, collate: str, threads: int) -> None:
        self._workload = workload
        self._collate = collate
        self._threads = threads

    def __getitem__(self, indices: list[int]) -> Any:
        workload = self._workload
        if self._collate == "default":
            return default_collate([workload[index] for index in indices])
        if self._collate == "numpy":
            return load_batch(workload, indices, self._threads)
        values = _shared_empty(workload)
        _, stamps = load_batch(workload, indices, self._threads, lambda *_: values.numpy())
        return values, stamps


def _shared_empty(workload: Workload) -> torch.Tensor:
    """Allocate as `default_collate` does in a worker; `share_memory_` would copy."""
    like = np.empty(workload.batch_shape, workload.dtype)
    storage = torch.UntypedStorage._new_shared(like.nbytes)
    return torch.from_numpy(like).new_empty(0).set_(storage, 0, like.shape)


@contextmanager
def _open(
    workload: Workload,
    *,
    collate: str,
    via: str = "numpy_function",
    prefetch: int = 0,
    threads: int = 0,
    **settings: Any,
) -> Iterator[tf.data.Dataset]:
    loader = DataLoader(
        _Batches(workload, collate, threads),
        batch_size=None,
        sampler=all_batch_indices(workload),
        collate_fn=tuple,
        **settings,
    )
    batches = iter(loader)  # The workers fork here, before TensorFlow starts its threads.
    yield finish(to_dataset(batches, workload, via), prefetch)
    if loader.num_workers:
        batches._shutdown_workers()  # A killed worker may leave a file in /dev/shm.


_IMAGES = [
    *grid(num_workers=[0], collate=["numpy"]),
    *grid(num_workers=[2], collate=["default"]),
    *grid(num_workers=[2], collate=["shared"], via=["numpy_function", "signature", "dlpack"]),
    *grid(num_workers=[2, 3], collate=["shared"], prefetch=[2]),
]
_SMALL = [
    *grid(num_workers=[2], collate=["default"]),
    *grid(num_workers=[0, 1, 2, 3], collate=["numpy"]),
    *grid(num_workers=[2], collate=["numpy"], prefetch_factor=[8], prefetch=[0, 2]),
]

LOADER = Loader(
    _open,
    best={
        "large": {"num_workers": 2, "collate": "shared", "via": "numpy_function"},
        "jpeg": {"num_workers": 2, "collate": "shared", "prefetch": 2},
        "tiny": {"num_workers": 2, "collate": "numpy", "prefetch_factor": 8},
        "tokens": {"num_workers": 0, "collate": "numpy"},
        "boxes": {"num_workers": 0, "collate": "numpy"},
        "tail": {"num_workers": 2, "collate": "numpy", "prefetch_factor": 8},
        "python": {"num_workers": 2, "collate": "numpy", "prefetch_factor": 8},
        "remote": {"num_workers": 8, "collate": "numpy", "threads": REMOTE_CALLS // 8},
    },
    also={name: [{"num_workers": 0, "collate": "numpy"}] for name in ("large", "tiny")},
    candidates={
        "large": _IMAGES,
        "jpeg": _IMAGES,
        "tiny": _SMALL,
        "tokens": _SMALL[1:],
        "boxes": _SMALL[1:5],
        "tail": _SMALL,
        "python": _SMALL,
        "remote": [
            {"num_workers": workers, "collate": "numpy", "threads": REMOTE_CALLS // workers}
            for workers in (2, 4, 8)
        ],
    },
)
