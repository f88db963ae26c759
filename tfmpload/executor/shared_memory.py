"""Shared memory as a worker sees it: the job's file, and the segments of an arena."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import threading
import weakref
from collections import deque

import numpy as np

from tfmpload import system
from tfmpload.executor import forks, resources
from tfmpload.executor.protocol import Region, Slot
from tfmpload.samples.arrays import Array
from tfmpload.snapshot.payload import Payload
from tfmpload.system import effects

_MADV_POPULATE_READ = 22
_MOST_REMEMBERED = 4096


def write_payload(payload: Payload) -> int:
    """A file that holds the parts of the payload, each aligned, and at its end where they are."""
    descriptor, extents = system.nameless_file("job"), payload.extents()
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
    """All workers read the same pages, and one that writes harms no other."""
    memory = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
    extents = pickle.loads(memory[int.from_bytes(memory[-8:].data, "little") : -8].data)
    return Payload.lying_in(memory, extents)


class Segments:
    """Maps each segment of an arena once. They double in size, so there are few."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.mapped: dict[int, mmap.mmap] = {}
        self._prefaulted: set[Region] = set()

    def view(self, region: Region) -> Array:
        start, length, offset, size = region
        if start not in self.mapped:
            self.mapped[start] = system.map_segment(self.descriptor, start, length)
        return np.frombuffer(self.mapped[start], np.uint8, size, offset)

    def private_view(self, region: Region) -> Array:
        """What this process writes there, no other sees."""
        start, _, offset, size = region
        mapping = system.map_segment(self.descriptor, start, offset + size, mmap.ACCESS_COPY)
        return np.frombuffer(mapping, np.uint8, size, offset)

    def prefault(self, region: Region) -> None:
        """Maps all pages of a region in one call, which is far cheaper than a fault for each."""
        if region not in self._prefaulted:
            if len(self._prefaulted) >= _MOST_REMEMBERED:  # Slots of varying sizes never repeat.
                self._prefaulted.clear()
            self._prefaulted.add(region)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux 5.14 and later.
                self.mapped[region[0]].madvise(_MADV_POPULATE_READ, region[2], region[3])


_FIRST_SEGMENT = 512 << 20  # Room for a usual buffer, as regions join only within a segment.


class FreeRegions:
    """Regions come back in finalizers, on any thread and at any moment, so `add` takes no lock.

    The other methods are for one thread at a time.
    """

    def __init__(self) -> None:
        self.nbytes = 0  # Two calls at once may miscount. The next `_join` puts that right.
        self._regions: deque[Region] = deque()

    def add(self, region: Region) -> None:
        self._regions.append(region)
        self.nbytes += region[3]

    def take(self, size: int, *, is_lowest: bool = False) -> Region | None:
        # The last one in is the likeliest to be in a CPU cache.
        for place in () if is_lowest else range(len(self._regions) - 1, -1, -1):
            if (region := self._regions[place])[3] == size:
                del self._regions[place]
                self.nbytes -= size
                return region
        joined = self._join()
        fitting = (region for region in joined if region[3] >= size)
        best = min(fitting, key=_end if is_lowest else lambda region: region[3], default=None)
        for region in joined:
            if region is not best:
                self.add(region)
        if best is None:
            return None
        start, length, offset, whole = best
        if whole > size:
            self.add((start, length, offset + size, whole - size))
        return start, length, offset, size

    def take_any(self) -> Region | None:
        if not self._regions:
            return None
        region = self._regions.popleft()
        self.nbytes -= region[3]
        return region

    def _join(self) -> list[Region]:
        """Takes all regions out, with neighbours made into one."""
        self.nbytes = 0
        joined: list[Region] = []
        for region in sorted(self._regions.popleft() for _ in range(len(self._regions))):
            start, length, offset, size = joined[-1] if joined else (-1, 0, 0, 0)
            if (region[0], region[2]) == (start, offset + size):
                joined[-1] = start, length, offset, size + region[3]
            else:
                joined.append(region)
        return joined


