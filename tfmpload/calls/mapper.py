"""Keeps the buffer filled from an iterator of items, and hands over their results in order."""

from __future__ import annotations

import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from tfmpload.calls.job import CallJob, Plain
from tfmpload.calls.pending import Call, Round
from tfmpload.errors import Error, SampleError
from tfmpload.executor.backends import executor_for
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.executor import Executor
from tfmpload.executor.forks import ProcessLock
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.system.locks import new_lock, release_leaked

_READ_AHEAD_SECONDS = 0.05  # How long slow items may hold back a result that is ready.


class Run:
    """One pass over some items. It has the buffer to itself until it is cancelled."""

    def __init__(
        self, executor: Executor, buffer: Buffer, items: Iterator[Any], round_: Round
    ) -> None:
        self._executor, self._buffer, self._round = executor, buffer, round_
        self._calls: deque[Call] = deque()  # They outlast a buffer that is closed and emptied.
        self._items: Iterator[Any] | None = items
        self._items_error: Exception | None = None
        self._read = self._taken = 0
        self._cancelled_by: str | None = None
        self._has_buffer = True
        self._reading = new_lock()
        self._pid = os.getpid()

    def results(self, *, raises: bool) -> Iterator[Any]:
        while True:
            try:
                if (outcome := self._take()) is None:
                    break
            except KeyboardInterrupt:
                release_leaked()
                raise
            if isinstance(outcome, SampleError) and raises:
                self.cancel("an error")
                try:
                    raise outcome
                finally:
                    del outcome  # Or the error and this frame would keep each other alive.
            yield outcome.value if isinstance(outcome, Plain) else outcome
        if self._items_error is not None:
            raise self._items_error

    def read_ahead(self, seconds: float = float("inf")) -> None:
        if self._executor.in_caller:
            return
        calls, deadline = self._calls, time.monotonic() + seconds
        with self._reading:
            while not calls or len(calls) < self._executor.capacity(calls[-1].typical):
                if not self._submit() or (time.monotonic() > deadline and calls[0].is_ready):
                    break

    def cancel(self, cause: str) -> None:
        if (
            self._pid != os.getpid()
        ):  # Its locks may be held by threads that a fork has left behind.
            return
        self._cancelled_by = self._cancelled_by or cause
        self._buffer.changed.notify_all()  # Another thread may be waiting for a result.
        with self._reading:
            if self._has_buffer:
                self._has_buffer = False
                self._buffer.rearrange([])
                self._calls.clear()

    def _take(self) -> Plain | SampleError | None:
        """None at the end of the items."""
        if self._pid != os.getpid():
            raise Error("This map belongs to the process that began it. Call map again.")
        with self._reading:
            if self._taken == self._read and not self._submit() and self._items is None:
                return None
            if self._cancelled_by or not self._executor.wait(
                self._buffer, self._calls[0], lambda: bool(self._cancelled_by)
            ):
                raise Error(
                    f"This map was cancelled by {self._cancelled_by}, after {self._taken} "
                    "results. A pool runs one map at a time: read it to its end first."
                )
            self._buffer.remove(call := self._calls.popleft())
            self._taken += 1
            self.read_ahead(_READ_AHEAD_SECONDS)
        return call.finish()

    def _submit(self) -> bool:
        if self._items is None or self._cancelled_by is not None:
            return False
        try:
            item = next(self._items)
        except Exception as error:  # It comes after the results of the items before it.
            self._items = None
            self._items_error = None if isinstance(error, StopIteration) else error
            return False
        call = Call(self._round, self._read, item)
        self._read += 1
        if not self._executor.in_caller:
            call.pack_item(self._executor.allocate)
        if self._cancelled_by is None:  # The items' own code may have begun another map.
            self._calls.append(call)
            self._buffer.extend([call])
        return True


class Mapper:
    """Runs one map after the other on the workers of a job, which start with the first."""

    def __init__(self, job: CallJob, workers: WorkerOptions) -> None:
        self.executor = executor_for(job, workers, can_drop=False)
        self._rounds = itertools.count()
        self._run: weakref.ref[Run] | None = None  # Its items may refer to the pool.
        self._lock = ProcessLock()

    def open(self) -> Buffer:
        buffer = self.executor.start()
        assert buffer is not None
        return buffer

    def begin(self, items: Iterator[Any], source: Any = None) -> Run:
        with self._lock():
            self._cancel("a later one")
            self.executor.update()
            buffer = self.open()
            buffer.rearrange([])  # What a run has left that was dropped.
            run = Run(self.executor, buffer, items, Round(next(self._rounds), source))
            self._run = weakref.ref(run)
        run.read_ahead()
        return run

    def close(self) -> None:
        with self._lock():
            self._cancel("close()")
            self.executor.close()

    def _cancel(self, cause: str) -> None:
        if self._run is not None and (run := self._run()) is not None:
            run.cancel(cause)
