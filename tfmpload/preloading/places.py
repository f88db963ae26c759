"""A cache in memory: where its file is on the machine that asks."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tfmpload import system
from tfmpload.executor import launchers, resources
from tfmpload.preloading.record_file import RecordFile
from tfmpload.system import effects

_MEMORY_SHARE = 0.5
_HAS_PROC = sys.platform == "linux"


_in_memory: weakref.WeakSet[InMemory] = weakref.WeakSet()


def in_memory(most_bytes: int | None) -> InMemory:
    return (InMemory if _HAS_PROC else _InTemporaryFile)(most_bytes)


class InMemory:
    """A file without a name, which lives as long as some process has it open.

    Others open it through /proc. On a machine where none has it, the first to ask makes one.
    """

    def __init__(self, most_bytes: int | None) -> None:
        self.name, self._maker = f"cache-{uuid.uuid4().hex}", os.getpid()
        free = resources.available_memory() // launchers.local_trainers()
        free -= sum(other._unused_bytes() for other in _in_memory)
        self._most_bytes = max(int(_MEMORY_SHARE * free), 0) if most_bytes is None else most_bytes
        self._hold(self._new_file())
        _in_memory.add(self)

    def open(self, count: int) -> RecordFile:
        most = self._most_bytes
        if not self._hold_oldest([self._maker]):
            self._hold(self._new_file())
            # Of two that have made one at once, the later one sees both.
            self._hold_oldest(name for name in os.listdir("/proc") if name.isdecimal())
            most = min(most, int(_MEMORY_SHARE * resources.total_memory()))
        return RecordFile(f"/proc/self/fd/{self._descriptor}", count, most, checks_records=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("name", "_maker", "_most_bytes")}

    def _unused_bytes(self) -> int:
        return max(self._most_bytes - os.fstat(self._descriptor).st_size, 0)

    def _new_file(self) -> int:
        effects.fill_standard_descriptors()
        # Its name tells its age. Inode numbers don't, as each CPU hands out its own.
        return system.nameless_file(f"{self.name}-{time.monotonic_ns():020}")

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def _hold_oldest(self, pids: Iterable[Any]) -> bool:
        for name, path in sorted(self._copies(pids)):
            with contextlib.suppress(OSError):  # That process has ended since.
                self._hold(os.open(path, os.O_RDONLY))
                if os.readlink(f"/proc/self/fd/{self._descriptor}") == name:
                    return True
        return False

    def _copies(self, pids: Iterable[Any]) -> Iterator[tuple[str, str]]:
        for pid in pids:
            with contextlib.suppress(OSError):  # It has ended, or is another user's.
                for entry in list(os.scandir(f"/proc/{pid}/fd")):
                    with contextlib.suppress(OSError):
                        name = os.readlink(entry)
                        if self.name in name and entry.stat().st_uid == os.geteuid():
                            yield name, entry.path


class _InTemporaryFile(InMemory):
    """Without /proc, others need a path. The system's cache of files keeps it in memory."""

    def open(self, count: int) -> RecordFile:
        with contextlib.suppress(FileExistsError):  # Unless this is another machine.
            self._hold(self._new_file())
        return RecordFile(self._path(), count, self._most_bytes, checks_records=False)

    def _new_file(self) -> int:
        effects.fill_standard_descriptors()
        return system.temporary_file(self._path(), self)

    def _path(self) -> str:
        return os.path.join(tempfile.gettempdir(), f"tfmpload-{self.name}")
