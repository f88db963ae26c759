"""Shared memory in files without a name: it needs no /dev/shm, and can't be left behind."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import pickle
import sys
import tempfile

import numpy as np

from tfmpload.executor.payload import Payload
from tfmpload.executor.protocol import Region
from tfmpload.samples.arrays import Array

_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1
_MOST_REMEMBERED = 4096

# Conda's Python has no `os.memfd_create`, and a temporary file would be written to the disk.
_memfd_create = getattr(
    ctypes.CDLL(None) if sys.platform == "linux" else None, "memfd_create", None
)


def nameless_file(label: str) -> int:
    if _memfd_create is not None:
        descriptor: int = _memfd_create(f"tfmpload-{label}".encode(), _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write_payload(payload: Payload) -> int:
    """A file that holds the parts of the payload, each aligned, and at its end where they are."""
    descriptor, extents = nameless_file("job"), payload.extents()
    try:
        with open(descriptor, "wb", closefd=False) as file:
            for part, (start, _) in zip(payload.parts, extents, strict=True):
                file.seek(start)
                file.write(part)
            file.write(pickle.dumps(extents) + extents[-1][1].to_bytes(8, "little"))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def read_payload(descriptor: int) -> Payload:
    memory = copy_on_write(descriptor)
    extents = pickle.loads(memory[int.from_bytes(memory[-8:].data, "little") : -8].data)
    return Payload.lying_in(memory, extents)


def copy_on_write(descriptor: int, start: int = 0, size: int = 0) -> Array:
    """All workers read the same pages, and one that writes harms no other."""
    return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=start), "u1")


class Segments:
    """Maps each segment of an arena once. They double in size, so there are few."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.mapped: dict[int, mmap.mmap] = {}
        self._prefaulted: set[Region] = set()

    def view(self, region: Region) -> Array:
        start, length, offset, size = region
        if start not in self.mapped:
            self.mapped[start] = mmap.mmap(self.descriptor, length, offset=start)
        return np.frombuffer(self.mapped[start], np.uint8, size, offset)

    def prefault(self, region: Region) -> None:
        """Maps all pages of a region in one call, which is far cheaper than a fault for each."""
        if region not in self._prefaulted:
            if len(self._prefaulted) >= _MOST_REMEMBERED:  # Slots of varying sizes never repeat.
                self._prefaulted.clear()
            self._prefaulted.add(region)
            with contextlib.suppress(OSError):  # Linux before 5.14, and other systems.
                self.mapped[region[0]].madvise(_MADV_POPULATE_READ, region[2], region[3])
