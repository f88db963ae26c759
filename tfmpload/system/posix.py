"""Linux, and systems like it. Loading in the caller needs neither `fcntl` nor `resource`."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import math
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_NICENESS = 5
_MFD_CLOEXEC = _MS_ASYNC = 1
_PUNCH_HOLE, _F_PUNCHHOLE = 3, 99  # The mode of Linux's `fallocate`, and the command of macOS.

# Conda's Python has no `os.memfd_create`, and a temporary file would be written to the disk.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_memfd_create = getattr(_libc, "memfd_create", None)

# Ctrl-C is for the parent alone. A new session does that too, but Linux may then schedule the
# worker as a group of its own, where its niceness counts for nothing.
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)


def nameless_file(label: str) -> int:
    """It needs no room in /dev/shm, can't be left behind, and may be given to a `Child`."""
    if _memfd_create is not None:
        descriptor: int = _memfd_create(f"tfmpload-{label}".encode(), _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def temporary_file(path: str, owner: object) -> int:
    """A new file, which others may open by its path for as long as the owner lives."""
    descriptor, pid = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), os.getpid()

    def remove() -> None:
        if os.getpid() == pid:
            Path(path).unlink(missing_ok=True)

    weakref.finalize(owner, remove)
    return descriptor


def open_file(path: str | Path, flags: int) -> int:
    """As `os.open`. Others may rename or remove the file meanwhile."""
    return os.open(path, flags | os.O_NOFOLLOW * bool(flags & os.O_CREAT), 0o666)


# Any thread may call these three.


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    return os.pread(descriptor, size, offset)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    return os.pwrite(descriptor, data, offset)


def read_into(descriptor: int, memory: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [memory], offset)


def append(descriptor: int, data: bytearray) -> range | None:
    """Where it lies now, whatever other processes append. None if it has to be tried later.

    The file is open with `O_APPEND`, and one thread uses it at a time.
    """
    written = os.write(descriptor, data)
    end = os.lseek(descriptor, 0, os.SEEK_CUR)
    return range(end - written, end)


