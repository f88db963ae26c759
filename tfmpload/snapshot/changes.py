"""Notices that the job, or a value that it uses, is no longer what the workers were sent.

All but the bulk goes into one digest, the outline. The bulk is the large arrays and containers,
of which the outline has only samples. Reading those whole takes time in proportion to their size.
So what would delay a pass is read on a thread, while the pass runs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import time
import types
from collections.abc import Callable, Container
from pathlib import PurePath
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script import files
from tfmpload.script.kinds import Kinds, is_image_iterator
from tfmpload.script.walk import ATOMS, closure_of, codes_in, is_importable, members_of, operands
from tfmpload.snapshot.pickling import Pickler, mapped_file_of, overlapping, reduce_hdf5
from tfmpload.snapshot.values import public_atoms
from tfmpload.sources.packed import estimate

_MOST_ENTRIES, _MOST_BYTES = 64, 1 << 16  # More than this is bulk.
_SAMPLED_ENTRIES, _SAMPLED_ELEMENTS = 16, 1021
_ENTRIES_AT_ONCE, _BYTES_AT_ONCE = 1024, 1 << 22
# A pass may wait so long for the bulk to be read, or for this share of the time since the last.
_WAIT_SECONDS, _WAIT_SHARE = 0.004, 0.02
_MOST_MAPPED_BYTES = 1 << 28  # Of a writable memmap that is compared by its content.
_CONTAINERS = (list, tuple, dict, set, frozenset)


class ChangeWatch:
    """`read` gives all that is watched. `handles` has the ids of what can't be pickled."""

    def __init__(self, read: Callable[[], Any], handles: Container[int]) -> None:
        self._read, self._handles = read, handles
        self._kept: list[Any] = []  # Whatever counts by its id, so that no other object gets that.
        self._outline: bytes | None = None
        self._bulk: list[tuple[float, int, Any]] = []  # Seconds to read it, place and state.
        self._reader: threading.Thread | None = None
        self._missed: str | None = None
        with contextlib.suppress(Exception):  # Then it counts as changed each time.
            outline, parts = self._outlined(self._kept)
            for place, part in enumerate(parts):
                state, began = _immutable_entries(part), time.thread_time()
                if state is None:
                    state = self._digest(part, self._kept)
                else:
                    self._is_same(part, state)
                self._bulk.append((time.thread_time() - began, place, state))
            self._bulk.sort(key=lambda each: each[:2])
            self._outline = outline
        self._checked_at = time.monotonic()

    def has_changed(self, *, waits: bool) -> bool:
        """Unless it `waits` for all to be read, ask `missed` as the pass goes on."""
        before, self._checked_at = self._checked_at, time.monotonic()
        patience = max(_WAIT_SECONDS, _WAIT_SHARE * (self._checked_at - before))
        self._reader = None  # An earlier one stops.
        try:
            outline, parts = self._outlined([])
        except Exception:  # Packing it will name the cause.
            return True
        if self._missed or outline != self._outline:
            return True
        later = []
        for seconds, place, state in self._bulk:
            if (patience := patience - seconds) < 0 and not waits:
                later.append((parts[place], state))
            elif not self._is_same(parts[place], state):
                return True
        if later:
            reader = threading.Thread(
                None, self._compare_on_thread, "tfmpload-changes", (later,), daemon=True
            )
            self._reader = reader
            reader.start()
        return False

    def missed(self, *, waits: bool) -> str | None:
        """What has turned out to be changed, though `has_changed` said that nothing was."""
        if waits and (reader := self._reader) is not None:
            reader.join()
        return self._missed

    def _compare_on_thread(self, bulk: list[tuple[Any, Any]]) -> None:
        def is_wanted() -> bool:
            time.sleep(0)  # The trainer's threads need the GIL more.
            return self._reader is threading.current_thread()

        for part, state in bulk:
            if not self._is_same(part, state, is_wanted) and is_wanted():
                size = f" of shape {part.shape}" if isinstance(part, np.ndarray) else ""
                self._missed = f"A large {type(part).__name__}{size}"
            if self._missed or not is_wanted():
                return

    def _outlined(self, kept: list[Any]) -> tuple[bytes, list[Any]]:
        outliner = _Outliner(self._handles, kept)
        outliner.dump(self._read())
        return outliner.hash.digest(), outliner.bulk

    def _is_same(self, part: Any, state: Any, is_wanted: Callable[[], bool] = lambda: True) -> bool:
        try:
            if type(state) is bytes:
                return self._digest(part, [], is_wanted) == state
            return bool(state == _entries(part))  # Objects that are the same need no comparison.
        except Exception:
            return False

    def _digest(
        self, part: Any, kept: list[Any], is_wanted: Callable[[], bool] = lambda: True
    ) -> bytes:
        digester = _Digester(self._handles, kept)
        if type(part) not in _CONTAINERS and not _holds_objects(part):
            digester.dump(part)
            return digester.hash.digest()
        entries = _entries(part)
        digester.dump(estimate(entries).shared)
        shared = digester.memo.copy()  # The memo would otherwise grow with the whole container.
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            digester.memo = shared
            digester.dump(entries[start : start + _ENTRIES_AT_ONCE])
            if not is_wanted():
                break
        return digester.hash.digest()


