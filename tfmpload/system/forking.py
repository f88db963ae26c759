"""Linux only: a process that forks workers on request, and the trainer's handle on such a worker.

The forked worker is that process's child, but its lifeline leads to the trainer like any other's.
What the trainer would know of a child of its own, the pid and the exit code, it is told on a
further socket.
"""

from __future__ import annotations

import array
import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfmpload.system import posix

MESSAGE_BYTES = 1 << 16
_MOST_DESCRIPTORS = 16
_ANSWER_SECONDS = 5.0
# jemalloc has handlers for a fork. In the child, the threads that allocate do this one's work.
_HARMLESS_THREADS = frozenset({"jemalloc_bg_thd"})
_INHERITED = re.compile(r"^(?:Umask|[UG]id|Groups|Sig[IB]|Cap|NoNew|Seccomp|\w+_allowed).*", re.M)


class NoAnswer(Exception):
    """The process that forks is dead or stuck."""


def message_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for each in pair:
        each.setblocking(True)
    return pair


def inheritance() -> tuple[object, ...]:
    """What a process that this thread starts would inherit, apart from the environment."""
    own = Path("/proc/thread-self")
    files = [(status.st_dev, status.st_ino) for status in map(os.fstat, (1, 2))]
    texts = _INHERITED.findall((own / "status").read_text(errors="replace"))
    for name in ("limits", "cgroup", "oom_score_adj"):
        with contextlib.suppress(OSError):
            texts.append((own / name).read_text(errors="replace"))
    return *files, *texts, os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)


def holdings() -> set[str]:
    """In words, all that a fork of this process would share with it."""
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not (target := os.readlink(link)).startswith("/proc/"):  # As that of this listing.
                found.add(f"the descriptor {link.name} of {target}")
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if line.split()[1] in ("rw-s", "rwxs"):
            found.add(f"shared memory of {line.split(maxsplit=5)[-1]}")
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        found.add("a child process")
    return found


def threads_lost_in_a_fork() -> set[str]:
    if _threads():  # OpenBLAS stops its own before a fork, and starts them again when needed.
        if (pid := _fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        time.sleep(0.01)  # A thread that has been joined may still be listed.
    return {f"a thread named {name}" for name in _threads()}


def _threads() -> set[str]:
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid():
                names.add((task / "comm").read_text(errors="replace").strip())
    return names - _HARMLESS_THREADS


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of any thread, and those have been checked.
        return os.fork()


class Fork:
    """In the trainer. It has the methods of a `Child`, and those of its `process`.

    Attributes:
        resignation: Why the worker has ended itself, if it has.
        is_code_lost: The process that forked it has ended first, so `returncode` is a guess.
    """

    def __init__(
        self,
        server: socket.socket,
        arguments: list[Any],
        sockets: Sequence[socket.socket],
        files: Sequence[int],
    ) -> None:
        self.pid = 0
        self.returncode: int | None = None
        self.resignation: str | None = None
        self.is_code_lost = False
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                lifeline, held_end = os.pipe()
                ours.callback(os.close, held_end)
                theirs.callback(os.close, lifeline)
                self._news, other = message_pair()
                ours.enter_context(self._news)
                theirs.enter_context(other)
                given = [other.fileno(), lifeline, *(each.fileno() for each in sockets), *files]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", given))]
                request = json.dumps([arguments, len(sockets)]).encode()
                try:
                    server.sendmsg([request], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                except (ConnectionError, BlockingIOError):
                    raise NoAnswer from None
            self._hear(_ANSWER_SECONDS)
            if not self.pid:
                raise NoAnswer
            self._descriptors = ours.pop_all()

    @property
    def process(self) -> Fork:
        return self

    def poll(self) -> int | None:
        while self.returncode is None and self._hear(0):
            pass
        return self.returncode

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.returncode is None:
            if not self._hear(max(deadline - time.monotonic(), 0)):
                raise subprocess.TimeoutExpired("worker", seconds)

    def kill(self) -> None:
        """Ends it, and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self._descriptors.close()

    def _hear(self, seconds: float) -> bool:
        self._news.settimeout(seconds)
        try:
            message = self._news.recv(MESSAGE_BYTES)
        except (BlockingIOError, TimeoutError):
            return False
        kind, value = json.loads(message) if message else ("lost", 0)
        if kind == "error":
            raise OSError(value, os.strerror(value))
        if kind == "pid":
            self.pid = value
        elif kind == "resignation":
            self.resignation = str(value)
        else:
            self.is_code_lost = kind == "lost"
            self.returncode = -signal.SIGKILL if self.is_code_lost else value
        return True


class Forked(NamedTuple):
    """In a worker: what its `Fork` was given."""

    arguments: list[Any]
    sockets: list[socket.socket]
    files: list[int]
    news: int  # It stays open until the process is gone, which is what its end tells the trainer.
    pid: int

    def resign(self, reason: str) -> None:
        """Ends the worker, through no sample's fault. Its threads and children may call this."""
        _tell(self.news, "resignation", reason)
        os.killpg(self.pid, signal.SIGKILL)


def become_server() -> tuple[socket.socket, list[int], int]:
    """As `become_worker` for a `Child` with one socket, but with no thread. Also its lifeline."""
    lifeline, (connection,), files = posix.take_over_from_parent()
    posix.have_killed_on_close(lifeline)
    (poll := select.poll()).register(lifeline, select.POLLIN)
    if poll.poll(0):  # The parent is dead already.
        os._exit(0)
    return socket.socket(fileno=connection), files, lifeline


def serve(requests: socket.socket, own_files: Sequence[int]) -> Forked:
    """Forks a worker for each `Fork`, and returns in that worker. `own_files` are closed there."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None) or signal.SIG_DFL
    signal.siginterrupt(signal.SIGCHLD, False)
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    children: dict[int, int] = {}  # The socket for the news of each.
    poll = select.poll()
    for each in (requests, woken):
        poll.register(each, select.POLLIN)
    while True:
        if woken in dict(poll.poll()):
            os.read(woken, MESSAGE_BYTES)
            _reap(children)
            continue
        request, given, *_ = socket.recv_fds(requests, MESSAGE_BYTES, _MOST_DESCRIPTORS)
        if not request:
            os._exit(0)
        news = given[0]
        try:
            if (pid := _fork()) == 0:
                break
            children[pid] = news
            _announce(pid, news)
        except OSError as error:
            _tell(news, "error", error.errno)
            os.close(news)
        for descriptor in given[1:]:
            os.close(descriptor)
    _announce(os.getpid(), news)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, on_child)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    requests.close()
    for descriptor in (woken, wake, *own_files, *children.values()):
        os.close(descriptor)
    for descriptor in given:
        os.set_inheritable(descriptor, False)
    posix.outlast_sigterm()
    posix.die_with_parent(given[1])
    arguments, count = json.loads(request)
    sockets = [socket.socket(fileno=each) for each in given[2 : 2 + count]]
    return Forked(arguments, sockets, given[2 + count :], news, os.getpid())


def _announce(pid: int, news: int) -> None:
    """Both sides of a fork do this, so that the trainer needn't wait for the slower one."""
    with contextlib.suppress(ProcessLookupError):
        os.setpgid(pid, pid)
    _tell(news, "pid", pid)


def _reap(children: dict[int, int]) -> None:
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        _tell(news := children.pop(ended[0]), "exit", os.waitstatus_to_exitcode(ended[1]))
        os.close(news)


def _tell(news: int, kind: str, value: object) -> None:
    with contextlib.suppress(OSError):  # The trainer no longer listens.
        os.write(news, json.dumps([kind, value]).encode())
