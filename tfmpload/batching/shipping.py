"""Chooses where a loader's job runs, and prepares the job for that place."""

from __future__ import annotations

from tfmpload.batching.job import BatchJob
from tfmpload.batching.layout import SMALL_BYTES
from tfmpload.executor.backends import executor_for
from tfmpload.executor.executor import Executor
from tfmpload.executor.inline import InlineExecutor
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.sources.gather import Gatherer


def executor_of(
    job: BatchJob, workers: WorkerOptions, batch_size: int
) -> tuple[Executor, Gatherer | None]:
    """Small batches of arrays in memory need no worker: a message would cost more than they do.

    If the caller is to gather them, this also returns the gatherer.
    """
    options = job.options
    if not workers.count and workers.backend == "processes" and options.setup is None:
        gatherer = options.gatherer()
        if gatherer and gatherer.is_in_memory and gatherer.spec.nbytes(batch_size) <= SMALL_BYTES:
            return InlineExecutor(job, runs_user_code=False), gatherer
    return executor_for(job, workers, can_drop=True), None
