"""A small shared file in which a worker shows what it is doing, even when hung or dead.

It starts with two numbers for each thread: the task and row, and when the row was begun.
After them, `faulthandler` appends the worker's stack.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import struct
import time

from tfmpload import system
from tfmpload.executor.protocol import Activity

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
