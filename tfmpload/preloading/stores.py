"""One process's access to the items of a `Cached`. Any of its threads may use a store.

On disk, a process loads its first few hits again, and the first from each run that has written to
the file. That shows a change which affects all items, whatever its cause.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from tfmpload import system
from tfmpload.preloading.directory import InDirectory, Survey
from tfmpload.preloading.places import InMemory
from tfmpload.preloading.record_file import RecordFile
from tfmpload.preloading.records import CHECKED_ITEMS, is_outdated
from tfmpload.samples.arrays import Array
from tfmpload.script.notices import Notices
from tfmpload.sources import inputs
from tfmpload.sources.inputs import Inputs

Load = Callable[[int], tuple[bytearray, Inputs]]  # An item's record, loaded now.

_SPREAD = 997  # Over so many generations do runs spread that disagree with each other.


class MemoryStore:
    def __init__(self, place: InMemory, count: int) -> None:
        self._file = place.open(count)
        self.nbytes = self._file.nbytes

    def read(self, index: int) -> Array | None:
        found = self._file.read(index)
        self.nbytes = self._file.nbytes
        return None if found is None else found[0]

    def write(self, index: int, record: bytearray, made_from: Inputs) -> None:
        self._file.write(index, record)
        self.nbytes = self._file.nbytes


class DiskStore:
    def __init__(self, place: InDirectory, load: Load, notices: Notices) -> None:
        self._place, self._load, self._notices = place, load, notices
        self._lock, self._has_moved = threading.Lock(), False
        survey = place.survey()
        self._current = _Generation(place, survey)
        if not all(self._is_opened_each_time(*suspect) for suspect in survey.suspects):
            self._leave(self._current, "A file that load reads once for many items has changed.")
        self.nbytes = self._current.nbytes()

    def read(self, index: int) -> Array | None:
        current = self._current
        found = current.released and current.released.read(index)
        if not found and (file := current.file):
            found = file.read(index)
            self.nbytes = current.released_bytes + file.nbytes
            if found and found[1] in current.stale:
                return None
        if not found:
            return None
        record, offset, run = found
        if run not in current.trusted_runs and not current.is_new(offset, run):
            if is_outdated(record, lambda: self._load(index)[0]):
                self._leave(current, "Items now load differently than they were stored.")
                return self.read(index)
            current.note_checked(run)
        if inputs.recorders:
            current.pass_on_inputs(index)
        return record

    def write(self, index: int, record: bytearray, made_from: Inputs) -> None:
        """Raises OSError, also for a file that can't be made."""
        self._current.write(index, record, made_from)
        self.nbytes = self._current.nbytes()

    def _is_opened_each_time(self, index: int, paths: set[str]) -> bool:
        try:
            self._load(index)
            return paths <= self._load(index)[1].opened.keys()
        except Exception:
            return False

    def _leave(self, stale: _Generation, reason: str) -> None:
        """At first all go to the next file. If that is stale too, each run takes its own."""
        with self._lock:
            if self._current is not stale:
                return
            number = stale.number + 1 + (self._place.run % _SPREAD if self._has_moved else 0)
            self._current, self._has_moved = _Generation(self._place, Survey(number)), True
        self._notices.say(f"{reason} {self._place.news_of(self._place.path(number))}")


class _Generation:
    """One file, and what this process knows of it."""

    def __init__(self, place: InDirectory, survey: Survey) -> None:
        self.number, self.stale, self._place = survey.generation, survey.stale, place
        self.trusted_runs: set[int] = set()
        self._checks = 0
        self._has_stamps = not len(place.held_stamps)
        self.released: RecordFile | None = None  # It is read, but never added to.
        self.file: RecordFile | None = None
        if place.released is not None and not self.number:
            with contextlib.suppress(OSError):
                self.released = RecordFile(place.released, place.count, format_number=1)
        self.released_bytes = self.released.nbytes if self.released else 0
        if self.released is None or os.path.exists(place.path(self.number)):
            with contextlib.suppress(OSError):  # The first write will tell.
                self._opened()

    def nbytes(self) -> int:
        return self.released_bytes + (self.file.nbytes if self.file else 0)

    def is_new(self, offset: int, run: int) -> bool:
        """This run's earlier records need a check too: its code may have changed since."""
        file = self.file
        return run == self._place.run and file is not None and offset >= file.end_when_opened

    def note_checked(self, run: int) -> None:
        self._checks += 1
        if self._checks >= CHECKED_ITEMS:
            self.trusted_runs.add(run)

    def pass_on_inputs(self, index: int) -> None:
        """To an outer cache, whose item is being made from this one."""
        if self.file and (noted := self.file.note(index)):
            for paths in Inputs.from_bytes(noted[1] or b""):
                for path in paths:
                    inputs.note_opened(path)

    def write(self, index: int, record: bytearray, made_from: Inputs) -> None:
        file, place = self.file or self._opened(), self._place
        if not self._has_stamps:
            self._has_stamps, stamps = True, bytearray(place.held_stamps.tobytes())
            if (found := file.read(place.count)) is None or found[0].tobytes() != stamps:
                file.write(place.count, stamps)
        file.write(index, record, place.run, made_from.to_bytes())

    def _opened(self) -> RecordFile:
        place, path = self._place, self._place.path(self.number)
        os.makedirs(place.directory, exist_ok=True)  # Another node may lack it.
        os.close(system.open_file(path, os.O_CREAT))
        self.file = RecordFile(path, place.count + 1, place.most_bytes - self.released_bytes)
        return self.file
