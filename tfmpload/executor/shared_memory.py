"""Shared memory as a worker sees it: the job's file, and the segments of an arena."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle

import numpy as np

from tfmpload import system
from tfmpload.executor.payload import Payload
from tfmpload.executor.protocol import Region
from tfmpload.samples.arrays import Array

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
