"""Windows. `posix.py` says what each name does.

The standard library has most of what it takes, and ctypes gives the few other calls.
"""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import faulthandler
import io
import math
import mmap
import msvcrt
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from typing import Any

assert sys.platform == "win32"  # For mypy.

_SHARED_WITH_ALL = 7  # Reading, writing and deleting.
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_TEMPORARY = 0x04000100  # It stays in the cache if it can, and is deleted when it is closed.
_LOCKED_BYTE = 1 << 40  # A lock keeps out readers, so it lies where there is nothing to read.
_APPEND_TRIES = 50
_MEM_COMMIT, _MEM_RESET, _PAGE_NOACCESS = 0x1000, 0x80000, 1
_EVENT_MODIFY_STATE = 2
_EXTENDED_LIMITS = 9
# A job's processes end when it is closed, and open no dialog when they crash.
_LIMITS = struct.pack("16xI124x", 0x2000 | 0x400)
_MOST_SELECTED = 512
_CRASHES = {0xC0000005: "an access violation", 0xC00000FD: "a stack overflow"}

_paths: dict[int, str] = {}  # Of the nameless files. A descriptor's next file replaces its entry.
_seeking = threading.RLock()


def _kernel(name: str, result: Any, *arguments: Any) -> Any:
    """The function, which raises OSError where it gives 0."""

    def checked(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
    function.restype, function.argtypes, function.errcheck = result, arguments, checked
    return function


_HANDLE, _BOOL, _DWORD, _ADDRESS = wintypes.HANDLE, wintypes.BOOL, wintypes.DWORD, wintypes.LPVOID
_create_job = _kernel("CreateJobObjectW", _HANDLE, _ADDRESS, _ADDRESS)
_limit_job = _kernel("SetInformationJobObject", _BOOL, _HANDLE, _DWORD, _ADDRESS, _DWORD)
_join_job = _kernel("AssignProcessToJobObject", _BOOL, _HANDLE, _HANDLE)
_end_job = _kernel("TerminateJobObject", _BOOL, _HANDLE, _DWORD)
_create_event = _kernel("CreateEventW", _HANDLE, _ADDRESS, _BOOL, _BOOL, wintypes.LPCWSTR)
_open_event = _kernel("OpenEventW", _HANDLE, _DWORD, _BOOL, wintypes.LPCWSTR)
_set_event = _kernel("SetEvent", _BOOL, _HANDLE)
_set_priority = _kernel("SetPriorityClass", _BOOL, _HANDLE, _DWORD)
_query = _kernel("VirtualQuery", ctypes.c_size_t, _ADDRESS, _ADDRESS, ctypes.c_size_t)
_allocate = _kernel("VirtualAlloc", _ADDRESS, _ADDRESS, ctypes.c_size_t, _DWORD, _DWORD)
_create_file = _kernel(
    "CreateFileW", _HANDLE, wintypes.LPCWSTR, _DWORD, _DWORD, _ADDRESS, _DWORD, _DWORD, _HANDLE
)


def _opened(path: str | Path, how: int, *, writes: bool = True, attributes: int = 0) -> int:
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE * writes
    handle = _create_file(str(path), access, _SHARED_WITH_ALL, None, how, attributes, None)
    if handle == _HANDLE(-1).value:
        error = ctypes.WinError(ctypes.get_last_error())
        raise OSError(error.errno, error.strerror, str(path))
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def nameless_file(label: str) -> int:
    path = os.path.join(tempfile.gettempdir(), f"tfmpload-{label}-{uuid.uuid4().hex}")
    _paths[descriptor := temporary_file(path, None)] = path
    return descriptor


def temporary_file(path: str, owner: object) -> int:
    return _opened(path, _CREATE_NEW, attributes=_TEMPORARY)


def open_file(path: str | Path, flags: int) -> int:
    how = (
        _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    )
    return _opened(path, how, writes=bool(flags & (os.O_WRONLY | os.O_RDWR)))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into(descriptor: int, memory: memoryview, offset: int) -> int:
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(memory) or 0


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def append(descriptor: int, data: bytearray) -> range | None:
    """It takes two steps here. The lock ends with its process, and none waits long for it."""
    for _ in range(_APPEND_TRIES):
        try:
            lock(descriptor, keeps_readers_out=False)
        except BlockingIOError:
            time.sleep(0.001)
            continue
        try:
            start = os.lseek(descriptor, 0, os.SEEK_END)
            return range(start, start + os.write(descriptor, data))
        finally:
            _lock_byte(descriptor, msvcrt.LK_UNLCK)
    return None


def lock(descriptor: int, *, keeps_readers_out: bool) -> None:
    try:
        _lock_byte(descriptor, msvcrt.LK_NBLCK)
    except PermissionError as error:
        raise BlockingIOError(*error.args) from None


def _lock_byte(descriptor: int, mode: int) -> None:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, mode, 1)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def folder_lock(folder: Path) -> int:
    return _opened(folder / "checkpoint.lock", _OPEN_ALWAYS)


