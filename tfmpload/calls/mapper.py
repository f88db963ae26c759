"""Keeps the buffer filled from an iterator of items, and hands over their results in order."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from tfmpload.calls.job import CallJob, Plain
from tfmpload.calls.pending import Call, Round
from tfmpload.errors import Error, SampleError
from tfmpload.executor.backends import open_buffer
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.inline import InlineBuffer
from tfmpload.executor.payload import Payload
from tfmpload.executor.protocol import Slot, WorkerOptions

_READ_AHEAD_SECONDS = 0.05  # How long slow items may hold back a result that is ready.


class Run:
    """One pass over some items. It has the buffer to itself until it is cancelled."""

    def __init__(self, buffer: Buffer | InlineBuffer, items: Iterator[Any], round_: Round) -> None:
        self._buffer, self._round = buffer, round_
        self._items: Iterator[Any] | None = items
        self._items_error: Exception | None = None
        self._read = self._taken = 0
        self._cancelled_by: str | None = None
        self._has_buffer = True
        self._reading = threading.RLock()
        self._pid = os.getpid()

    def results(self, *, raises: bool) -> Iterator[Any]:
        while (outcome := self._take()) is not None:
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
        buffer, deadline = self._buffer, time.monotonic() + seconds
        if isinstance(buffer, InlineBuffer):
            return
        with self._reading:
            while not buffer.window or len(buffer.window) < buffer.capacity(buffer.window[-1]):
                if not self._submit() or (time.monotonic() > deadline and buffer.window[0].done):
                    break

    def cancel(self, cause: str) -> None:
        self._cancelled_by = self._cancelled_by or cause
        self._buffer.nudge()  # Another thread may be waiting for a result.
        with self._reading:
            if self._has_buffer:
                self._has_buffer = False
                self._buffer.rearrange([])

    def _take(self) -> Plain | SampleError | None:
        """None at the end of the items."""
        if self._pid != os.getpid():
            raise Error("This map belongs to the process that began it. Call map again.")
        with self._reading:
            if self._taken == self._read and not self._submit() and self._items is None:
                return None
            call = None
            if self._cancelled_by is None:
                call = cast("Call | None", self._buffer.front(lambda: bool(self._cancelled_by)))
            if call is None:
                raise Error(
                    f"This map was cancelled by {self._cancelled_by}, after {self._taken} "
                    "results. A pool runs one map at a time: read it to its end first."
                )
            with self._buffer.lock:
                self._buffer.window.popleft()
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
        if isinstance(self._buffer, Buffer):
            call.pack_item(self._allocate)
        if self._cancelled_by is None:  # The items' own code may have begun another map.
            self._buffer.extend([call])
        return True

    def _allocate(self, nbytes: int) -> Slot | None:
        buffer = cast(Buffer, self._buffer)
        with buffer.lock:  # The shared memory is closed only after an error has been set.
            return buffer.pool.allocate(nbytes) if buffer.error is None else None


class Mapper:
    """Owns the workers of a job, which start with the first run."""

    def __init__(self, job: CallJob, pack: Callable[[], Payload], workers: WorkerOptions) -> None:
        self._job, self._pack, self._workers = job, pack, workers
        self._rounds = itertools.count()
        self._reset()

    def _reset(self) -> None:
        self._buffer: Buffer | InlineBuffer | None = None
        self._run: weakref.ref[Run] | None = None  # Its items may refer to the pool.
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def open(self) -> Buffer | InlineBuffer:
        with self._own_lock():
            if self._buffer is not None and self._buffer.error is not None:
                self.close()
            if self._buffer is None:
                self._buffer = open_buffer(lambda: self._job, self._pack, self._workers)
            return self._buffer

    def begin(self, items: Iterator[Any], source: Any = None) -> Run:
        with self._own_lock():
            self._cancel("a later one")
            buffer = self.open()
            buffer.rearrange([])  # What a run has left that was dropped.
            run = Run(buffer, items, Round(next(self._rounds), source))
            self._run = weakref.ref(run)
        run.read_ahead()
        return run

    def close(self) -> None:
        with self._own_lock():
            self._cancel("close()")
            buffer, self._buffer = self._buffer, None
        if buffer is not None:
            buffer.close()

    def _cancel(self, cause: str) -> None:
        if self._run is not None and (run := self._run()) is not None:
            run.cancel(cause)

    def _own_lock(self) -> threading.RLock:
        if self._pid != os.getpid():  # A forked child starts workers of its own.
            self._reset()
        return self._lock
