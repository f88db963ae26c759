"""Ray Data's `to_tf`, on the same local cluster as tfmpload's Ray backend.

It is spared the shuffle, which would hold up its first batch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray.data
import tensorflow as tf

from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import dtypes, finish
from benchmarks.workloads import CORES, Workload
from tfmpload.executor.ray import cluster

os.environ.pop("RAY_ADDRESS", None)  # The figures are for this machine's cores.

_BATCHES = 4000  # More than any run reads.


@contextmanager
def _open(
    workload: Workload, actors: bool, batches_per_task: int, prefetch_batches: int, prefetch: int
) -> Iterator[tf.data.Dataset]:
    cluster.connect()
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # A block is then exactly one batch, which the consumer need not cut or join.
    size, shape, dtype = workload.batch_size, workload.batch_shape, workload.dtype
    context.target_max_block_size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    load, length = workload.load, workload.size
    assert load is not None

    class LoadBatch:  # Defined here, so that the workers import neither this module nor TensorFlow.
        def __call__(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
            values, stamps = np.empty(shape, dtype), np.empty(size, np.int64)
            for row, index in enumerate(batch["id"] % length):
                values[row], stamps[row] = load(index)
            return {"values": values, "stamps": stamps}

    indices = ray.data.range(_BATCHES * size, override_num_blocks=_BATCHES // batches_per_task)
    if actors:
        # A whole CPU for each actor would leave none to make the indices.
        pool = ray.data.ActorPoolStrategy(size=CORES)
        batches = indices.map_batches(LoadBatch, batch_size=size, compute=pool, num_cpus=0.5)
    else:
        batches = indices.map_batches(lambda batch: LoadBatch()(batch), batch_size=size)
    values, stamps = dtypes(workload)
    dataset = batches.to_tf(
        "values",
        "stamps",
        batch_size=size,
        prefetch_batches=prefetch_batches,
        feature_type_spec=tf.TensorSpec(shape, values),
        label_type_spec=tf.TensorSpec([size], stamps),
    )
    yield finish(dataset, prefetch)


_CANDIDATES = grid(
    actors=(False, True), batches_per_task=(8, 40), prefetch_batches=(1, 4), prefetch=(0,)
)
_BEST = {"actors": True, "batches_per_task": 8, "prefetch_batches": 4, "prefetch": 0}

LOADER = Loader(
    _open,
    best={"large": _BEST, "jpeg": _BEST},
    candidates={"large": _CANDIDATES, "jpeg": _CANDIDATES},
    is_peer=False,
)
