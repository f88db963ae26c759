"""Lends slots of shared memory, and reuses their pages: fresh ones cost far more than a copy."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from collections import deque

from tfmpload import effects
from tfmpload.executor import forks, resources
from tfmpload.executor.protocol import Region, Slot
from tfmpload.executor.shared_memory import Segments, nameless_file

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

    def take(self, size: int) -> Region | None:
        # The last one in is the likeliest to be in a CPU cache.
        for place in range(len(self._regions) - 1, -1, -1):
            if (region := self._regions[place])[3] == size:
                del self._regions[place]
                self.nbytes -= size
                return region
        joined = self._join()
        best = min((r for r in joined if r[3] >= size), key=lambda r: r[3], default=None)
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
    """

    def __init__(self) -> None:
        effects.fill_standard_descriptors()
        forks.watch()
        self.descriptor = nameless_file("slots")
        self._spare_bytes = 0
        self._most_bytes = resources.mappable_bytes()
        self._segments = Segments(self.descriptor)
        self._lock = threading.Lock()  # No finalizer takes it.
        self._end = self._segment_start = self._used = 0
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

    def close(self) -> None:
        """Frees all but the slots that are still lent; those are freed as they come back."""
        with self._lock:
            self._is_closed = True
            self._discard_warm()
            self._segments.mapped.clear()
            os.close(self.descriptor)

    def _release(self, region: Region, mapping: mmap.mmap, forks_before: int, pid: int) -> None:
        if pid != os.getpid():
            return
        if forks_before != forks.count():  # A forked child may still be reading it.
            self._inherited.append((region, range(forks_before, forks.count())))
        elif self._is_closed or self._warm.nbytes >= self._spare_bytes:
            self._has_overflowed = True
            self._discard(region, mapping)
        else:
            self._warm.add(region)

    def _discard(self, region: Region, mapping: mmap.mmap) -> None:
        if hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_REMOVE, region[2], region[3])
        self._cold.add(region)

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
        return self._cold.take(size) or self._new_region(size)

    def _new_region(self, size: int) -> Region | None:
        if self._used + size > self._end:
            length = int(
                min(max(_FIRST_SEGMENT, self._end, 4 * size), self._most_bytes - self._end)
            )
            length -= length % mmap.PAGESIZE
            if length < size:
                return None
            try:
                os.ftruncate(self.descriptor, self._end + length)  # Unwritten pages cost nothing.
                self._segments.view((self._end, length, 0, size))
            except OSError:  # A limit has been lowered since.
                return None
            self._segment_start = self._used = self._end
            self._end += length
        start, offset = self._segment_start, self._used - self._segment_start
        self._used += size
        return start, self._end - start, offset, size