def lock(descriptor: int, *, keeps_readers_out: bool) -> None:
    """Until it is closed. Raises BlockingIOError if another has it, and OSError without locks."""
    try:
        import fcntl
    except ImportError as error:
        raise OSError("This system has no locks.") from error
    fcntl.flock(descriptor, (fcntl.LOCK_EX if keeps_readers_out else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def folder_lock(folder: Path) -> int:
    """What to `lock` in order to have a folder alone."""
    return os.open(folder, os.O_RDONLY)


def mappable_bytes(mapped: int) -> float:
    """What shared memory may reach under `ulimit -f` and `-v`, beside what is mapped already."""
    import resource

    file_size, address_space = (
        math.inf if (soft := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY else soft
        for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS)
    )
    # Most of the addresses that are left must stay free for the model.
    return max(0, min(file_size, (address_space - mapped) / 4))


def resize_space(space: int, nbytes: int) -> None:
    """A space is a nameless file that stands for shared memory. Unwritten pages cost nothing."""
    os.ftruncate(space, nbytes)


def map_segment(space: int, start: int, length: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    return mmap.mmap(space, length, access=access, offset=start)


def free_pages(space: int, segment: mmap.mmap, start: int, offset: int, size: int) -> bool:
    """Gives a part of the segment back to the system. False where only `resize_space` can."""
    with contextlib.suppress(AttributeError, OSError):
        segment.madvise(mmap.MADV_REMOVE, offset, size)
        return True
    if _libc is not None:
        place = ctypes.c_int64(start + offset), ctypes.c_int64(size)
        return not _libc.fallocate(space, _PUNCH_HOLE, *place)
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(space, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, start + offset, size))
            return True
    return False


def unmet_need() -> str | None:
    """What workers need and this system lacks."""
    is_met = hasattr(os, "killpg") and hasattr(select, "poll")
    return None if is_met else "POSIX process groups and poll"


def most_descriptors() -> int:
    return os.sysconf("SC_OPEN_MAX")


class Child:
    """A Python that calls `become_worker`. It ends with its parent, however that ends."""

    def __init__(
        self,
        arguments: list[str],
        sockets: Sequence[socket.socket],
        files: Sequence[int],
        environment: Mapping[str, str],
        folder: str,
    ) -> None:
        lifeline, self._held_end = os.pipe()
        connections = [each.fileno() for each in sockets]
        try:
            self.process = subprocess.Popen(
                [sys.executable, *arguments, json.dumps([lifeline, connections, files])],
                stdin=subprocess.DEVNULL,
                pass_fds=(lifeline, *connections, *files),
                env=environment,
                cwd=folder,
                **_OWN_GROUP,
            )
        except BaseException:
            self.close()
            raise
        finally:
            os.close(lifeline)

    def kill(self) -> None:
        """Ends it, and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._held_end)


class Poller:
    """Waits for sockets. One whose other end has closed is always reported."""

    def __init__(self) -> None:
        self._poll = select.poll()

    def watch(self, connection: socket.socket, *, reads: bool, writes: bool) -> None:
        """One that isn't watched for `reads` may be reported for them all the same."""
        events = select.POLLHUP | reads * select.POLLIN | writes * select.POLLOUT
        self._poll.register(connection, events)

    def forget(self, connection: socket.socket) -> None:
        self._poll.unregister(connection)

    def wait(self, seconds: float | None) -> list[int]:
        return [each for each, _ in self._poll.poll(None if seconds is None else seconds * 1000)]


def cause_of_exit(code: int) -> tuple[str, bool]:
    """The words, and whether the process was killed."""
    if code >= 0:
        return f"exit code {code}", False
    names = {number.value: number.name for number in signal.Signals}
    return f"signal {names.get(-code, -code)}", -code in (signal.SIGKILL, signal.SIGTERM)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR2)


def offer_stack(descriptor: int) -> None:
    """From now on, `ask_for_stack` has this process write its stack there."""
    faulthandler.register(signal.SIGUSR2, descriptor)


def is_mapped(address: int) -> bool:
    """Whether this process has memory at that address."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return bool(ctypes.CDLL(None).msync(page, ctypes.c_size_t(1), _MS_ASYNC) == 0)


def become_worker() -> tuple[list[socket.socket], list[int]]:
    """The `Child`'s sockets and files. Each file's position is at its end."""
    lifeline, connections, files = take_over_from_parent()
    die_with_parent(lifeline)
    return [socket.socket(fileno=each) for each in connections], files


def take_over_from_parent() -> tuple[int, list[int], list[int]]:
    """The descriptors of the `Child`'s lifeline, sockets and files."""
    lifeline, connections, files = json.loads(sys.argv[-1])
    for descriptor in (lifeline, *connections, *files):
        os.set_inheritable(descriptor, False)
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # To a terminal, this is a background job.
        signal.signal(stop, signal.SIG_IGN)
    outlast_sigterm()
    _let_trackers_outlive_the_group()
    return lifeline, connections, files


def lower_priority() -> None:
    os.nice(_NICENESS)


def have_killed_on_close(lifeline: int) -> None:
    """The kernel sends the signal, so it works even while C code hangs holding the GIL."""
    import fcntl

    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def die_with_parent(lifeline: int) -> None:
    """Ends this process and its children when the pipe closes, as it does if the parent dies."""
    have_killed_on_close(lifeline)

    def watch() -> None:  # For other systems, and for a parent that is dead already.
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="tfmpload-lifeline", daemon=True).start()


def outlast_sigterm() -> None:
    """A scheduler sends it to every process of a job, and the trainer needs batches until it saves.

    Children must still end by it, and would inherit `SIG_IGN`.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _let_trackers_outlive_the_group() -> None:
    """Has the resource trackers of multiprocessing and joblib start in a session of their own.

    A tracker removes a pool's files from /dev/shm once the pool's owner is gone, and then exits.
    In this process group it would be killed together with that owner.
    """
    from multiprocessing import util

    if (spawn := getattr(util, "spawnv_passfds", None)) is None:
        return
    # To the user, a worker's end is no leak that a warning should report.
    prelude = "import os, warnings; os.setsid(); warnings.simplefilter('ignore'); "

    def spawn_apart(path: Any, arguments: list[Any], descriptors: Any) -> Any:
        if "resource_tracker import main" in str(arguments[-1]):
            arguments = [*arguments[:-1], prelude + arguments[-1]]
        return spawn(path, arguments, descriptors)

    vars(util)["spawnv_passfds"] = spawn_apart
