"""Starts workers: as forks of a template where that is safe, and else as fresh interpreters.

    trainer --- template: imports the libraries once
                   |--- worker: imports the user's modules, and runs `setup`
                   '--- worker

The trainer itself never forks: with TensorFlow's threads that can deadlock. And multiprocessing's
spawn would run the user's script again, with its import of TensorFlow.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfmpload import system
from tfmpload.executor import forks, heartbeat, resources
from tfmpload.executor.environment import worker_environment
from tfmpload.executor.processes.needs import Imports
from tfmpload.executor.processes.process import Process
from tfmpload.script.files import holds_libraries
from tfmpload.system import effects, forking

logger = logging.getLogger("tfmpload")

_PROGRAM = """\
import sys  # tfmpload {0}
sys.path[:] = filter(None, sys.path)  # Python has put the working directory first.
import json, os
sys.path[:], path, variable, arguments = json.loads(sys.argv[1])
from tfmpload.executor.processes.{0} import main
sys.path[:] = path
os.environ.update(dict(PYTHONPATH=variable) if variable else ())
main(*arguments)
"""
_LOSSES_ALLOWED = 2  # Of templates in a row that have forked no worker.

_leases: dict[_Template, weakref.ref[_Lease]] = {}
_unsafe: set[object] = set()  # The settings and imports of templates that could not be forked.


class _Surroundings:
    """Those that the parent has now. A loader keeps its first, so that its workers are alike."""

    def __init__(self) -> None:
        self._environment = {**os.environ, **worker_environment()}
        self._folder = os.getcwd()
        # A relative entry would mean another folder, if the script has changed its directory.
        self._variable = self._environment.get("PYTHONPATH")
        if self._variable is not None:
            folders = filter(os.path.isabs, self._variable.split(os.pathsep))
            kept = [each for each in folders if os.path.normpath(each) in sys.path]
            self._environment["PYTHONPATH"] = os.pathsep.join(kept)
        # The package may have been found through an import hook, or in another directory.
        self._path = [*map(str, sys.path), str(Path(__file__).resolve().parents[3])]
        # The script may have added its own folders only after it had imported the libraries.
        self._first_path = sorted(self._path, key=lambda folder: not holds_libraries(folder))

    def settings(self) -> object:
        """Equal for two processes that would start alike."""
        own = json.dumps([sys.executable, vars(self)], sort_keys=True)
        return own, os.stat(self._folder).st_ino, forking.inheritance()

    def spawn(
        self, role: str, arguments: list[Any], sockets: Sequence[socket.socket], files: list[int]
    ) -> system.Child:
        given = json.dumps([self._first_path, self._path, self._variable, arguments])
        command = ["-u", *["-O"] * sys.flags.optimize, "-c", _PROGRAM.format(role), given]
        return system.Child(command, sockets, files, self._environment, self._folder)


class _Template:
    """The parent's handle on a template process. Several loaders' threads may use it at once."""

    def __init__(self, surroundings: _Surroundings, settings: object, imports: Imports) -> None:
        self.settings, self.imports = settings, imports
        self.nbytes = 0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.socket, other = forking.message_pair()
            ours.enter_context(self.socket)
            theirs.enter_context(other)
            ours.callback(os.close, notes := system.nameless_file("heartbeat"))
            self._child = surroundings.spawn("template", list(imports), [other], [notes])
            ours.callback(self._child.close)
            self._descriptors = ours.pop_all()
        self.process, self.stacks = self._child.process, heartbeat.Stacks(notes, threads=0)
        forks.inheritances.add(self)

    def verdict(self) -> str | None:
        """Why it can't be forked. Empty if it can, and None until it has said so."""
        with contextlib.suppress(OSError):
            # The message stays there, for the other loaders.
            flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
            if message := self.socket.recv(forking.MESSAGE_BYTES, flags):
                return str(json.loads(message))
            self.kill()  # It is dying.
        return None

    def kill(self) -> None:
        """Its workers go on."""
        if self.process.returncode is None:
            self._child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2.0)

    def close(self) -> None:
        _leases.pop(self, None)
        self.kill()
        self._descriptors.close()

    def disown(self) -> None:
        self._descriptors.close()
        self.process.returncode = 0  # It is not the forked child's to wait for.