def mappable_bytes(mapped: int) -> float:
    return math.inf


def resize_space(space: int, nbytes: int) -> None:
    """The file only lends its name: each segment is a section of the paging file."""


def map_segment(space: int, start: int, length: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    return mmap.mmap(-1, length, f"{os.path.basename(_paths[space])}-{start}", access)


def free_pages(space: int, segment: mmap.mmap, start: int, offset: int, size: int) -> bool:
    with contextlib.suppress(OSError):
        first = ctypes.addressof(ctypes.c_char.from_buffer(segment, offset))
        _allocate(first, size, _MEM_RESET, _PAGE_NOACCESS)
    return True


def unmet_need() -> str | None:
    return None


def most_descriptors() -> int:
    return 4 * _MOST_SELECTED  # Of the four that are reckoned for a worker, one is a socket.


class Child:
    def __init__(
        self,
        arguments: list[str],
        sockets: Sequence[socket.socket],
        files: Sequence[int],
        environment: Mapping[str, str],
        folder: str,
    ) -> None:
        # A virtual environment's python.exe would start the real one as a further process.
        python = getattr(sys, "_base_executable", sys.executable)
        if os.path.normcase(python) != os.path.normcase(sys.executable):
            environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
        self._job = _create_job(None, None)
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self.close)
            _limit_job(self._job, _EXTENDED_LIMITS, _LIMITS, len(_LIMITS))
            self.process = subprocess.Popen(
                [python, *arguments],
                stdin=subprocess.PIPE,
                env=environment,
                cwd=folder,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Which Ctrl-C doesn't reach.
            )
            assert self.process.stdin is not None
            with self.process.stdin as handover:  # Without that, the child exits.
                _join_job(self._job, int(self.process._handle))  # type: ignore[attr-defined]
                shares = [each.share(self.process.pid) for each in sockets]
                pickle.dump((shares, [_paths[each] for each in files]), handover)
            unless_started.pop_all()

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            _end_job(self._job, signal.SIGTERM)

    def close(self) -> None:
        _winapi.CloseHandle(self._job)
        self._job = None


class Poller:
    """`select` shows a socket's end only as something to read."""

    def __init__(self) -> None:
        self._writes: dict[int, bool] = {}

    def watch(self, connection: socket.socket, *, reads: bool, writes: bool) -> None:
        self._writes[connection.fileno()] = writes

    def forget(self, connection: socket.socket) -> None:
        del self._writes[connection.fileno()]

    def wait(self, seconds: float | None) -> list[int]:
        writing = [each for each, writes in self._writes.items() if writes]
        readable, writable, _ = select.select(list(self._writes), writing, [], seconds)
        return [*readable, *writable]


def cause_of_exit(code: int) -> tuple[str, bool]:
    """`os.kill` and psutil leave the number of their signal."""
    words = f"exit code {code:#x}" if code > 0xFFFF else f"exit code {code}"
    return _CRASHES.get(code, words), code in (9, signal.SIGTERM)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        event = _open_event(_EVENT_MODIFY_STATE, False, f"tfmpload-stack-{pid}")
        _set_event(event)
        _winapi.CloseHandle(event)


def offer_stack(descriptor: int) -> None:
    """A thread writes it, so there is none while C code holds the GIL."""
    event = _create_event(None, False, False, f"tfmpload-stack-{os.getpid()}")

    def watch() -> None:
        while True:
            _winapi.WaitForSingleObject(event, _winapi.INFINITE)
            faulthandler.dump_traceback(descriptor)

    threading.Thread(target=watch, name="tfmpload-stack", daemon=True).start()


def is_mapped(address: int) -> bool:
    facts = ctypes.create_string_buffer(48)  # A MEMORY_BASIC_INFORMATION.
    with contextlib.suppress(OSError):
        _query(address, facts, len(facts))
    return bool(struct.unpack_from("I", facts, 32)[0] == _MEM_COMMIT)


def become_worker() -> tuple[list[socket.socket], list[int]]:
    if not (handover := sys.stdin.buffer.read()):
        sys.exit()
    shares, paths = pickle.loads(handover)
    sockets, files = list(map(socket.fromshare, shares)), []
    for each in sockets:
        each.set_inheritable(False)
    for path in paths:
        files.append(descriptor := _opened(path, _OPEN_EXISTING))
        _paths[descriptor] = path
        os.lseek(descriptor, 0, os.SEEK_END)
    return sockets, files


def lower_priority() -> None:
    _set_priority(_winapi.GetCurrentProcess(), subprocess.BELOW_NORMAL_PRIORITY_CLASS)
