"""The parent's handle on one worker process."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Callable

from tfmpload import system
from tfmpload.errors import WorkerError
from tfmpload.executor import forks, heartbeat, resources
from tfmpload.executor.processes.channel import Channel
from tfmpload.executor.protocol import Activity
from tfmpload.system.forking import Fork


class Process:
    """`spawn` gets the worker's end of its socket, and its heartbeat file.

    Attributes:
        lease: Keeps the template alive that it was forked from, as only that can tell its end.
    """

    def __init__(
        self, spawn: Callable[[socket.socket, int], system.Child | Fork], threads: int
    ) -> None:
        self._threads, self._weighings = threads, 0
        self.lease: object = None
        try:
            with forks.lock, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                mine, other = socket.socketpair()
                ours.enter_context(mine).setblocking(False)
                theirs.enter_context(other).setblocking(True)
                self._heartbeat = system.nameless_file("heartbeat")
                ours.callback(os.close, self._heartbeat)
                os.write(self._heartbeat, bytes(heartbeat.size(threads)))
                self._child = spawn(other, self._heartbeat)
                ours.callback(self._child.close)
                self._process = self._child.process
                self._descriptors = ours.pop_all()
                forks.inheritances.add(self)
        except OSError as error:
            raise WorkerError(
                f"A worker process could not be started: {error}. Use fewer workers, or "
                "num_workers=0 to load in this process."
            ) from error
        self.pid = self._process.pid
        self.channel = Channel(mine)
        self._stacks = heartbeat.Stacks(self._heartbeat, threads)

    @property
    def is_over(self) -> bool:
        return self._process.poll() is not None

    @property
    def resignation(self) -> str | None:
        """Why it has ended itself to make way for a fresh interpreter, if it has."""
        return self._child.resignation if isinstance(self._child, Fork) else None

    def activities(self) -> list[Activity]:
        return heartbeat.read(self._heartbeat, self._threads)

    def stack(self) -> str:
        return self._stacks.read(None if self.is_over else self.pid)

    def private_bytes(self) -> int:
        self._weighings += 1
        if self._weighings.bit_count() == 1:  # Ever less often: it writes to most pages early.
            resources.note_copied_pages(self.pid)
        return resources.private_bytes(self.pid)

    def cause_of_death(self) -> tuple[str, bool]:
        """For a worker whose socket has closed: the words, and whether it was killed."""
        if not self.has_ended(1.0):
            return "a closed connection", False
        if isinstance(self._child, Fork) and self._child.is_code_lost:
            return "an unknown cause", True
        assert self._process.returncode is not None
        return system.cause_of_exit(self._process.returncode)

    def has_ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))
        return self._process.returncode is not None

    def dismiss(self) -> None:
        """Lets an idle worker exit by itself, and so flush the files that `load` has written."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def begin_to_kill(self) -> None:
        self._child.kill()

    def kill(self) -> None:
        """Ends it, and whatever `load` has started."""
        self._child.kill()
        self.has_ended(2.0)  # One that is stuck in the kernel runs no more code either.
        with forks.lock:
            self._descriptors.close()
        resources.inherited_bytes.pop(self.pid, None)
        self.lease = None

    def disown(self) -> None:
        self._descriptors.close()
        self._process.returncode = 0  # It is not the forked child's to wait for.
