"""`from_tensor_slices(...).shuffle(n).batch(32)` as people write it, with tf.data's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from benchmarks.loaders.base import Loader
from benchmarks.workloads import Workload


@contextmanager
def _open(workload: Workload) -> Iterator[tf.data.Dataset]:
    rows = tf.data.Dataset.from_tensor_slices(workload.columns)
    yield rows.shuffle(workload.size).batch(workload.batch_size).repeat()


LOADER = Loader(_open, best={"columns": {}}, is_peer=False)
