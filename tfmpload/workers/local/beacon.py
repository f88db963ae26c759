"""A small shared file in which a worker shows what it is doing, even when hung or dead.

It starts with two numbers for each thread: the task and row, and when the row was begun.
After them, `faulthandler` appends the worker's stack.
"""

from __future__ import annotations

import mmap
import os
import struct
import time

from tfmpload.workers.protocol import Activity

ROW_BITS = 26
RESTING = -1.0
_CELL = struct.Struct("qd")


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
    first, second = (os.pread(descriptor, size(threads), 0) for _ in range(2))
    activities = []
    for earlier, (place, start) in zip(
        _CELL.iter_unpack(first), _CELL.iter_unpack(second), strict=True
    ):
        if place:
            task, row = divmod(place, 1 << ROW_BITS)
            # A cell that is changing belongs to a thread that is getting on.
            seconds = now - start if start and earlier == (place, start) else 0.0
            activities.append(Activity(task, row - 1, None if start == RESTING else seconds))
    return activities
