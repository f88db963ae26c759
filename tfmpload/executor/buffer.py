"""The bounded, ordered buffer between the consumer and the thread that runs the pool."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable

from tfmpload.errors import Error
from tfmpload.executor import resources
from tfmpload.executor.protocol import Backend, WorkerOptions
from tfmpload.executor.scheduler import Scheduler
from tfmpload.executor.supervisor import REVIEW_SECONDS, Supervisor
from tfmpload.executor.work import Size, Work

# A buffer of the default size goes beyond what keeps the workers busy only within these.
_AMPLE_SECONDS = 1.0
_AMPLE_BYTES = 256 << 20
_AMPLE_ENTRIES = 512
# But a few large batches may load so soon that any delay in the trainer leaves the workers idle.
_BRIEF_SECONDS = 0.02
_BRIEF_BYTES = 512 << 20
_BRIEF_GROWTH = 3
_HEAD_START_SECONDS = 0.005
_SHORTAGE_SECONDS = 1.0  # For so long after the consumer has waited, workers lose no time.

_open: weakref.WeakSet[Buffer] = weakref.WeakSet()
_exiting = threading.Event()
_threads: set[int] = set()


class Buffer:
    """A window of `Work`. One consumer at a time appends to it, and takes from its front."""

    def __init__(self, pool: Backend, options: WorkerOptions) -> None:
        if _exiting.is_set():
            pool.close()
            raise Error("Workers can't start while the interpreter exits.")
        self.pool, self.has_slots = pool, pool.has_slots
        self.window: deque[Work] = deque()
        self.error: BaseException | None = None  # Once set, the workers are gone or going.
        self._options = options
        self._scheduler = Scheduler(options.threads, pool.message_seconds)
        self.supervisor = Supervisor(pool, options, self._scheduler)
        self._byte_limit = resources.buffer_bytes()
        self._changed = threading.Condition()
        self._is_awaited = False
        self._is_hungry = self._holds_back = False
        self._short_until = 0.0
        self._warned_of_tensorflow = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tfmpload", daemon=True)
        _open.add(self)
        self._thread.start()

    def capacity(self, typical: Work | Size) -> int:
        """How many entries like this one the window should hold."""
        count = self.needed(typical)
        if typical.nbytes is None:
            return count
        if self._options.capacity is None and (seconds := self.seconds_per_row):
            lanes = self.supervisor.wanted * self._options.threads
            rate = lanes / (seconds * max(typical.size, 1))
            nbytes = max(typical.nbytes, 1)
            ample = min(_AMPLE_SECONDS * rate, _AMPLE_BYTES / nbytes)
            brief = min(_BRIEF_SECONDS * rate, _BRIEF_BYTES / nbytes, _BRIEF_GROWTH * count)
            count = max(count, int(min(max(ample, brief), _AMPLE_ENTRIES)))
        return min(count, self._fitting(typical))

    def needed(self, typical: Work | Size) -> int:
        """How many entries keep the workers busy, or else how many the user has asked for."""
        options, workers = self._options, self.supervisor.wanted
        if options.capacity is not None:
            return options.capacity
        for_threads = math.ceil(2 * workers * options.threads / max(typical.width, 1))
        return 2 + max(for_threads, workers if typical.divisible else 2 * workers)

    @property
    def seconds_per_row(self) -> float | None:
        return self._scheduler.seconds_per_row

    def pids(self) -> list[int | None]:
        """One for each worker."""
        with self._changed:
            workers = () if self.error else self.supervisor.records
            return [self.pool.pid(worker) for worker in workers]

    def extend(self, works: Iterable[Work], *, can_wait: bool = False) -> None:
        """`can_wait` lets the consumer get its step under way before the workers wake."""
        with self._changed:
            self.window.extend(works)
            if self._is_hungry:
                self._is_hungry = False
                self._holds_back = can_wait and time.monotonic() > self._short_until
                self.pool.wake()

    def rearrange(self, works: list[Work]) -> None:
        """Makes these the window, and cancels what else was in it."""
        with self._changed:
            for work in set(self.window).difference(works):
                work.cancelled = True
            self.window = deque(works)
            self.pool.wake()

    def front(self, gives_up: Callable[[], bool] = lambda: False) -> Work | None:
        """Waits until the first entry is done, or until `gives_up` says so after a `nudge`."""
        work = self.window[0]
        with self._changed:
            if work.waiting:  # The consumer may have reopened it.
                self.pool.wake()
            self._is_awaited = True
            try:
                while not work.done:
                    if gives_up():
                        return None
                    if self.error is not None:
                        raise self.error
                    self._short_until = time.monotonic() + _SHORTAGE_SECONDS
                    self._changed.wait()
            except KeyboardInterrupt:
                self.stop(Error("Loading was stopped by Ctrl-C."))  # A worker may be hanging.
                raise
            finally:
                self._is_awaited = False
        if self.supervisor.has_tensorflow and not self._warned_of_tensorflow:
            self._warned_of_tensorflow = True
            warnings.warn(
                "The workers import TensorFlow, which costs each of them seconds and hundreds of "
                "MB, though no GPU. To avoid that, define load and the source's class in a "
                "module that doesn't import it, or in the script itself, and use NumPy in them.",
                stacklevel=2,
            )
        return work

    def nudge(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @property
    def lock(self) -> threading.Condition:
        """To be held while changing an entry, or taking one out of `window`."""
        return self._changed

    def stop(self, reason: BaseException) -> None:
        """Has the workers ended. Who waits for them gets `reason`."""
        with self._changed:
            if self.error is None:
                self.error = reason
                self.pool.wake()
            self._changed.notify_all()

    def close(self) -> None:
        if self._pid == os.getpid():  # A forked child has none of this, only the look of it.
            self.stop(Error("The loader was closed."))
            if self._thread is not threading.current_thread():
                self._thread.join(10)

    def _fitting(self, typical: Work | Size) -> int:
        if typical.nbytes is None:
            return self.supervisor.wanted * self._options.threads
        return max(1, self._byte_limit // max(typical.nbytes, 1))

    def _run(self) -> None:
        _threads.add(threading.get_ident())
        try:
            while self._turn():
                pass
        except BaseException as error:
            self.stop(error)
        finally:
            _threads.discard(threading.get_ident())
            self.pool.close()

    def _turn(self) -> bool:
        with self._changed:
            if self.error is not None:
                return False
            self._dispatch()
            is_busy = self.supervisor.is_busy
        events = self.pool.wait(REVIEW_SECONDS if is_busy else None)
        if self._holds_back:
            self._holds_back = False
            time.sleep(_HEAD_START_SECONDS)
        with self._changed:
            for event in events:
                self.supervisor.handle(event)
        return True

    def _dispatch(self) -> None:
        window = list(self.window)
        if window:
            del window[self._fitting(window[-1]) :]
        self.pool.expect(len(window))
        self.supervisor.review(lambda: any(work.waiting for work in window))
        now = time.monotonic()
        for worker, message in self._scheduler.assign(window, self.pool.allocate, now):
            self.pool.send(worker, message)
            self.supervisor.note_sent(worker)
        self._is_hungry = self._scheduler.has_room(now)
        if self._is_awaited and self.window[0].done:
            self._changed.notify_all()


def is_buffer_thread() -> bool:
    return threading.get_ident() in _threads


def interrupt_waiting() -> None:
    """Stops every buffer that a consumer is waiting for, on behalf of Ctrl-C."""
    for buffer in list(_open):
        if buffer._is_awaited:
            buffer.stop(Error("Loading was stopped by Ctrl-C."))


@atexit.register
def close_all() -> None:
    # TensorFlow joins its threads at exit, and one of them may be waiting for a batch.
    _exiting.set()
    for buffer in list(_open):
        buffer.stop(Error("The interpreter is exiting."))
    for buffer in list(_open):
        buffer.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
