"""Notices that a data file has been rewritten after a worker has read it ahead.

A worker reports the stamp of each file that it opens through Python, or that a sample names. When
a pass begins, the script compares the stamps behind what is in the buffer with those on disk.
"""

from __future__ import annotations

import collections
import itertools
import marshal
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script.state import entries_of
from tfmpload.script.walk import Reach
from tfmpload.snapshot import reporting
from tfmpload.sources import inputs
from tfmpload.sources.columns import Wrapper, columns_of
from tfmpload.system.locks import new_lock

T = TypeVar("T")

MARK = b"F"  # It begins a report of files. Other reports are pickles.

_TRIAL_SAMPLES = 8
_MOST_FOLDERS = _MOST_COLUMNS = 16
_MOST_NAMES = 256  # In one item.
_MOST_SETTINGS = 512  # Strings of which a worker asks whether they are folders.
_ALWAYS_CHECKED = 512  # The latest files may still be open, as a stream's parts are.
_MOST_FILES = 1 << 16
_PATIENCE_SECONDS = 0.25  # If the stamps take longer to read, loading again is quicker.

_noted: dict[str, int | None] = {}  # The stamps since the last report. None: `load` has written it.
_running: set[int] = set()  # The tasks of all threads.
_reporting = threading.Lock()


def start_noting() -> None:
    """In a worker."""
    inputs.observe_process(_note)


def _note(path: str, is_written: bool) -> None:
    if is_written:
        _noted[path] = None
    elif path not in _noted and inputs.is_data(path):
        _noted[path] = inputs.stamp(path)


def reported(task: int, results: Iterator[T]) -> Iterator[T]:
    """Sends the files that a result of this task was made from ahead of that result."""
    _running.add(task)
    try:
        for result in results:
            if _noted or _reporting.locked():
                _report()
            yield result
    finally:
        _running.discard(task)


def _report() -> None:
    with _reporting:
        noted = [_noted.popitem() for _ in range(len(_noted))]
        if read := [pair for pair in noted if pair[1] is not None]:
            reporting.send_bytes(MARK + marshal.dumps((min(_running.copy(), default=0), read)))


class _Names(NamedTuple):
    """A place that may name files. The folder "" stands for the name as it is."""

    column: Any
    folders: set[str]
    hits: set[str]  # The folders in which a file has been found.

    def note(self, values: Any, index: Any) -> None:
        try:
            names = list(itertools.islice(inputs.names_in(values[index], 0, set()), _MOST_NAMES))
        except Exception:  # Loading will tell if anything is wrong with it.
            return
        for name in names:
            for folder in self.folders if not name.startswith(os.sep) else [""]:
                path = os.path.join(folder, name) if folder else name
                if stamp := _noted.get(path) or inputs.stamp(path):
                    _noted.setdefault(path, stamp)
                    self.hits.add(folder)


def _with_hits(places: list[_Names]) -> list[_Names]:
    return [each._replace(folders=each.hits.copy()) for each in places if each.hits]


class NamedFiles:
    """A source that notes the files which each sample names, as compiled code opens them unseen.

    A name may be in the item, or at its index in a column that the code holds, and may lie in a
    folder that the code holds. The first samples show which of these places lead to files.
    """

    def __init__(self, source: Any, columns: list[Any], folders: set[str]) -> None:
        self._source, self._trials_left = source, _TRIAL_SAMPLES
        self._in_columns = [_Names(each, folders, set()) for each in columns]
        self._in_item = [_Names(None, folders, set())]

    @classmethod
    def around(cls, source: Any, parts: Mapping[str, Any], length: int | None = None) -> Any:
        """A cache is left alone: a hit must not wait for the disk that it is meant to spare."""
        reach = Reach(parts)
        if any(issubclass(type(visit.value), Wrapper) for visit in reach.visits):
            return source
        in_item = set(map(id, columns_of(parts.get("source"))))
        columns = [each for each in _columns_in(reach, length) if id(each) not in in_item]
        return cls(source, columns, {"", *_folders_in(reach)})

    @property
    def is_idle(self) -> bool:
        return not (self._in_columns or self._in_item)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: Any) -> Any:
        for place in self._in_columns:  # Before the source's `[i]` reads the file.
            place.note(place.column, index)
        item = self._source[index]
        for place in self._in_item:
            place.note([item], 0)
        if self._trials_left > 0:
            self._trials_left -= 1
            if self._trials_left <= 0:
                self._in_columns, self._in_item = map(_with_hits, (self._in_columns, self._in_item))
        return item


