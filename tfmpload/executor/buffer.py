"""One entry of the buffer, such as a chunk: rows that wait, run, and may bring a worker down."""

from __future__ import annotations

import contextlib
import itertools
import queue
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tfmpload import system
from tfmpload.errors import WorkerError
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import ALL_ROWS, Slot, Task
from tfmpload.system.locks import new_lock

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
        self.created = time.monotonic()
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


class Condition:
    """A condition variable that survives Ctrl-C.

    `threading.Condition` takes and releases its lock in Python code, where KeyboardInterrupt can
    come between any two steps. Here only `with` statements on a built-in lock do that.
    """

    def __init__(self) -> None:
        self.lock = new_lock()
        self._waiters: list[queue.SimpleQueue[None]] = []

    def wait_for(self, predicate: Callable[[], object]) -> None:
        """To be called without the lock. The predicate runs with it."""
        while True:
            with self.lock:
                if predicate():
                    return
                waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
                self._waiters.append(waiter)
            system.wait_for_item(waiter)

    def notify_all(self) -> None:
        with self.lock:
            for waiter in self._waiters:
                waiter.put(None)
            self._waiters.clear()

    def release_fully(self) -> None:
        """For a thread that an exception has taken out of all its `with` statements."""
        with contextlib.suppress(RuntimeError):
            while True:
                self.lock.release()


class Buffer:
    """The consumer adds work at the back, and waits for and removes the front.

    The dispatcher's thread changes the entries, but never which ones there are. `lock` guards
    both. A buffer serves one start of the workers: once it has an `error`, it is over.
    """

    def __init__(self, wake_dispatcher: Callable[[], None] = lambda: None) -> None:
        self.changed = Condition()
        self.lock = self.changed.lock
        self.window: deque[Work] = deque()
        self.pinned: dict[Work, None] = {}  # It stands beside the window, and has no order.
        self.error: BaseException | None = None
        self.is_error_due = False  # The workers have failed, and no consumer has been told.
        self.awaited: Work | None = None
        self.has_idle_worker = False
        self.is_over_budget = False  # Some entries are not loaded until earlier ones have gone.
        self._wake_dispatcher = wake_dispatcher

    @property
    def front(self) -> Work | None:
        with self.lock:
            return self.window[0] if self.window else None

    def entries(self) -> list[Work]:
        with self.lock:
            return list(self.window)

    def extend(self, works: Iterable[Work]) -> None:
        with self.lock:
            self.window.extend(works)
            self.offer()

    def pin(self, work: Work) -> None:
        with self.lock:
            self.pinned[work] = None
            self.offer()

    def unpin(self, work: Work) -> None:
        with self.lock:
            work.cancelled = True
            self.pinned.pop(work, None)

    @property
    def has_waiting_rows(self) -> bool:
        with self.lock:
            return any(work.waiting for work in (*self.window, *self.pinned))

    def offer(self) -> None:
        """Tells the dispatcher that more rows wait. A busy worker will ask for them by itself."""
        if self.has_idle_worker:
            self.has_idle_worker = False
            self._wake_dispatcher()

    def remove(self, work: Work) -> None:
        """Takes out the front entry, if it still is this one."""
        with self.lock:
            if self.window and self.window[0] is work:
                self.window.popleft().cancelled = True
                if self.is_over_budget:
                    self.offer()

    def rearrange(self, works: Iterable[Work]) -> None:
        """Makes these the entries, and cancels all others."""
        with self.lock:
            earlier, self.window = self.window, deque(works)
            for work in set(earlier).difference(self.window):
                work.cancelled = True
            self._wake_dispatcher()

    def stop(self, reason: BaseException) -> None:
        """Has the workers ended. Who waits for them gets `reason`."""
        with self.lock:
            self.is_error_due |= self.error is None and isinstance(reason, WorkerError)
            self.error = self.error or reason
            self._wake_dispatcher()
            self.changed.notify_all()
