"""Records by number in one file, which any processes read and fill at once without a lock.

The file starts with an entry for each number, and records are appended behind those. An entry is
written after its record and has a checksum of its own. So whoever dies while writing leaves nothing
that counts. docs/caching.md describes the format.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
import zlib

import numpy as np

from tfmpload import system
from tfmpload.samples.arrays import Array

FORMAT = 1

_ENTRY = struct.Struct("<QQII")  # The record's offset, length and checksum, and the entry's own.
_CHECKED = _ENTRY.size - 4


class Shelf:
    """`path` is a file that exists. Checksums of records are only for one that outlives its run."""

    def __init__(self, path: str, count: int, most_bytes: float, *, checks_records: bool) -> None:
        self._start = _ENTRY.size * count + 1
        self._end, self._checks_records = self._start + most_bytes, checks_records
        self._file = self._opened(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        self._appender: int | None = None
        self._path, self._lock = path, threading.Lock()  # This process's threads share an offset.
        self.nbytes = self._size()  # Of the records, as of the latest write or miss.

    def read(self, number: int) -> Array | None:
        """A copy of the record. None if it is missing or damaged."""
        entry = system.read_at(self._file, _ENTRY.size, _ENTRY.size * number)
        if len(entry) < _ENTRY.size:
            return None
        offset, length, checksum, own = _ENTRY.unpack(entry)
        if not length or own != zlib.crc32(entry[:_CHECKED], number):
            return None
        record = np.empty(length, np.uint8)
        if system.read_into(self._file, record.data, offset) < length:
            return None
        self.nbytes = max(self.nbytes, offset + length - self._start)
        return record if checksum == self._checksum(record.data, number) else None

    def write(self, number: int, record: bytearray) -> None:
        """Does nothing if it would not fit. Raises OSError, as on a full disk."""
        self.nbytes = self._size()
        if self._start + self.nbytes + len(record) > self._end:
            return
        with self._lock:
            if self._appender is None:
                self._appender = self._opened(self._path, os.O_WRONLY | os.O_APPEND)
            if not self.nbytes:  # The entries' room ends with a byte that has no other use.
                system.write_at(self._file, b"\0", self._start - 1)
            if (place := system.append(self._appender, record)) is None:
                return
        written, end = len(place), place.stop
        if written < len(record):
            raise OSError("The disk is full.")
        if end > self._end:  # Another process has taken the room. All behind this is over, too.
            if end - written <= self._end:
                os.ftruncate(self._file, end - written)
            return
        fields = end - written, written, self._checksum(record, number)
        own = zlib.crc32(_ENTRY.pack(*fields, 0)[:_CHECKED], number)
        system.write_at(self._file, _ENTRY.pack(*fields, own), _ENTRY.size * number)
        self.nbytes = end - self._start

    def _size(self) -> int:
        size = min(os.fstat(self._file).st_size, self._end) - self._start
        return max(int(size), 0)

    def _checksum(self, record: bytearray | memoryview, number: int) -> int:
        return zlib.crc32(record, number) if self._checks_records else 0

    def _opened(self, path: str, flags: int) -> int:
        descriptor = system.open_file(path, flags)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor
