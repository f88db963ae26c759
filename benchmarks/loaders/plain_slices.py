"""`from_tensor_slices(...).shuffle(n).batch(32)` as people write it, with tf.data's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from benchmarks.loaders.base import Loader
from benchmarks.loaders.tensor_slices import shuffled_batches
from benchmarks.workloads import Workload


@contextmanager
def _open(workload: Workload) -> Iterator[tf.data.Dataset]:
    yield shuffled_batches(workload)


LOADER = Loader(_open, best={"columns": {}}, is_peer=False)
