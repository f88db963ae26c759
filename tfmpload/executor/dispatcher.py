"""The thread that carries work from a buffer to the workers, and their results back.

consumer --- Buffer --- Dispatcher --- Backend --- workers
                          |     |
                   Scheduler   Supervisor
               (who does what) (who is replaced)
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time

from tfmpload.errors import Error
from tfmpload.executor import resources
from tfmpload.executor.buffer import Buffer, Work
from tfmpload.executor.protocol import (
    REVIEW_SECONDS,
    Backend,
    CacheStats,
    Finished,
    Reported,
    WorkerOptions,
)
from tfmpload.executor.scheduler import Scheduler
from tfmpload.executor.supervisor import Supervisor
from tfmpload.snapshot.relay import Relay
from tfmpload.system import effects

_JOIN_SECONDS = 10
_LAST_REPORTS_SECONDS = 2.0

_running: dict[int, Dispatcher] = {}  # By the id of the thread.
_exiting = threading.Event()


class Dispatcher:
    """Owns the backend from `start` on, and closes it once the buffer has been stopped."""

    def __init__(
        self, backend: Backend, options: WorkerOptions, relay: Relay, cache_stats: CacheStats
    ) -> None:
        self._cache_stats = cache_stats
        self.backend, self.buffer = backend, Buffer(backend.wake)
        self.scheduler = Scheduler(options.threads, backend.message_seconds)
        self.supervisor = Supervisor(backend, options, self.scheduler, self.buffer.lock)
        self.spare_bytes = 0  # The consumer sets it. See `Backend.keep_spare`.
        self.pid, self._relay = os.getpid(), relay
        self._thread = threading.Thread(target=self._run, name="tfmpload", daemon=True)
        # `Thread.join` takes a thread for ended once Ctrl-C has interrupted it.
        self._has_ended, self._end = False, queue.SimpleQueue[None]()

    def start(self) -> None:
        if _exiting.is_set():
            self.backend.close()
            raise Error("Workers can't start while the interpreter exits.")
        self._thread.start()

    def join(self) -> None:
        if self._thread.ident not in (None, threading.get_ident()):
            with contextlib.suppress(queue.Empty):
                if not self._has_ended:
                    self._end.put(self._end.get(timeout=_JOIN_SECONDS))
                self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        _running[threading.get_ident()] = self
        try:
            while self.buffer.error is None:
                self._dispatch()
                self._listen()
        except BaseException as error:
            self.buffer.stop(error)
        finally:
            try:
                self.backend.close()
                self._relay.flush(_LAST_REPORTS_SECONDS)
            finally:
                del _running[threading.get_ident()]
                self._has_ended = True
                self._end.put(None)

    def _dispatch(self) -> None:
        buffer, scheduler = self.buffer, self.scheduler
        self.backend.keep_spare(self.spare_bytes)
        self._notify()  # Before the review, which may take long.
        self.supervisor.review(lambda: buffer.has_waiting_rows, buffer.awaited is not None)
        with buffer.lock:
            now, admitted = time.monotonic(), self._admitted()
            pinned = sorted(buffer.pinned, key=lambda work: work is not buffer.awaited)
            messages = scheduler.assign(admitted, self.backend.allocate, now, pinned)
            buffer.is_over_budget = len(admitted) < len(buffer.window)
            buffer.has_idle_worker = scheduler.has_room(now)
        for worker, message in messages:
            self.backend.send(worker, message)
            self.supervisor.note_sent(worker)
        self._notify()

    def _listen(self) -> None:
        for event in self.backend.wait(REVIEW_SECONDS if self.supervisor.is_busy else None):
            if isinstance(event, Reported):
                self._relay.add(event.reports)
                continue
            self._cache_stats.add(event.cache_stats if isinstance(event, Finished) else None)
            self.supervisor.handle(event)

    def _notify(self) -> None:
        with self.buffer.lock:
            if (work := self.buffer.awaited) is not None and work.is_ready:
                self.buffer.changed.notify_all()

    def _admitted(self) -> list[Work]:
        """The entries that fit in memory. Some may have been added before their size was known."""
        window = list(self.buffer.window)
        room, unknown = resources.buffer_bytes(), self.supervisor.wanted * self.scheduler.threads
        for count, work in enumerate(window):
            if (nbytes := work.nbytes) is None:
                unknown -= 1
            else:
                room -= nbytes
            if count and min(room, unknown) < 0:
                return window[:count]
        return window


def is_dispatcher_thread() -> bool:
    return threading.get_ident() in _running


def interrupt_waiting() -> None:
    """Stops the workers that a consumer is waiting for, on behalf of Ctrl-C."""
    for dispatcher in _of_this_process():
        if dispatcher.buffer.awaited is not None:
            dispatcher.buffer.stop(Error("Loading was stopped by Ctrl-C."))


def stop_all() -> None:
    # TensorFlow joins its threads at exit, and one of them may be waiting for a batch.
    _exiting.set()
    dispatchers = _of_this_process()
    for dispatcher in dispatchers:
        dispatcher.buffer.stop(Error("The interpreter is exiting."))
    for dispatcher in dispatchers:
        dispatcher.join()


def _of_this_process() -> list[Dispatcher]:
    return [each for each in _running.copy().values() if each.pid == os.getpid()]


effects.at_exit(stop_all)
