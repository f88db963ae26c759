"""The files that an item was made from, so that one can tell later whether any has changed."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import os
import stat
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.samples import draws
from tfmpload.script import files
from tfmpload.script.walk import LONG, attributes_of
from tfmpload.system import effects

CACHE_ENDING = ".tfmpload-cache"

_LONGEST_PATH = 4096
_LONGEST_ENDING = 8
_DEEPEST = 8
_SAMPLED_ROWS = 32
_ROWS_AT_ONCE = 1024
_NUMBERS = frozenset({type(None), bool, int, float})
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_EVENTS = frozenset({"import", "open", "os.listdir", "os.scandir", "sqlite3.connect"})
# What these open is code, which the fingerprint covers, or a cache.
_IGNORED_CALLERS = (
    "importlib._bootstrap",
    "_frozen_importlib",
    "zipimport",
    "tokenize",
    "tfmpload.system",
    __name__,
)
_NOT_DATA = ("/proc/", "/sys/", "/dev/")  # Their times change by themselves.


def stamp(path: str) -> int:
    """One number for a file's size and modification time, and 0 if there is no such file.

    A path that ends with a slash stands for the names in a folder, but for those of caches.
    """
    try:
        if path.endswith("/"):
            names = (n for n in os.listdir(path) if n[0] != "." and not n.endswith(CACHE_ENDING))
            return 1 + zlib.crc32(os.fsencode("/".join(sorted(names))))
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    if not stat.S_ISREG(status.st_mode):
        return 0
    return (status.st_mtime_ns + status.st_size * 0x9E3779B97F4A7C15) % 2**63 or 1


def stamps_of(name: str, folders: Sequence[str] = ()) -> Iterator[tuple[str, int]]:
    """The files that a name may stand for, by itself or in one of the folders."""
    if (found := stamp(name)) or _may_appear(name):
        yield name, found
    for folder in () if os.path.isabs(name) else folders:
        if found := stamp(path := os.path.join(folder, name)):
            yield path, found


def may_be_path(text: str) -> bool:
    """False for a label or a key, which could be the name of some file only by chance."""
    return ("/" in text or "." in text) and len(text) < _LONGEST_PATH and not text.endswith("/")


def names_in_column(column: Any, folders: Sequence[str]) -> set[str]:
    """For one of Arrow's or Polars's. It is read whole only if a few of its rows name a file."""

    def names(start: int, count: int) -> Iterator[str]:
        rows = column[start : start + count]
        return names_in(rows.to_pylist() if hasattr(rows, "to_pylist") else rows, 0, set())

    with contextlib.suppress(Exception):  # Python has no values of its type.
        places = range(0, len(column), len(column) // _SAMPLED_ROWS + 1)
        sampled = (name for place in places for name in names(place, 1))
        if any(found for name in sampled for _, found in stamps_of(name, folders)):
            starts = range(0, len(column), _ROWS_AT_ONCE)
            return {name for start in starts for name in names(start, _ROWS_AT_ONCE)}
    return set()


class Inputs(NamedTuple):
    """The stamp of each file, by its path."""

    named: dict[str, int]  # By the item.
    opened: dict[str, int]  # The others, which loading has opened.

    def to_bytes(self) -> bytes:
        return json.dumps(self, separators=(",", ":")).encode() if any(self) else b""

    @classmethod
    def from_bytes(cls, data: bytes) -> Inputs:
        return cls(*json.loads(data)) if data else cls({}, {})


class Recorder:
    """Notes the inputs of one item while it is loaded. Each is stamped before it is read.

    `folders` are those that the code holds, and may put in front of a name in the item.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._named: dict[str, int] = {}
        self._opened: dict[str, int] = {}
        self._written: set[str] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        _watch_hdf5()
        token = _current.set((*_current.get(), self))
        recorders.add(self)
        try:
            yield
        finally:
            recorders.discard(self)
            _current.reset(token)

    def note_item(self, item: Any) -> None:
        for name in set(names_in(item, 0, set())) - self._named.keys():
            for path, found in stamps_of(name, self._folders):
                self._named[path] = found
                for outer in _current.get()[:-1]:  # A cache whose source is this one.
                    outer.note_opened(path, is_written=False)

    def note_opened(self, path: str, is_written: bool) -> None:
        is_due = path not in self._opened or path.endswith("/")  # A folder's last listing counts.
        if is_written:
            self._written.add(path)
        elif is_due and path not in self._named and is_data(path):
            self._opened[path] = stamp(path)

    def inputs(self) -> Inputs:
        """Without the files that loading has written, or has removed again as temporary ones."""
        named = {p: s for p, s in self._named.items() if p not in self._written}
        opened = {p: s for p, s in self._opened.copy().items() if p not in self._written}
        return Inputs(named, {p: s for p, s in opened.items() if not s or os.path.exists(p)})


