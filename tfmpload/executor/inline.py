"""The executor for `num_workers=0`: the consumer runs the job, when it asks for a result."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfmpload.errors import WorkerError
from tfmpload.executor.buffer import Buffer, Size, Work
from tfmpload.executor.executor import Executor, GivesUp
from tfmpload.executor.protocol import (
    Job,
    Slot,
    Task,
    WorkerContext,
    drain_cache_stats,
)
from tfmpload.samples.arrays import Array, aligned_empty
from tfmpload.samples.draws import with_generators_restored
from tfmpload.snapshot.script_thread import ScriptThread


class CallerContext:
    """A `WorkerContext` with no deadline and nobody watching."""

    in_caller = True

    def __init__(self) -> None:
        self.pid = os.getpid()

    def begin(self, task: int, row: int) -> bool:
        return True

    def rest(self) -> None:
        pass

    def view(self, address: Array, *, fills: bool = False) -> Array:
        return address

    def spread(self, function: Callable[[Any, slice], Any], count: int) -> list[Any]:
        return [function(self, slice(count))]


class InlineExecutor(Executor):
    """`runs_user_code=False` spares the cost of putting the global generators back."""

    in_caller = True

    def __init__(self, job: Job, *, runs_user_code: bool = True) -> None:
        super().__init__(ScriptThread(job.parts))
        self._given, self.borrows_generators = job, runs_user_code

    def wait(self, buffer: Buffer, work: Work, gives_up: GivesUp) -> bool:
        if self.borrows_generators:
            return self.script_thread.call(lambda: self._run(work), loads=True)
        return self._run(work)

    def _run(self, work: Work) -> bool:
        job = self._job
        drain_cache_stats()  # What is there is not this loader's.
        while not work.is_ready:
            task = work.claim(len(work.waiting), self.allocate)
            if self.borrows_generators:
                with_generators_restored(
                    job.generators.restored_after, run_here, job.run, work, task
                )
            else:
                run_here(job.run, work, task)
        self.cache_stats.add(drain_cache_stats())
        return True

    def capacity(self, size: Size) -> int:
        return 0

    def allocate(self, nbytes: int) -> Slot:
        memory = aligned_empty((nbytes,), np.dtype(np.uint8))
        return Slot(memory, memory)

    def update(self, *, waits: bool = True) -> bool:
        """The job refers to the source itself, and nothing is loaded ahead."""
        if self.buffer is not None:
            self._job.generators.expect_more()
        return True

    def _open(self) -> Buffer:
        self._job = copy.copy(self._given)
        try:
            self.script_thread.call(lambda: with_generators_restored(self._job.setup), loads=True)
        except Exception as error:
            raise WorkerError(f"Loading could not start: {error!r}") from error
        return Buffer()

    def _shut_down(self) -> None:
        self._job = self._given  # The copy may have a stream's parts open.


def run_here(
    run: Callable[[Task, WorkerContext], Iterator[tuple[int, Any]]], work: Work, task: Task
) -> None:
    done = 0
    for count, result in run(task, CallerContext()):
        work.accept(task.rows[done : done + count], result)
        done += count
    work.requeue(task.rows[done:])
