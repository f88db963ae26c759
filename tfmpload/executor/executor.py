"""The one interface to whatever runs a job: the caller itself, processes or Ray."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from tfmpload.errors import Error
from tfmpload.executor import forks
from tfmpload.executor.buffer import Buffer, Size, Work
from tfmpload.executor.forks import ProcessLock
from tfmpload.executor.protocol import CacheStats, Slot
from tfmpload.snapshot.script_thread import ScriptThread

GivesUp = Callable[[], bool]

_DROP_SECONDS = 1.0  # Workers usually end within milliseconds, and then `del` has freed all.


class Figures(NamedTuple):
    restarts: int = 0
    pids: tuple[int | None, ...] = ()  # One for each worker.


class Executor(ABC):
    """Runs the work in a buffer, earliest first.

    It starts on demand, and again after `close`, after an error and in a forked child. One
    consumer at a time uses it. Any thread may call `nudge`, `close` and `figures`.
    """

    in_caller = False
    borrows_generators = False  # Whether the user's code draws from this process's own.
    shares_memory = True  # Whether `allocate` can give slots.

    def __init__(self, script_thread: ScriptThread) -> None:
        self.script_thread = script_thread
        self.cache_stats = CacheStats()  # Over all starts.
        self._buffer: Buffer | None = None
        self._pid = os.getpid()
        self._life_cycle = ProcessLock()

    @property
    def buffer(self) -> Buffer | None:
        """None unless it has been started in this process, and not closed since."""
        return self._buffer if self._pid == os.getpid() else None

    def start(self, gives_up: GivesUp = lambda: False) -> Buffer | None:
        """None if `gives_up` says so. No `close` can come between that question and the start."""
        with self._life_cycle():
            if gives_up():
                return None
            if (buffer := self.buffer) is None or (buffer.error and not buffer.is_error_due):
                self._stop()
                self._pid = os.getpid()
                self._buffer = self._open()
            return self._buffer

    def nudge(self) -> None:
        """Has a consumer that waits ask its `gives_up` again."""
        if (buffer := self.buffer) is not None:
            buffer.changed.notify_all()

    def close_when_dropped(self, owner: object, close: Callable[[], object]) -> None:
        """Has `close` called once the owner is garbage."""
        weakref.finalize(owner, self._close_aside, close).atexit = False

    def _close_aside(self, close: Callable[[], object]) -> None:
        """The collector's thread may hold any lock that the closing needs, so it only looks on."""
        if self.in_caller or self.buffer is None:
            close()
            return
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and stops them all.
            thread = threading.Thread(target=close, name="tfmpload-close", daemon=True)
            thread.start()
            thread.join(0 if forks.is_held_here() else _DROP_SECONDS)

    def close(self) -> None:
        self._stop()

    def _stop(self) -> None:
        with self._life_cycle():
            if (buffer := self.buffer) is not None:
                buffer.stop(Error("The loader was closed."))
                buffer.rearrange([])
                buffer.pinned = {}
            self._shut_down()
            self._buffer = None

    @abstractmethod
    def wait(self, buffer: Buffer, work: Work, gives_up: GivesUp) -> bool:
        """Returns once the work is ready, or with False once `gives_up` says so."""

    @abstractmethod
    def capacity(self, size: Size) -> int:
        """How many batches or calls of this size the buffer should hold."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Slot | None: ...

    @abstractmethod
    def update(self, *, waits: bool = True) -> bool:
        """Has later work run the job as it is now. False if the workers have that already.

        Unless it `waits`, large data may still be being compared. So ask `missed_change` later.
        """

    def missed_change(self, *, waits: bool) -> str | None:
        """What has turned out to be changed since the latest `update`, if anything has."""
        return None

    def has_read_old_files(self) -> bool:
        """Whether work that was under way at the latest `update` has read a rewritten file."""
        return False

    def figures(self) -> Figures:
        return Figures()

    @abstractmethod
    def _open(self) -> Buffer: ...

    @abstractmethod
    def _shut_down(self) -> None:
        """Lets go of what `_open` has started, if anything. The buffer has been stopped."""
