"""The parent's handle on one worker process."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tfmpload import system
from tfmpload.errors import WorkerError
from tfmpload.executor import forks, heartbeat
from tfmpload.executor.environment import worker_environment
from tfmpload.executor.processes.channel import Channel
from tfmpload.executor.protocol import Activity
from tfmpload.script.files import holds_libraries

# A fresh interpreter: a fork of a process with TensorFlow's threads can deadlock, and
# multiprocessing's spawn would run the user's script again, with its import of TensorFlow.
_PROGRAM = """\
import sys  # tfmpload worker
sys.path[:] = filter(None, sys.path)  # Python has put the working directory first.
import json, os
sys.path[:], path, variable, arguments = json.loads(sys.argv[1])
from tfmpload.executor.processes.worker import main
sys.path[:] = path
os.environ.update({"PYTHONPATH": variable} if variable else {})
main(*arguments)
"""


class Launcher:
    """Starts workers in the surroundings that the parent had at first, so that all are alike."""

    def __init__(self, bell: socket.socket, files: tuple[int, ...], threads: int) -> None:
        self.bell, self.files, self.threads = bell, files, threads  # What all workers get.
        self.environment = {**os.environ, **worker_environment()}
        self.folder = os.getcwd()
        # A relative entry would mean another folder, if the script has changed its directory.
        self.variable = self.environment.get("PYTHONPATH")
        if self.variable is not None:
            folders = filter(os.path.isabs, self.variable.split(os.pathsep))
            kept = [each for each in folders if os.path.normpath(each) in sys.path]
            self.environment["PYTHONPATH"] = os.pathsep.join(kept)
        # The package may have been found through an import hook, or in another directory.
        self.path = [*map(str, sys.path), str(Path(__file__).resolve().parents[3])]
        # The script may have added its own folders only after it had imported the libraries.
        self.first_path = sorted(self.path, key=lambda folder: not holds_libraries(folder))


class Process:
    def __init__(self, launcher: Launcher, worker: int) -> None:
        self._threads = launcher.threads
        try:
            with forks.lock, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                mine, other = socket.socketpair()
                ours.enter_context(mine).setblocking(False)
                theirs.enter_context(other).setblocking(True)
                self._heartbeat = system.nameless_file("heartbeat")
                ours.callback(os.close, self._heartbeat)
                os.write(self._heartbeat, bytes(heartbeat.size(launcher.threads)))
                self._child = _spawn(launcher, other, self._heartbeat, worker)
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
        self._stacks = heartbeat.Stacks(self._heartbeat, launcher.threads)

    @property
    def is_over(self) -> bool:
        return self._process.poll() is not None

    def activities(self) -> list[Activity]:
        return heartbeat.read(self._heartbeat, self._threads)

    def stack(self) -> str:
        return self._stacks.read(None if self.is_over else self.pid)

    def cause_of_death(self) -> tuple[str, bool]:
        """For a worker whose socket has closed: the words, and whether it was killed."""
        if not self.has_ended(1.0):
            return "a closed connection", False
        return system.cause_of_exit(self._process.returncode)

    def has_ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))
        return self._process.returncode is not None

    def dismiss(self) -> None:
        """Lets an idle worker exit by itself, and so flush the files that `load` has written."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        """Ends it, and whatever `load` has started."""
        self._child.kill()
        self.has_ended(2.0)  # One that is stuck in the kernel runs no more code either.
        with forks.lock:
            self._descriptors.close()

    def disown(self) -> None:
        self._descriptors.close()
        self._process.returncode = 0  # It is not the forked child's to wait for.


def _spawn(launcher: Launcher, connection: socket.socket, notes: int, worker: int) -> system.Child:
    given = json.dumps(
        [launcher.first_path, launcher.path, launcher.variable, [worker, launcher.threads]]
    )
    arguments = ["-u", *["-O"] * sys.flags.optimize, "-c", _PROGRAM, given]
    sockets, files = (connection, launcher.bell), (notes, *launcher.files)
    return system.Child(arguments, sockets, files, launcher.environment, launcher.folder)
