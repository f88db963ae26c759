"""One entry of the buffer, such as a chunk: rows that wait, run, and may bring a worker down."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import ALL_ROWS, Slot, Task

Allocate = Callable[[int], Slot | None]

_CRASHES_ALLOWED = 3  # A worker can also be killed from outside, through no fault of the row.
_TIMEOUTS_ALLOWED = 1

task_ids = itertools.count(1)


class Size(NamedTuple):
    """Describes one batch or call, from which follows how many the buffer should hold."""

    rows: int
    width: int  # How many threads it can keep busy.
    divisible: bool  # Whether several workers may share it.
    nbytes: int | None


class Work(ABC):
    """The scheduler takes tasks out of this, and brings back results or the lack of them.

    Its rows form batches of `stride` rows. Unless it is `divisible`, a task takes whole batches.
    Both the consumer and the dispatcher use it, under the buffer's lock.
    """

    # Pinned work has state in a worker, so its tasks go to that one, for as long as it lives.
    is_pinned = False
    worker: int | None = None
    can_move = False  # Whether it has no such state just now.
    is_crowded = False  # Another worker has less, so it should come to a point where it can move.

    def __init__(self, rows: int, stride: int = 1, divisible: bool = True) -> None:
        self.size, self.stride, self.divisible = rows, stride, divisible
        self.waiting = list(range(rows))  # Always sorted.
        self.crashed: set[int] = set()  # Rows that were running when a worker was lost.
        self.cancelled = False
        self._crash_counts: Counter[tuple[int, bool]] | None = None

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether there is something for the consumer to take."""

    @property
    @abstractmethod
    def nbytes(self) -> int | None:
        """The memory that the result is expected to take, once there is a basis for a guess."""

    @abstractmethod
    def task_for(self, rows: list[int], allocate: Allocate) -> Task: ...

    @abstractmethod
    def accept(self, rows: list[int], result: Any) -> None:
        """Takes what `Job.run` has yielded for these rows."""

    @abstractmethod
    def fail(self, row: int, failure: Failure) -> None:
        """Takes the news that a row, which is neither waiting nor running, will not succeed."""

    @abstractmethod
    def name(self, row: int) -> str:
        """The row as a warning should call it."""

    def claim(self, most: int, allocate: Allocate) -> Task:
        """A task with about `most` of the waiting rows. One that has crashed gets its own."""
        places = self._crashed_places()
        is_alone = places is not None
        if places is None:
            places = slice(most)
            if most < len(self.waiting) and (most >= self.stride or not self.divisible):
                first, last = self.waiting[0] // self.stride, self.waiting[most] // self.stride
                places = slice(bisect_left(self.waiting, max(first + 1, last) * self.stride))
        rows = self.waiting[places]
        del self.waiting[places]
        task = self.task_for(rows, allocate)
        return task._replace(alone=True) if is_alone else task

    @property
    def needs_idle_worker(self) -> bool:
        return self._crashed_places() is not None

    def companions(self, row: int) -> range:
        """The rows that run together with this one."""
        if self.divisible and row >= 0:
            return range(row, row + 1)
        start = self.batch_of(row) * self.stride
        return range(start, start + self.stride)

    def batch_of(self, row: int) -> int:
        return row // self.stride if row >= 0 else ALL_ROWS - row

    def requeue(self, rows: Iterable[int]) -> None:
        if rows := list(rows):
            self.waiting = sorted(self.waiting + rows)

    def count_crash(self, row: int, timed_out: bool) -> bool:
        """Counts a crash or a timeout against a row. True once it has had too many."""
        counts = self._crash_counts = self._crash_counts or Counter()
        counts[row, timed_out] += 1
        return counts[row, timed_out] > (_TIMEOUTS_ALLOWED if timed_out else _CRASHES_ALLOWED)

    def reset_crashes(self, row: int) -> None:
        """For a row that now stands for another sample."""
        self.crashed.discard(row)
        if self._crash_counts:
            del self._crash_counts[row, True], self._crash_counts[row, False]

    def waiting_places(self, rows: range) -> slice:
        """Where these rows stand in `waiting`."""
        return slice(bisect_left(self.waiting, rows.start), bisect_left(self.waiting, rows.stop))

    def _crashed_places(self) -> slice | None:
        for row in sorted(self.crashed):
            places = self.waiting_places(self.companions(row))
            if places.start < places.stop:
                return places
        return None
