"""The ordered buffer of work that the consumer and the dispatcher share."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable

from tfmpload import system
from tfmpload.errors import WorkerError
from tfmpload.executor.work import Work


class Condition:
    """A condition variable that survives Ctrl-C.

    `threading.Condition` takes and releases its lock in Python code, where KeyboardInterrupt can
    come between any two steps. Here only `with` statements on a built-in lock do that.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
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