_current = contextvars.ContextVar[tuple[Recorder, ...]]("tfmpload-recorders", default=())
recorders: set[Recorder] = set()  # Those of all threads that are recording now.
_observers: list[Callable[[str, bool], None]] = []


def observe_process(observer: Callable[[str, bool], None]) -> None:
    """From now on it is told of each file that is opened, and whether that is for writing."""
    _observers[:] = [observer]
    _install_hook()
    _watch_hdf5()


def note_opened(path: str, is_written: bool = False) -> None:
    for observer in () if path.endswith(CACHE_ENDING) else _observers:
        observer(path, is_written)
    if not recorders:
        return
    own = _current.get()
    # A thread that `load` has started has no context, and may work for any item under way.
    is_helper = threading.current_thread() is not threading.main_thread()
    if not own and is_helper and not (draws.has_several_threads() and draws.current_sample()):
        own = tuple(recorders)
    for recorder in own:
        recorder.note_opened(path, is_written)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (recorders or _observers):
        return
    if event == "import":  # `load` may be importing h5py.
        _watch_hdf5()
        return
    # An exception would come out of the user's own call, as for an `open` of a descriptor.
    try:
        path = os.fsdecode("." if arguments[0] is None else arguments[0])
        if not str(sys._getframe(1).f_globals.get("__name__")).startswith(_IGNORED_CALLERS):
            is_listed = event.startswith("os.")
            note_opened(path + "/" * is_listed, event == "open" and bool(arguments[2] & _WRITES))
    except (TypeError, ValueError, OSError):
        pass


def _watch_hdf5() -> None:
    """h5py opens its files in compiled code, without an audit event."""
    if (kind := getattr(sys.modules.get("h5py"), "File", None)) is not None:
        effects.wrap(kind, "__init__", _open_hdf5)


def _open_hdf5(original: Callable[..., None], file: Any, *arguments: Any, **options: Any) -> None:
    given = dict(zip(("name", "mode"), arguments, strict=False)) | options
    is_ours = sys._getframe(2).f_globals.get("__package__") == "tfmpload.preloading"
    is_input = (recorders or _observers) and not is_ours
    if is_input and isinstance(name := given.get("name"), (str, bytes, os.PathLike)):
        note_opened(os.fsdecode(name), given.get("mode", "r") not in ("r", "r+", "a"))
    original(file, *arguments, **options)


def is_data(path: str) -> bool:
    """A library's own files get new times with each install, which says nothing."""
    if path.startswith(_NOT_DATA) or ":/" in path[2:]:
        return False
    return not files.is_library(os.path.join(os.path.dirname(path), "_"))  # Cached by the folder.


def _may_appear(name: str) -> bool:
    """Whether a missing file is worth a note. A caption or a URL is not."""
    folder, ending = os.path.dirname(name), os.path.splitext(name)[1][1:]
    return ending.isalnum() and len(ending) <= _LONGEST_ENDING and os.path.isdir(folder or ".")


def names_in(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    """`seen` has the objects that have been entered, apart from plain containers."""
    if isinstance(value, (str, os.PathLike)) or (
        isinstance(value, bytes) and len(value) < _LONGEST_PATH
    ):
        path = os.fspath(value)
        text = str.__str__(path) if isinstance(path, str) else path.decode(errors="replace")
        if isinstance(value, os.PathLike) or may_be_path(text):
            yield text
    elif depth < _DEEPEST and id(value) not in seen:
        for part in _parts(value, seen):
            if type(part) not in _NUMBERS:
                yield from names_in(part, depth + 1, seen)


def _parts(value: Any, seen: set[int]) -> Sequence[Any]:
    if isinstance(value, (list, tuple, set, frozenset, Mapping)):
        if seen and len(value) > LONG:  # What an object refers to may be the whole data set.
            return ()
        return [*value, *value.values()] if isinstance(value, Mapping) else list(value)
    if isinstance(value, (np.ndarray, np.void)):
        return [value.tolist()] if value.dtype.kind in "OUST" or value.dtype.names else ()
    if is_a(value, "pandas", "Series") or is_a(value, "polars", "Series"):
        return [value.to_list()]
    if is_a(value, "pandas", "DataFrame"):
        return [value.to_numpy()]
    if is_a(value, "polars", "DataFrame"):
        return [value.rows()]
    if is_a(value, "pyarrow", "Scalar"):
        return [value.as_py()]
    if callable(value) or isinstance(value, type(sys)):
        return ()
    seen.add(id(value))
    return [part for _, part in attributes_of(value)]
