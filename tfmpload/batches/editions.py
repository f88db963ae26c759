"""A new copy of the job for workers that are running, which saves them their imports."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batches.job import Loaded
from tfmpload.samples.arrays import aligned_size
from tfmpload.workers.parcel import Parcel
from tfmpload.workers.protocol import ALL_ROWS, Job, Lane, Region, Slot, Task
from tfmpload.workers.work import Allocate, Failure


class Edition(NamedTuple):
    """Where the parts of a parcel lie in shared memory."""

    number: int
    region: Region
    spans: list[tuple[int, int]]


def publish(parcel: Parcel, number: int, allocate: Allocate) -> tuple[Edition, Slot] | None:
    """None if the workers share no memory. The slot must be kept while tasks refer to it."""
    parts, spans, end = [parcel.data, *parcel.buffers], [], 0
    for part in parts:
        spans.append((aligned_size(end), end := aligned_size(end) + len(part)))
    if (slot := allocate(end)) is None:
        return None
    for part, (start, stop) in zip(parts, spans, strict=True):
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

    def run(self, task: Task, lane: Lane) -> Any:
        edition: Edition | None = task.body.edition
        with self._lock:
            if edition is not None and edition.number != self._number:
                memory = lane.view(edition.region).data
                data, *buffers = (memory[start:stop] for start, stop in edition.spans)
                try:
                    job = Parcel(data, buffers).open()
                    job.setup()
                except Exception as error:
                    return Loaded(len(task.rows), [], [(ALL_ROWS, Failure.of(error, lane))], {})
                self._job, self._number = job, edition.number
            job = self._job
        return job.run(task, lane)
