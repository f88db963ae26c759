"""Plain `from_generator`: one generator in the training process yields whole batches."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import tensorflow as tf

from benchmarks.batches import Batch, all_batch_indices, load_batch
from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import finish, to_dataset
from benchmarks.workloads import REMOTE_CALLS, Workload

_BATCHES_AHEAD = 4


def _threaded(workload: Workload, threads: int) -> Iterator[Batch]:
    pool = ThreadPoolExecutor(_BATCHES_AHEAD)
    pending: deque[Future[Batch]] = deque()
    for indices in all_batch_indices(workload):
        pending.append(pool.submit(load_batch, workload, indices, threads))
        if len(pending) == _BATCHES_AHEAD:
            yield pending.popleft().result()


@contextmanager
def _open(
    workload: Workload, *, via: str, prefetch: int, threads: int = 0
) -> Iterator[tf.data.Dataset]:
    if threads:
        batches = _threaded(workload, threads)
    else:
        batches = (load_batch(workload, indices) for indices in all_batch_indices(workload))
    yield finish(to_dataset(batches, workload, via), prefetch)


_SERIAL = grid(via=["signature", "types"], prefetch=[0, 2])

LOADER = Loader(
    _open,
    best={
        "large": {"via": "types", "prefetch": 2},
        "jpeg": {"via": "types", "prefetch": 2},
        "tiny": {"via": "types", "prefetch": 2},
        "tokens": {"via": "types", "prefetch": 2},
        "boxes": {"via": "types", "prefetch": 0},
        "tail": {"via": "types", "prefetch": 2},
        "python": {"via": "types", "prefetch": 2},
        "remote": {"via": "types", "prefetch": 0, "threads": REMOTE_CALLS},
    },
    also={"tiny": [{"via": "signature", "prefetch": 0}]},
    candidates={
        "large": _SERIAL,
        "jpeg": _SERIAL,
        "tiny": _SERIAL,
        "tokens": _SERIAL,
        "boxes": _SERIAL,
        "tail": _SERIAL,
        "python": _SERIAL,
        "remote": grid(via=["types"], prefetch=[0, 2], threads=[REMOTE_CALLS]),
    },
)
