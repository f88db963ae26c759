"""A small shared file in which a worker shows what it is doing, even when hung or dead.

It starts with two numbers for each thread: the task and row, and when the row was begun.
After them, `faulthandler` appends the worker's stack.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from tfmpload import system
from tfmpload.executor.protocol import Activity, Region
from tfmpload.executor.shared_memory import Segments
from tfmpload.samples.arrays import Array
from tfmpload.snapshot.libraries import Libraries

# A task and a row share one number. The offset makes room for the rows below 0.
ROW_BITS = 28
ROW_OFFSET = 1 << ROW_BITS - 1
RESTING = -1.0
_CELL = struct.Struct("qd")
_STACK_WAIT_SECONDS = 0.5


def size(threads: int) -> int:
    # A worker with threads has as many again, to load the rows of batches that it collates.
    return 2 * threads * _CELL.size


def cells(descriptor: int, threads: int) -> list[tuple[memoryview[int], memoryview[float]]]:
    """The worker's side: for each thread, where it writes its two numbers."""
    memory = memoryview(mmap.mmap(descriptor, size(threads)))
    return [
        (memory[start : start + 8].cast("q"), memory[start + 8 : start + 16].cast("d"))
        for start in range(0, size(threads), _CELL.size)
    ]


def read(descriptor: int, threads: int) -> list[Activity]:
    now = time.monotonic()
    first, second = (system.read_at(descriptor, size(threads), 0) for _ in range(2))
    activities = []
    for earlier, (place, start) in zip(
        _CELL.iter_unpack(first), _CELL.iter_unpack(second), strict=True
    ):
        if place:
            task, row = divmod(place, 1 << ROW_BITS)
            # A cell that is changing belongs to a thread that is getting on.
            seconds = now - start if start and earlier == (place, start) else 0.0
            activities.append(
                Activity(task, row - ROW_OFFSET, None if start == RESTING else seconds)
            )
    return activities


def offer_stack(descriptor: int) -> None:
    """The worker's side: its stack is written when it crashes, and when `Stacks` asks."""
    faulthandler.enable(descriptor)
    system.offer_stack(descriptor)
    os.write(descriptor, b"\n")  # Until now, being asked would have killed it.


class Stacks:
    def __init__(self, descriptor: int, threads: int) -> None:
        self._descriptor = descriptor
        self._start = self._cells_end = size(threads)

    def read(self, living_pid: int | None) -> str:
        """What `faulthandler` wrote as the worker crashed, or writes now when asked."""
        if living_pid is not None and os.fstat(self._descriptor).st_size > self._cells_end:
            self._start = seen = os.fstat(self._descriptor).st_size
            system.ask_for_stack(living_pid)
            deadline = time.monotonic() + _STACK_WAIT_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.02)
                before, seen = seen, os.fstat(self._descriptor).st_size
                if self._start < seen == before:
                    break
        text = system.read_at(self._descriptor, 1 << 20, self._start)
        self._start += len(text)
        return _without_idle_threads(text.decode(errors="replace"))


def _without_idle_threads(dump: str) -> str:
    return "\n\n".join(part for part in dump.split("\n\n") if " in watch\n" not in part).strip()


class ThreadContext:
    in_caller = False

    def __init__(self, contexts: Contexts) -> None:
        self._place, self._start = contexts.free_cells.pop()
        self._contexts = contexts
        self.pid = os.getpid()
        self.deadline = 0.0
        self.ignores_deadline_once = False

    def begin(self, task: int, row: int) -> bool:
        # The note comes before the look at the clock. So once the deadline has passed, the
        # parent knows from the note which rows will never be begun.
        self._place[0] = (task << ROW_BITS) + row + ROW_OFFSET
        self._start[0] = now = monotonic()
        if self.ignores_deadline_once:
            self.ignores_deadline_once = False
            return True
        return now < self.deadline

    def rest(self) -> None:
        self._start[0] = RESTING

    def clear(self) -> None:
        self._place[0] = 0
        self._start[0] = 0.0

    def view(self, address: Region, *, fills: bool = False) -> Array:
        segments = self._contexts.segments
        assert segments is not None
        memory = segments.view(address)
        if fills:
            segments.prefault(address)
        return memory

    def spread(self, function: Callable[[Any, slice], Any], count: int) -> list[Any]:
        contexts = self._contexts
        if contexts.row_threads is None:
            return [function(self, slice(count))]

        def in_own_context(place: int) -> Any:
            context = contexts.own()
            try:
                return function(context, slice(place, place + 1))
            finally:
                context.clear()

        self.rest()
        return list(contexts.row_threads.map(in_own_context, range(count)))


class Contexts:
    """Gives each thread of a worker its own context, on the heartbeat file of this descriptor."""

    def __init__(self, descriptor: int, threads: int, segments: Segments | None = None) -> None:
        self.segments = segments
        self.free_cells = cells(descriptor, threads)
        self.row_threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._local = threading.local()

    def own(self) -> ThreadContext:
        if not hasattr(self._local, "context"):
            self._local.context = ThreadContext(self)
            if Libraries.current and threading.current_thread() is not threading.main_thread():
                Libraries.current.apply_to_thread()
        return self._local.context  # type: ignore[no-any-return]
