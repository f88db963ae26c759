"""Records by number in one file, which any processes read and fill at once without a lock.

The file starts with an entry for each number, and records are appended behind those. An entry is
written after its record and has a checksum of its own. So whoever dies while writing leaves nothing
that counts. docs/formats.md describes the format.
"""

from __future__ import annotations

import math
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Iterator

import numpy as np

from tfmpload import system
from tfmpload.samples.arrays import Array

FORMAT = 2

# The record's offset, length and checksum; the run that wrote it; the length and checksum of the
# note behind it; and the entry's own checksum. Format 1 has no runs and no notes.
_ENTRIES = {1: struct.Struct("<QQII"), 2: struct.Struct("<QQIIIII")}
_NOTE_LENGTH = 6  # Its place, counted in words of four bytes.
_ENTRIES_AT_ONCE = 1 << 16


class RecordFile:
    """`path` is a file that exists. Checksums of records are only for one that outlives its run."""

    def __init__(
        self,
        path: str,
        count: int,
        most_bytes: float = math.inf,
        *,
        checks_records: bool = True,
        format_number: int = FORMAT,
    ) -> None:
        self._entry, self._has_runs = _ENTRIES[format_number], format_number > 1
        self._count, self._start = count, self._entry.size * count + 1
        self._end, self._checks_records = self._start + most_bytes, checks_records
        self._file = self._opened(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        self._appender: int | None = None
        self._path, self._lock = path, threading.Lock()  # This process's threads share an offset.
        self.nbytes = self._size()  # Of the records, as of the latest write or miss.
        self.end_when_opened = self._start + self.nbytes

    def read(self, number: int) -> tuple[Array, int, int] | None:
        """A copy of the record, its offset and its run. None if it is missing or damaged."""
        if (entry := self._entry_of(number)) is None:
            return None
        offset, length = entry[0], entry[1]
        record = np.empty(length, np.uint8)
        if system.read_into(self._file, data := record.data, offset) < length:
            return None
        if self._checks_records and entry[2] != zlib.crc32(data, number):
            return None
        if offset + length - self._start > self.nbytes:
            self.nbytes = offset + length - self._start
        return record, offset, entry[3] if self._has_runs else 0

    def note(self, number: int) -> tuple[int, bytes | None] | None:
        """The offset of a record, if there is one, and its note, unless that is damaged."""
        if (entry := self._entry_of(number)) is None:
            return None
        offset, length, _, _, note_length, checksum, _ = entry
        note = system.read_at(self._file, note_length, offset + length) if note_length else b""
        return offset, note if zlib.crc32(note) == checksum else None

    def numbers(self) -> Iterator[tuple[int, list[int]]]:
        """For each stretch of entries, how many records it has, and those that have a note."""
        size = self._entry.size
        for first in range(0, self._count, _ENTRIES_AT_ONCE):
            count = min(self._count - first, _ENTRIES_AT_ONCE)
            data = system.read_at(self._file, size * count, size * first)
            words = np.frombuffer(data.ljust(size * count, b"\0"), "<u4").reshape(count, -1)
            noted = first + np.flatnonzero(words[:, _NOTE_LENGTH])
            yield int(words.any(axis=1).sum()), noted.tolist()

    def write(self, number: int, record: bytearray, run: int = 0, note: bytes = b"") -> None:
        """Does nothing if it would not fit. Raises OSError, as on a full disk."""
        self.nbytes, data = self._size(), record + note if note else record
        if self._start + self.nbytes + len(data) > self._end:
            return
        with self._lock:
            if self._appender is None:
                self._appender = self._opened(self._path, os.O_WRONLY | os.O_APPEND)
            if not self.nbytes:  # The entries' room ends with a byte that has no other use.
                system.write_at(self._file, b"\0", self._start - 1)
            if (place := system.append(self._appender, data)) is None:
                return
        if len(place) < len(data):
            raise OSError("The disk is full.")
        if place.stop > self._end:  # Another process has taken the room. All behind is over, too.
            if place.start <= self._end:
                os.ftruncate(self._file, place.start)
            return
        checksum = zlib.crc32(record, number) if self._checks_records else 0
        fields = place.start, len(record), checksum, run, len(note), zlib.crc32(note)
        own = zlib.crc32(self._entry.pack(*fields, 0)[:-4], number)
        system.write_at(self._file, self._entry.pack(*fields, own), self._entry.size * number)
        self.nbytes = place.stop - self._start

    def _entry_of(self, number: int) -> tuple[int, ...] | None:
        size = self._entry.size
        if len(data := system.read_at(self._file, size, size * number)) < size:
            return None
        entry = self._entry.unpack(data)
        return entry if entry[1] and entry[-1] == zlib.crc32(data[:-4], number) else None

    def _size(self) -> int:
        size = min(os.fstat(self._file).st_size, self._end) - self._start
        return max(int(size), 0)

    def _opened(self, path: str, flags: int) -> int:
        descriptor = system.open_file(path, flags)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor
