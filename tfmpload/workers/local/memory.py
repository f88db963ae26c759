"""Shared memory in files without a name: it needs no /dev/shm, and can't be left behind."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections import deque

import numpy as np

from tfmpload.samples.arrays import Array
from tfmpload.workers.local import forks
from tfmpload.workers.parcel import Parcel
from tfmpload.workers.protocol import Region, Slot

_FIRST_SEGMENT = 64 << 20
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1
_SPARE_SLOTS = 8
_SPARE_BYTES = 256 << 20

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


def write_parcel(parcel: Parcel) -> int:
    """A file that holds the parts of the parcel, each aligned, and at its end where they are."""
    descriptor = nameless_file("parcel")
    with open(descriptor, "wb", closefd=False) as file:
        spans = []
        for part, span in parcel.laid_out():
            spans.append(span)
            file.seek(span[0])
            file.write(part)
        table_start = file.tell()
        file.write(pickle.dumps(spans) + table_start.to_bytes(8, "little"))
    return descriptor


def read_parcel(descriptor: int) -> Parcel:
    # Copy-on-write: all workers read the same pages, and one that writes harms no other.
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    spans = pickle.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
    return Parcel.lying_in(memory, spans)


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
            self._prefaulted.add(region)
            with contextlib.suppress(OSError):  # Linux before 5.14, and other systems.
                self.mapped[region[0]].madvise(_MADV_POPULATE_READ, region[2], region[3])


class Arena:
    """Lends slots out of one file. It grows and never waits, however many the consumer keeps."""

    def __init__(self) -> None:
        self.descriptor = nameless_file("slots")
        self._segments = Segments(self.descriptor)
        self._lock = threading.Lock()
        self._end = self._segment_start = self._used = 0
        self._is_closed = False
        self.window = 0  # So many slots may come back at once, only to be needed again.
        # Slots come back in finalizers, on any thread and at any moment. So that side takes
        # no lock: it only appends to these.
        self._warm: deque[tuple[Region, mmap.mmap]] = deque()  # With their pages still there.
        self._cold: deque[Region] = deque()
        self._inherited: deque[tuple[Region, mmap.mmap, range]] = deque()
        self._cold_by_size: dict[int, list[Region]] = {}

    def allocate(self, nbytes: int) -> Slot:
        size = max(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._lock:
            region = self._warm_region(size) or self._cold_region(size) or self._new_region(size)
            memory = self._segments.view(region)
        # Every view keeps `memory` alive, the ones that TensorFlow has wrapped included.
        mapping = self._segments.mapped[region[0]]
        weakref.finalize(
            memory, self._release, region, mapping, forks.count(), os.getpid()
        ).atexit = False
        return Slot(region, memory)

    def close(self) -> None:
        """Frees all but the slots that are still lent; those are freed as they come back."""
        with self._lock:
            self._is_closed = True
            while self._warm:
                self._discard(*self._warm.pop())
            self._inherited.clear()
            self._segments.mapped.clear()
            os.close(self.descriptor)

    def _release(self, region: Region, mapping: mmap.mmap, forks_before: int, pid: int) -> None:
        if pid != os.getpid():
            return
        if forks_before != forks.count():  # A forked child may still be reading it.
            if not self._is_closed:
                self._inherited.append((region, mapping, range(forks_before, forks.count())))
        elif self._is_closed or len(self._warm) >= self._spare_slots(region[3]):
            self._discard(region, mapping)
        else:
            self._warm.append((region, mapping))

    def _spare_slots(self, size: int) -> int:
        return max(_SPARE_SLOTS, self.window + 2, _SPARE_BYTES // size)

    def _discard(self, region: Region, mapping: mmap.mmap) -> None:
        if hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_REMOVE, region[2], region[3])
        self._cold.append(region)

    def _warm_region(self, size: int) -> Region | None:
        # The last one in is the likeliest to be in a CPU cache.
        for back in range(len(self._warm) - 1, -1, -1):
            if self._warm[back][0][3] == size:
                region = self._warm[back][0]
                del self._warm[back]
                return region
        # Sizes change at each epoch's end, and then back. The old go only to make room.
        sizes = [region[3] for region, _ in self._warm.copy()]
        if 2 * len(sizes) > self._spare_slots(size) or sum(sizes) > _SPARE_BYTES:
            self._discard(*self._warm.popleft())
        return None

    def _cold_region(self, size: int) -> Region | None:
        living = forks.living() if self._inherited else []
        for _ in range(len(self._inherited)):
            region, mapping, children = entry = self._inherited.popleft()
            if any(child in children for child in living):
                self._inherited.append(entry)
            else:
                self._discard(region, mapping)
        while self._cold:
            region = self._cold.pop()
            self._cold_by_size.setdefault(region[3], []).append(region)
        regions = self._cold_by_size.get(size)
        return regions.pop() if regions else None

    def _new_region(self, size: int) -> Region:
        if self._used + size > self._end:
            self._segment_start = self._used = self._end
            self._end += max(_FIRST_SEGMENT, self._end, 4 * size)
            os.ftruncate(self.descriptor, self._end)  # Pages cost nothing until they are written.
        start, offset = self._segment_start, self._used - self._segment_start
        self._used += size
        return start, self._end - start, offset, size