def _columns_in(reach: Reach, length: int | None) -> list[Any]:
    """The lists, arrays and columns of frames that have an entry for each sample."""
    found: list[Any] = []
    for value, _, _ in reach.visits:
        kind = type(value)
        is_packed = str(kind.__module__).startswith("tfmpload.") and issubclass(kind, Sequence)
        is_text = issubclass(kind, np.ndarray) and value.ndim and value.dtype.kind in "OUST"
        if kind in (list, tuple) or is_packed or is_text:
            found.append(value)
        elif is_a(value, "pandas", "DataFrame"):
            found += [column.array for _, column in value.items() if column.dtype.kind in "OUT"]
    return [column for column in found if len(column) == length][:_MOST_COLUMNS]


def _folders_in(reach: Reach) -> list[str]:
    held = [
        entry
        for visit in reach.visits
        if type(visit.value) not in (list, collections.deque)
        for entry in entries_of(visit.value).values()
        if issubclass(type(entry), (str, PurePath))
    ]
    settings = dict.fromkeys(map(str, [*held[:_MOST_SETTINGS], *sorted(reach.names)]))
    return list(filter(os.path.isdir, settings))[:_MOST_FOLDERS]


class FileWatch:
    """In the script: the stamps that the workers have reported.

    Unless the workers `are_local`, a file that is missing here may be on their machine.
    """

    def __init__(self, *, are_local: bool = True) -> None:
        self._are_local = are_local
        self._files: dict[str, tuple[int, float]] = {}  # With the time of its report, in order.
        self._forgotten_until = 0.0
        self._first_new_task = 0
        self._late: list[tuple[str, int]] = []  # From older tasks, since the pass has begun.
        self._lock = new_lock()

    def add(self, report: bytes) -> None:
        task, stamps = marshal.loads(report[len(MARK) :])
        with self._lock:
            files, now = self._files, time.monotonic()
            if task < self._first_new_task:
                self._late += stamps
            for path, stamp in stamps:
                # Of two stamps the older stays, as a result in the buffer may be made from it.
                files[path] = files.pop(path, (stamp,))[0], now
            if len(files) > _MOST_FILES:
                kept = list(files.items())[_MOST_FILES // 2 :]
                self._files, (_, (_, self._forgotten_until)) = dict(kept), kept[0]

    def begin_pass(self, since: float, first_new_task: int) -> bool:
        """Whether a file may have changed that has been reported since that time."""
        due: list[tuple[str, int]] = []
        with self._lock:
            self._first_new_task, self._late = first_new_task, []
            for path, (stamp, reported_at) in reversed(self._files.items()):
                if reported_at < since and len(due) >= _ALWAYS_CHECKED:
                    break
                due.append((path, stamp))
        return self._has_changed(due) or since <= self._forgotten_until

    def has_late_change(self) -> bool:
        """The same for the tasks that were still under way as the pass began."""
        if not self._late:
            return False
        with self._lock:
            due, self._late = self._late, []
        return self._has_changed(due)

    def _has_changed(self, due: list[tuple[str, int]]) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS

        def may_differ(path: str, stamp: int) -> bool:
            now = inputs.stamp(path)
            return (now != stamp and (self._are_local or now != 0)) or time.monotonic() > deadline

        if not any(itertools.starmap(may_differ, due)):
            return False
        # All older work is thrown away now. A file that stays open will not be reported again.
        latest = [path for path, _ in due[:_ALWAYS_CHECKED] if time.monotonic() < deadline]
        files = {path: (inputs.stamp(path), 0.0) for path in latest}
        with self._lock:
            self._files, self._first_new_task, self._late = files, 0, []
        return True
