"""Grain's dataset API, with reader threads and, through `mp_prefetch`, worker processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import grain
import tensorflow as tf
from absl import flags

from benchmarks.batches import load_batch, stack
from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import finish, to_dataset
from benchmarks.workloads import REMOTE_CALLS, Workload


@contextmanager
def _open(
    workload: Workload,
    *,
    readers: int,
    workers: int = 0,
    whole_batches: bool = True,
    buffer: int = 4,
    via: str = "numpy_function",
    prefetch: int = 0,
) -> Iterator[tf.data.Dataset]:
    flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags, which only `absl.app` would parse.
    indices = grain.MapDataset.range(workload.size).shuffle(seed=0).repeat()
    options = grain.ReadOptions(num_threads=readers, prefetch_buffer_size=buffer if readers else 0)
    if whole_batches:
        lists = indices.batch(workload.batch_size, batch_fn=list)
        dataset = lists.map(partial(load_batch, workload)).to_iter_dataset(options)
    else:
        samples = indices.map(workload.load).to_iter_dataset(options)
        dataset = samples.batch(workload.batch_size, batch_fn=stack)
    if workers:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=4)
        )
    yield finish(to_dataset(iter(dataset), workload, via), prefetch)


_BUSY = [
    *grid(readers=[0, 2, 3]),
    *grid(readers=[2], whole_batches=[False], buffer=[128]),
    *grid(readers=[0], workers=[2], prefetch=[0, 2]),
]

LOADER = Loader(
    _open,
    best={
        "large": {"readers": 0, "workers": 2, "prefetch": 2},
        "jpeg": {"readers": 2},
        "tiny": {"readers": 0},
        "tokens": {"readers": 0},
        "boxes": {"readers": 0},
        "tail": {"readers": 0, "workers": 2, "prefetch": 2},
        "python": {"readers": 0, "workers": 2, "prefetch": 2},
        "remote": {"readers": REMOTE_CALLS, "whole_batches": False, "buffer": 128},
    },
    also={"large": [{"readers": 3}, {"readers": 3, "one_arena": True}]},
    candidates={
        "large": _BUSY,
        "jpeg": _BUSY,
        "tiny": _BUSY,
        "tokens": [each for each in _BUSY if each.get("whole_batches", True)],
        "boxes": [each for each in _BUSY if each.get("whole_batches", True)],
        "tail": _BUSY,
        "python": _BUSY,
        "remote": [
            *grid(readers=[REMOTE_CALLS], whole_batches=[False], buffer=[128, 512]),
            *grid(readers=[REMOTE_CALLS // 2], workers=[2], whole_batches=[False], buffer=[128]),
        ],
    },
)
