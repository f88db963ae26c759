"""`from_tensor_slices(...).shuffle(n).batch(...)`, for arrays that need no `load`."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.handover import finish
from benchmarks.workloads import Workload


def shuffled_batches(workload: Workload) -> tf.data.Dataset:
    rows = tf.data.Dataset.from_tensor_slices(workload.columns)
    return rows.shuffle(workload.size).batch(workload.batch_size).repeat()


@contextmanager
def _open(workload: Workload, *, prefetch: int) -> Iterator[tf.data.Dataset]:
    yield finish(shuffled_batches(workload), prefetch)


LOADER = Loader(
    _open,
    best={"columns": {"prefetch": 64}},
    candidates={"columns": grid(prefetch=[0, 2, 64, tf.data.AUTOTUNE])},
)
