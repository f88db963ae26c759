"""A new copy of the job for workers that are running, which saves them their imports."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batching.job import Loaded
from tfmpload.executor.payload import Payload, Span
from tfmpload.executor.protocol import ALL_ROWS, Job, Region, Slot, Task, WorkerContext
from tfmpload.executor.work import Allocate, Failure


class Edition(NamedTuple):
    """Where the parts of a parcel lie in shared memory."""

    number: int
    region: Region
    spans: list[Span]


def publish(parcel: Payload, number: int, allocate: Allocate) -> tuple[Edition, Slot] | None:
    """None if the workers share no memory. The slot must be kept while tasks refer to it."""
    places = parcel.laid_out()
    spans = [span for _, span in places]
    if (slot := allocate(spans[-1][1])) is None:
        return None
    for part, (start, stop) in places:
        slot.memory[start:stop] = np.frombuffer(part, np.uint8)
    return Edition(number, slot.region, spans), slot


class RevisableJob:
    """Runs each task with the edition of the job that the task names."""

    def __init__(self, first: Job) -> None:
        self._job = first
        self._number: int | None = None

    def setup(self) -> None:
        self._lock = threading.Lock()
        self._job.setup()

    def run(self, task: Task, lane: WorkerContext) -> Any:
        edition: Edition | None = task.body.edition
        with self._lock:
            if edition is not None and edition.number != self._number:
                memory = lane.view(edition.region).data
                try:
                    job = Payload.lying_in(memory, edition.spans).open()
                    job.setup()
                except Exception as error:
                    return Loaded(len(task.rows), [], [(ALL_ROWS, Failure.of(error, lane))], {})
                self._job, self._number = job, edition.number
            job = self._job
        return job.run(task, lane)
