"""A cache in a directory: which file it uses, and which of that file's items have changed inputs.

The files of one source and `load` are numbered by *generation*. One that is stale as a whole is
left for the next, and not emptied, because another job may still be right to use it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfmpload.preloading.fingerprint import identify, released_fingerprint
from tfmpload.preloading.record_file import FORMAT, RecordFile
from tfmpload.script.notices import logger
from tfmpload.sources import inputs
from tfmpload.sources.inputs import Inputs

_MOST_SUSPECTS = 8  # Each costs every worker two loads.
_FEW_STALE = 100


class Survey(NamedTuple):
    """What the input files on one machine say about the newest generation."""

    generation: int
    stale: frozenset[int] = frozenset()  # The offsets of records.
    # Items, and their changed files that `load` may have read once and kept for other items.
    suspects: tuple[tuple[int, set[str]], ...] = ()


class InDirectory:
    """It never changes once it is made, and travels to the workers.

    Attributes:
        run: A random number, which marks the records that are written through this object.
        held_stamps: Those of the files in the tables that the code holds. A file keeps them as the
            record behind the last item's.
        released: The path of a file of format 1, which generation 0 goes on from.
    """

    def __init__(self, directory: Path, source: Any, load: Any, most_bytes: int | None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        identity = identify(source, load)
        self.directory, self._key, self.count = directory, identity.digest[:32], len(source)
        self.most_bytes = math.inf if most_bytes is None else most_bytes
        self.folders = identity.folders
        self.run = int.from_bytes(os.urandom(4), "little") or 1
        held = identity.held_files()
        self._held_paths = np.array([_hashed(path) for path in held], np.int64)
        self.held_stamps = np.array(list(held.values()), "<i8")
        self._host, self._survey = socket.gethostname(), self._surveyed()
        self.name = self.path(self._survey.generation)
        self.released: str | None = None
        if not self._survey.generation and any(directory.glob(f"*.1{inputs.CACHE_ENDING}")):
            path = released_path(directory, source, load)
            if os.path.exists(path) and identity.file_newer_than(path) is None:
                self.released = path
        if not (self.released or os.path.exists(self.name)) and self.room_of_others(self.name):
            logger.warning("%s", self.news_of(self.name))

    def path(self, generation: int) -> str:
        return str(self.directory / f"{self._key}-{generation}.{FORMAT}{inputs.CACHE_ENDING}")

    def survey(self) -> Survey:
        """Another process may have found the file stale since this object was made."""
        if socket.gethostname() != self._host:
            return self._surveyed()
        newest = self._newest_generation()
        return Survey(newest) if newest > self._survey.generation else self._survey

    def room_of_others(self, path: str) -> int:
        room = 0
        for other in self.directory.glob(f"*{inputs.CACHE_ENDING}"):
            with contextlib.suppress(OSError):  # Someone has just deleted it.
                room += 0 if str(other) == path else other.stat().st_size
        return room

    def news_of(self, path: str) -> str:
        room = self.room_of_others(path) / 1e6
        size = f"{room / 1e3:,.1f} GB" if room >= 1e3 else f"{room:.3g} MB"
        return (
            f"Cached starts a new file, {path}. Superseded files in that folder, with those of any "
            f"other cache, take {size}. Delete the *{inputs.CACHE_ENDING} files that no job needs."
        )

    def _newest_generation(self) -> int:
        pattern = re.compile(rf"{self._key}-(\d+)\.{FORMAT}{inputs.CACHE_ENDING}")
        found = (pattern.fullmatch(path.name) for path in self.directory.glob(f"{self._key}-*"))
        return max((int(each[1]) for each in found if each), default=0)

    def _surveyed(self) -> Survey:
        generation = self._newest_generation()
        try:
            file = RecordFile(self.path(generation), self.count + 1)
        except OSError:
            return Survey(generation)
        return self._compared(file, generation) or Survey(generation + 1)

    def _compared(self, file: RecordFile, generation: int) -> Survey | None:
        """Compares the stamps in the records' notes with the disk. None if all must go."""
        stamp, unexplained = functools.cache(inputs.stamp), self._changed_held_files(file)
        stale, changes, fewest_opened = set(), [], math.inf
        stored = -(file.note(self.count) is not None)  # The held stamps are no item.
        without_note = stored
        for count, noted in file.numbers():
            stored, without_note = stored + count, without_note + count - len(noted)
            for index in noted:
                offset, note = file.note(index) or (0, b"")
                named, opened = Inputs.from_bytes(note or b"")
                if note is None or any(stamp(path) != was for path, was in named.items()):
                    stale.add(offset)
                if changed := {path for path, was in opened.items() if stamp(path) != was}:
                    stale.add(offset)
                    changes.append((index, changed, len(opened)))
                fewest_opened = min(fewest_opened, len(opened))
                if unexplained:
                    unexplained -= set(map(_hashed, [*named, *opened]))
        # An item that has opened more files than another may have done so on behalf of all.
        fewest_opened = 0 if without_note else fewest_opened
        suspects = tuple((index, paths) for index, paths, n in changes if n > fewest_opened)
        kept = stored - len(stale)
        if (unexplained and kept) or len(suspects) > _MOST_SUSPECTS:
            return None
        is_mostly_stale = len(stale) > max(kept, _FEW_STALE)  # They would only take room.
        return None if is_mostly_stale else Survey(generation, frozenset(stale), suspects)

    def _changed_held_files(self, file: RecordFile) -> set[int]:
        """Compiled code may have read one for any item, unless some item's note names it."""
        found = file.read(self.count)
        is_known = found is not None and found[0].nbytes == self.held_stamps.nbytes
        before = found[0].view("<i8") if found and is_known else -1
        return set(self._held_paths[self.held_stamps != before].tolist())


def released_path(directory: Path, source: Any, load: Any) -> str:
    return str(directory / f"{released_fingerprint(source, load)[:32]}.1{inputs.CACHE_ENDING}")


def _hashed(path: str) -> int:
    digest = hashlib.blake2b(os.fsencode(os.path.abspath(path)), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
