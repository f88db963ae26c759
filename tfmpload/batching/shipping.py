"""Chooses where a loader's job runs, and prepares the job for that place."""

from __future__ import annotations

import dataclasses
from typing import Any

from tfmpload.batching.job import BatchJob
from tfmpload.batching.layout import SMALL_BYTES
from tfmpload.batching.options import ErrorPolicy, LoadOptions
from tfmpload.executor import resources
from tfmpload.executor.backends import executor_for
from tfmpload.executor.executor import Executor
from tfmpload.executor.inline import InlineExecutor
from tfmpload.executor.payload import Payload
from tfmpload.executor.pickling import pack
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.sources.columns import guarded, map_columns
from tfmpload.sources.gather import Gatherer
from tfmpload.sources.packed import packed


def executor_of(
    options: LoadOptions, policy: ErrorPolicy, workers: WorkerOptions, batch_size: int
) -> tuple[Executor, Gatherer | None]:
    """Small batches of arrays in memory need no worker: a message would cost more than they do.

    If the caller is to gather them, this also returns the gatherer.
    """

    def job(source: Any = options.source) -> BatchJob:
        if options.load is not None or options.collate is not None:
            source = map_columns(source, guarded)
        own = dataclasses.replace(options, source=source)
        return BatchJob(own, policy, resources.available_memory())

    def pack_job() -> Payload:
        try:
            return pack(job(map_columns(options.source, packed)), "The loading code")
        except TypeError:
            for name in ("source", "load", "collate", "setup"):  # Name the part that is at fault.
                try:
                    pack(getattr(options, name), name)
                except TypeError as error:
                    raise error from error.__cause__
            raise

    if not workers.count and workers.backend == "processes" and options.setup is None:
        gatherer = options.gatherer()
        if gatherer and gatherer.is_in_memory and gatherer.spec.nbytes(batch_size) <= SMALL_BYTES:
            return InlineExecutor(job, runs_user_code=False), gatherer
    return executor_for(job, pack_job, workers, can_drop=True), None