def hdf5_stamp(value: Any) -> dict[object, object]:
    """The size and time of the HDF5 file that the value is a part of, if any, after a flush."""
    if is_a(value, "h5py", "Dataset") or is_a(value, "h5py", "Group"):
        with contextlib.suppress(ValueError):  # It can't reach a worker.
            _, (path, *_) = reduce_hdf5(value)
            return {("hdf5", path): _stamp(path)}
    return {}


def _holds_objects(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype == object


def _entries(container: Any) -> Any:
    if type(container) is dict:
        return [*container, *container.values()]
    if _holds_objects(container):
        return container.ravel().tolist()
    return container if type(container) in (list, tuple) else list(container)


def _immutable_entries(part: Any) -> Any:
    """A copy of a container's entries, if none of them can change in place."""
    if type(part) not in _CONTAINERS and not _holds_objects(part):
        return None
    level = entries = _entries(part)[:]
    while kinds := set(map(type, level)):
        tuples = {kind for kind in kinds if issubclass(kind, tuple)}
        if not all(
            k in ATOMS or issubclass(k, (PurePath, np.number, np.str_)) for k in kinds - tuples
        ):
            return None
        level = (
            [inner for each in level if type(each) in tuples for inner in each] if tuples else []
        )
    return entries


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return [name for each in codes_in(code) for name in operands(each, "LOAD_GLOBAL", "LOAD_NAME")]


class _Digester(Pickler):
    """Hashes what a pickle would hold. Nothing is read back, so any state will do for an object."""

    def __init__(self, handles: Container[int], kept: list[Any]) -> None:
        import xxhash  # A worker has no use for it.

        self.hash = xxhash.xxh3_128()
        self._handles, self._kept, self._generators = handles, kept, Kinds()
        super().__init__(types.SimpleNamespace(write=self.hash.update), 5)

    def reducer_override(self, value: Any) -> Any:
        state = self._state(value)
        return super().reducer_override(value) if state is None else (tuple, (), state)

    def _state(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            is_by_name = value.__module__ == "builtins" or is_importable(value)
            members = [pair for pair in members_of(vars(value)) if pair[0] != "_abc_impl"]
            return None if is_by_name else [value.__bases__, members]
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if id(value) in self._handles:
            return [self._identity(value), public_atoms(value)]
        if self._generators.of(value) and not is_image_iterator(value):
            return [kind]  # Its state doesn't matter, as it is seeded for each sample.
        is_arrow = str(kind.__module__).startswith("pyarrow") and hasattr(kind, "nbytes")
        if is_arrow or issubclass(kind, types.ModuleType):  # Arrow's data can't be changed.
            return [self._identity(value)]
        if is_a(value, "pandas.arrays", "ArrowExtensionArray"):  # Its pickle holds a new copy.
            return [value.__arrow_array__()]
        if stamp := hdf5_stamp(value):
            return [super().reducer_override(value), stamp]
        if is_a(value, "keras", "Layer"):  # Its pickle is an archive, with the time in it.
            return [self._identity(value), public_atoms(value), [v.numpy() for v in value.weights]]
        return None

    def _function(self, function: Any) -> Any:
        if is_importable(function):
            return None
        cells, scope = list(closure_of(function)), function.__globals__
        names = _global_names(function.__code__) if files.is_own(scope.get("__name__", "")) else ()
        used = [(name, scope[name]) for name in names if name in scope]
        defaults = function.__defaults__, function.__kwdefaults__
        return [self._identity(function.__code__), cells, used, defaults, vars(function)]

    def _array(self, array: Any) -> Any:
        if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
            return None
        if (mapped := _map_judged_by_time(array)) is not None:
            mapped.flush()  # Only a write to a page that has been saved changes the file's time.
            return [super().reducer_override(array), _stamp(mapped.filename)]
        if (overlap := overlapping(array)) is not None:
            self.hash.update(overlap[0].data)
            return [array.shape, array.strides, str(array.dtype)]
        rows = max(_BYTES_AT_ONCE * len(array) // max(array.nbytes, 1), 1) if array.ndim else 1
        for start in range(0, len(array) if array.ndim else 1, rows):
            block = np.ascontiguousarray(array[start : start + rows] if array.ndim else array)
            self.hash.update(block.reshape(-1).view(np.uint8).data)
        return [array.shape, str(array.dtype)]

    def _identity(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)


def _map_judged_by_time(array: Any) -> Any:
    """The memmap that an array lies in, if its file's time has to stand for its content."""
    mapped = mapped_file_of(array)
    is_compared = mapped is None or (mapped.mode != "r" and array.nbytes <= _MOST_MAPPED_BYTES)
    return None if is_compared else mapped


def _stamp(file: Any) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class _Outliner(_Digester):
    def __init__(self, handles: Container[int], kept: list[Any]) -> None:
        self.bulk: list[Any] = []
        self._places: dict[int, int] = {}
        super().__init__(handles, kept)

    def persistent_id(self, value: Any) -> Any:
        if (kind := type(value)) in (str, bytes):
            is_bulk = len(value) > _MOST_BYTES
        elif kind in _CONTAINERS:
            is_bulk = len(value) > _MOST_ENTRIES
        else:
            is_bulk = kind not in ATOMS and _is_bulky(value)
        if not is_bulk:
            return None
        if id(value) in self._places:
            return self._places[id(value)]
        self._places[id(value)] = len(self.bulk)
        self.bulk.append(value)
        if issubclass(kind, np.ndarray):
            count = _SAMPLED_ENTRIES if value.dtype.hasobject else _SAMPLED_ELEMENTS
            sample = value.flat[np.linspace(0, value.size - 1, count).astype(np.intp)]
            return value.shape, sample.tolist() if value.dtype.hasobject else sample.tobytes()
        if kind in (list, tuple, str, bytes):
            count = _SAMPLED_ENTRIES if kind in _CONTAINERS else _SAMPLED_ELEMENTS
            return len(value), value[:: len(value) // count]
        if kind in _CONTAINERS:
            first = itertools.islice(value.items() if kind is dict else value, _SAMPLED_ENTRIES)
            return len(value), list(first)
        return (kind,)


def _is_bulky(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        is_large = (
            value.size > _MOST_ENTRIES if value.dtype.hasobject else value.nbytes > _MOST_BYTES
        )
        return is_large and _map_judged_by_time(value) is None
    # Compiled code, as of a tokenizer or a table, may take long to give its state.
    method = getattr(kind, "__getstate__", None)
    is_compiled = type(method) is types.MethodDescriptorType and method.__objclass__ is not object
    return is_compiled or is_a(value, "polars", "DataFrame") or is_a(value, "polars", "Series")
