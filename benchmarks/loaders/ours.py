"""tfmpload, with default settings but for the counts of workers and threads."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import tensorflow as tf

from benchmarks.loaders.base import Loader
from benchmarks.workloads import CORES, REMOTE_CALLS, Workload
from tfmpload import make_dataset


@contextmanager
def _open(workload: Workload, **settings: Any) -> Iterator[tf.data.Dataset]:
    source = workload.columns or range(workload.size)
    dataset = make_dataset(
        source, workload.load, batch_size=workload.batch_size, shuffle=True, **settings
    )
    with closing(dataset.loader):
        yield dataset.repeat()


LOADER = Loader(
    _open,
    best={
        "large": {"num_workers": CORES},
        "jpeg": {"num_workers": CORES},
        "tiny": {"num_workers": CORES},
        "python": {"num_workers": CORES},
        "remote": {"num_workers": CORES, "threads_per_worker": REMOTE_CALLS // CORES},
        "columns": {},
    },
    is_peer=False,
)