class _Lease:
    """The template runs for as long as anything refers to this.

    A count of users would need a lock, and the garbage collector's thread must not wait for one.
    """

    def __init__(self, template: _Template) -> None:
        self.template = template
        _leases[template] = weakref.ref(self)

    def __del__(self) -> None:
        self.template.close()


def _lease_for(surroundings: _Surroundings, imports: Imports) -> _Lease | None:
    """On a template that runs already, or else on a new one. None if there can be none."""
    if sys.platform != "linux" or os.environ.get("TFMPLOAD_TEMPLATE") == "0":
        return None
    forks.watch()
    # If the system refuses a process, the attempt to start a worker will say so.
    with contextlib.suppress(OSError), forks.lock:
        effects.fill_standard_descriptors()
        if ((settings := surroundings.settings()), imports) in _unsafe:
            return None
        for template, reference in _leases.copy().items():
            fits = template.settings == settings and imports.can_use(template.imports)
            if fits and (lease := reference()) and template.process.poll() is None:
                return lease
        return _Lease(_Template(surroundings, settings, imports))
    return None


class HeadStart:
    """Has a template import the libraries while the script goes on, until a `Launcher` takes it."""

    def __init__(self) -> None:
        self._lease: _Lease | None = None

    def begin(self, imports: Imports) -> None:
        if sys.executable and not getattr(sys, "frozen", False) and not system.unmet_need():
            with contextlib.suppress(OSError):  # The working directory is gone.
                self._lease = _lease_for(_Surroundings(), imports)

    def end(self) -> None:
        self._lease = None


class Launcher:
    """Starts the workers of one loader. None of its calls waits for a template's imports."""

    def __init__(self, imports: Imports) -> None:
        self._surroundings, self._imports = _Surroundings(), imports
        self._lease = _lease_for(self._surroundings, imports)
        self._losses = 0

    def awaited(self) -> socket.socket | None:
        """None if a worker can be started now. Otherwise, ask again once this is readable."""
        while (template := self._template) is not None:
            verdict = template.verdict()
            if verdict:
                _unsafe.add((template.settings, template.imports))
                self.stop_forking(verdict)
            elif (code := template.process.poll()) is None:
                return template.socket if verdict is None else None
            else:
                self._replace_template(*system.cause_of_exit(code))
        return None

    def start(
        self, worker: int, threads: int, bell: socket.socket, files: Sequence[int]
    ) -> Process | None:
        """None if the template has turned out to be lost. Then ask `awaited` again."""
        template, arguments = self._template, [worker, threads]

        def spawn(connection: socket.socket, notes: int) -> system.Child | forking.Fork:
            given = (connection, bell), [notes, *files]
            if template is None:
                return self._surroundings.spawn("worker", arguments, *given)
            return forking.Fork(template.socket, arguments, *given)

        if template is None:
            return Process(spawn, threads)
        try:
            process = Process(spawn, threads)
        except forking.NoAnswer:
            template.kill()
            self._replace_template("giving no answer", True)
            return None
        template.nbytes = template.nbytes or resources.private_bytes(template.process.pid)
        resources.inherited_bytes[process.pid] = template.nbytes
        process.lease, self._losses = self._lease, 0
        return process

    def stop_forking(self, reason: str) -> None:
        if self._lease is not None:
            self._lease = None
            logger.info("Workers start as fresh interpreters, which takes longer: %s.", reason)

    def stack(self) -> str:
        """That of the template, for a worker that is waiting for it."""
        if (template := self._template) is None or template.process.poll() is not None:
            return ""
        return template.stacks.read(template.process.pid)

    def template_memory(self) -> tuple[object, int]:
        """What tells the template from others, and its bytes. Any thread may ask."""
        template = self._template
        return template, template.nbytes if template else 0

    def close(self) -> None:
        self._lease = None

    @property
    def _template(self) -> _Template | None:
        lease = self._lease
        return lease.template if lease else None

    def _replace_template(self, cause: str, was_killed: bool) -> None:
        self._losses += 1
        if was_killed and self._losses <= _LOSSES_ALLOWED:
            self._lease = _lease_for(self._surroundings, self._imports)
        else:  # If an import crashes, a fresh worker will show where.
            self.stop_forking(f"the template process died of {cause}")