class Arena:
    """Lends slots out of one file. It grows and never waits, however many the consumer keeps.

    Any thread may allocate. A slot comes back on whichever thread drops its last view.

    Where the system can't free pages in the middle of a file, as under gVisor, the lowest free
    region is lent first, and the file is cut off behind the highest that is in use.
    """

    def __init__(self) -> None:
        effects.fill_standard_descriptors()
        forks.watch()
        self.descriptor = system.nameless_file("slots")
        self._close_file = weakref.finalize(self, os.close, self.descriptor)
        self._close_file.atexit = False
        self._spare_bytes = 0
        self._most_bytes = resources.mappable_bytes()
        self._segments = Segments(self.descriptor)
        self._lock = threading.Lock()  # No finalizer waits for it.
        self._end = self._segment_start = 0
        self.used = 0  # Nothing beyond this has ever been lent.
        self._lent: set[Region] = set()
        self._frees_pages = True
        self._written = 0  # Since the file was last cut off, nothing beyond this has been lent.
        self._is_closed = self._has_overflowed = False
        self._warm = FreeRegions()  # With their pages still there.
        self._cold = FreeRegions()
        self._inherited: deque[tuple[Region, range]] = deque()

    def allocate(self, nbytes: int) -> Slot | None:
        """None if a limit of the system leaves no room, or if the arena is closed."""
        size = max(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._lock:
            if self._is_closed or not (region := self._warm.take(size) or self._fresh_region(size)):
                return None
            memory, mapping = self._segments.view(region), self._segments.mapped[region[0]]
            self._lent.add(region)
            self._written = max(self._written, _end(region))
        # Every view keeps `memory` alive, the ones that TensorFlow has wrapped included.
        weakref.finalize(
            memory, self._release, region, mapping, forks.count(), os.getpid()
        ).atexit = False
        return Slot(region, memory)

    def keep_spare(self, nbytes: int) -> None:
        """Free slots keep their pages up to this many bytes."""
        if nbytes != self._spare_bytes:
            with self._lock:
                self._spare_bytes = nbytes
                self._discard_warm(beyond=2 * nbytes)
            self._tidy()

    def close(self) -> None:
        """Frees all but the slots that are still lent; those are freed as they come back."""
        with self._lock:
            self._is_closed = True
            self._discard_warm()
            self._segments.mapped.clear()
        self._tidy()

    def _release(self, region: Region, mapping: mmap.mmap, forks_before: int, pid: int) -> None:
        if pid != os.getpid():
            return
        if forks_before != forks.count():  # A forked child may still be reading it.
            self._inherited.append((region, range(forks_before, forks.count())))
        elif self._is_closed or self._warm.nbytes >= self._spare_bytes or not self._frees_pages:
            self._has_overflowed = True
            self._discard(region, mapping)
            self._tidy()
        else:
            self._lent.discard(region)
            self._warm.add(region)

    def _discard(self, region: Region, mapping: mmap.mmap) -> None:
        if self._frees_pages:
            start, _, offset, size = region
            self._frees_pages = system.free_pages(self.descriptor, mapping, start, offset, size)
        self._lent.discard(region)  # Only now may the file be closed.
        self._cold.add(region)

    def _tidy(self) -> None:
        """A finalizer may call it, even on the thread that holds the lock. So it never waits."""
        if (self._frees_pages and not self._is_closed) or not self._lock.acquire(blocking=False):
            return
        try:
            if not self._frees_pages and self._close_file.alive:
                self._cut_off()
            if self._is_closed and not self._lent:
                self._close_file()
        finally:
            self._lock.release()

    def _cut_off(self) -> None:
        kept = max(map(_end, self._lent.copy()), default=0)
        if self._written > kept + (0 if self._is_closed else self._spare_bytes):
            system.resize_space(self.descriptor, kept)
            system.resize_space(self.descriptor, self._end)
            self._written = kept

    def _discard_warm(self, beyond: int = -1) -> None:
        while self._warm.nbytes > beyond and (region := self._warm.take_any()):
            self._discard(region, self._segments.mapped[region[0]])

    def _fresh_region(self, size: int) -> Region | None:
        mapped = self._segments.mapped
        if self._has_overflowed:  # The warm ones are all too small, and crowd out what would fit.
            self._has_overflowed = False
            self._discard_warm()
        living = forks.living() if self._inherited else []
        for _ in range(len(self._inherited)):
            region, children = entry = self._inherited.popleft()
            if any(child in children for child in living):
                self._inherited.append(entry)
            else:
                self._discard(region, mapped[region[0]])
        return self._cold.take(size, is_lowest=not self._frees_pages) or self._new_region(size)

    def _new_region(self, size: int) -> Region | None:
        if self.used + size > self._end:
            length = int(
                min(max(_FIRST_SEGMENT, self._end, 4 * size), self._most_bytes - self._end)
            )
            length -= length % mmap.PAGESIZE
            if length < size:
                return None
            try:
                system.resize_space(self.descriptor, self._end + length)
                self._segments.view((self._end, length, 0, size))
            except OSError:  # A limit has been lowered since, or the paging file is full.
                return None
            self._segment_start = self.used = self._end
            self._end += length
        start, offset = self._segment_start, self.used - self._segment_start
        self.used += size
        return start, self._end - start, offset, size


def _end(region: Region) -> int:
    start, _, offset, size = region
    return start + offset + size
