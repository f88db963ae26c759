"""tfmpload, with default settings but for the counts of workers and threads."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

import tfmpload.adapters.tf.dataset  # Imported once, and not in each measurement.
from benchmarks import loads
from benchmarks.batches import stack
from benchmarks.loaders.base import Loader
from benchmarks.workloads import CORES, REMOTE_CALLS, WORKLOADS, Workload


@contextmanager
def open_dataset(workload: Workload, **settings: Any) -> Iterator[tf.data.Dataset]:
    source, load, size = (
        workload.columns or range(workload.size),
        workload.load,
        workload.batch_size,
    )
    ways: dict[str, dict[str, Any]] = {
        "rows": {},
        "shard": {"shard": (0, 2), "seed": 0},
        "string": {"load": partial(loads.with_name, load)},
        "collate": {"collate": stack},
        "pad": {"collate": tfmpload.Pad()},
        "ready": {
            "source": range(workload.size // size),
            "load": partial(loads.whole_batch, load, size),
            "batch_size": None,
        },
    }
    options = {"source": source, "load": load, "batch_size": size, **ways[workload.way]}
    dataset = tfmpload.make_dataset(**options, shuffle=True, **settings)
    with closing(dataset.loader):
        yield dataset.repeat()


LOADER = Loader(
    open_dataset,
    best={
        **{name: {"num_workers": CORES} for name in WORKLOADS},
        "remote": {"num_workers": CORES, "threads_per_worker": REMOTE_CALLS // CORES},
        "columns": {},
    },
    is_peer=False,
    sets_malloc=True,
)
