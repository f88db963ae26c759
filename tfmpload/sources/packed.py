"""Long lists as two arrays, which all workers can share.

Python objects can't be shared: merely reading one writes to its reference count.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import gc
import io
import itertools
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfmpload.script import files
from tfmpload.script.walk import ATOMS, is_object_column

FEWEST_ITEMS = 128

_WORTH_BYTES = 1 << 19
_CHUNK = 1 << 14
_RUNS, _RUN_LENGTH = 8, 4  # The items that are looked at, to judge all.
_MOST_PARTS = 20_000  # Of one of them.
_LARGE_ARRAY_BYTES = 1 << 12  # Such an array is shared as it is.
_SLACK_BYTES = 64 << 20
_CONTAINERS = (list, tuple, dict, set, frozenset, types.SimpleNamespace)
_NUMPY_NUMBERS = frozenset(
    kind
    for kind in np.sctypeDict.values()
    if np.dtype(kind).kind in "biuf" and kind is not np.longdouble
)
_PLAIN_TYPES = _NUMPY_NUMBERS | ATOMS


class FlatList(Sequence[Any]):
    """Each item is made anew when it is asked for."""

    def __init__(
        self, items: Iterable[Any], codec: Codec, most_bytes: float = float("inf")
    ) -> None:
        data, sizes, items = bytearray(), [np.zeros(1, np.int64)], iter(items)
        while chunk := list(itertools.islice(items, _CHUNK)):
            lengths = []
            for part in map(codec.encode, chunk):
                data += part
                lengths.append(len(part))
                if len(data) > most_bytes:
                    raise OverflowError("The items share more than was expected.")
            sizes.append(np.array(lengths, np.int64))
        self._data, self._bounds = np.frombuffer(data, np.uint8), np.cumsum(np.concatenate(sizes))
        self.codec = codec

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        return self.codec.decode(self.encoded(index))

    def encoded(self, index: int) -> bytes:
        return self._data[self._bounds[index] : self._bounds[index + 1]].tobytes()


class Codec(Protocol):
    constants: Sequence[Any]  # Objects that items refer to, and that aren't made anew.

    def encode(self, item: Any) -> bytes: ...

    def decode(self, data: bytes) -> Any: ...


class _Text:
    constants: Sequence[Any] = ()

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def encode(self, item: Any) -> bytes:
        return str(item).encode("utf-8", "surrogatepass")

    def decode(self, data: bytes) -> Any:
        return self._kind(data.decode("utf-8", "surrogatepass"))


class _Records:
    """Pickles each item. Classes, handles and what many items share are constants."""

    def __init__(self, shared: list[Any]) -> None:
        self.constants: Any = shared
        self._numbers = {id(each): number for number, each in enumerate(shared)}
        self._is_data: Callable[[type], bool] = functools.cache(_is_data)
        self._written: list[bytes] = []
        self._file = types.SimpleNamespace(write=self._written.append)
        self._pickler: pickle.Pickler = _PlainPickler(self._file, 5)
        if shared:
            self._look_for_constants()

    def __reduce__(self) -> Any:
        # An item may lead back here, so the constants come second.
        return object.__new__, (_Records,), (self.constants,)

    def __setstate__(self, state: tuple[list[Any]]) -> None:
        _Records.__init__(self, *state)

    def encode(self, item: Any) -> bytes:
        pickler, written = self._pickler, self._written
        try:
            pickler.dump(item)
            return b"".join(written)
        except _NotPlain:
            self._look_for_constants()
        finally:
            pickler.clear_memo()
            written.clear()
        return self.encode(item)

    def decode(self, data: bytes) -> Any:
        if not self.constants:
            return pickle.loads(data)
        unpickler = _RecordUnpickler(io.BytesIO(data))
        unpickler.persistent_load = self.constants.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def _look_for_constants(self) -> None:
        """That takes a call for each part of each item, which plain data is spared."""
        self._pickler = _RecordPickler(self._file, 5)
        self._pickler.persistent_id = self._number  # type: ignore[method-assign]

    def _number(self, value: Any) -> int | None:
        if (kind := type(value)) in ATOMS:
            return None
        if (number := self._numbers.get(id(value))) is not None:
            return number
        if self._is_data(kind) and (kind is not np.ndarray or value.nbytes < _LARGE_ARRAY_BYTES):
            return None
        self.constants.append(value)
        return self._numbers.setdefault(id(value), len(self.constants) - 1)


class _NotPlain(Exception):
    pass


class _RecordPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NUMPY_NUMBERS:  # NumPy would store the dtype with each.
            return type(value), (value.item(),)
        return NotImplemented


class _PlainPickler(pickle.Pickler):
    """Pickle asks it about everything but Python's own numbers, text and containers."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NUMPY_NUMBERS:
            return type(value), (value.item(),)
        if (value if type(value) is type else type(value)) in _PLAIN_TYPES:
            return NotImplemented
        raise _NotPlain


class _RecordUnpickler(pickle.Unpickler):
    """Unlike its base, it can be given a `persistent_load` in every version of Python."""


def _is_data(kind: type) -> bool:
    """Whether a copy of such a value is as good as the value."""
    if kind in _CONTAINERS or kind in (np.ndarray, bytearray, pickle.PickleBuffer, range):
        return True
    if issubclass(kind, (np.generic, pathlib.PurePath)) or kind.__module__ in _VALUE_MODULES:
        return not issubclass(kind, type)
    return is_record_class(kind)


_VALUE_MODULES = ("collections", "datetime", "decimal", "fractions", "uuid")


def is_record_class(kind: type) -> bool:
    """A class of the user's own or a dataclass, whose instances are just their attributes."""
    if not files.is_own(kind.__module__) and not dataclasses.is_dataclass(kind):
        return False
    return not hasattr(kind, "__del__") and not issubclass(kind, (type, enum.Enum))


class Estimate(NamedTuple):
    item_bytes: float  # As Python objects.
    shared: list[Any]  # What several of the items refer to.


def estimate(items: Sequence[Any]) -> Estimate:
    starts = np.linspace(0, max(len(items) - _RUN_LENGTH, 0), _RUNS).astype(int)
    places = sorted({p for s in starts for p in range(s, min(s + _RUN_LENGTH, len(items)))})
    parts = [_parts(items[place]) for place in places]
    counts = collections.Counter(key for own in parts for key in own)
    own_bytes = sum(sys.getsizeof(v) for own in parts for k, v in own.items() if counts[k] == 1)
    shared = {
        k: v for own in parts for k, v in own.items() if counts[k] > 1 and type(v) not in ATOMS
    }
    return Estimate(8 + own_bytes / max(len(places), 1), list(shared.values()))


def _parts(item: Any) -> dict[int, Any]:
    parts, waiting = dict[int, Any](), [item]
    while waiting and len(parts) < _MOST_PARTS:
        kind = type(part := waiting.pop())
        is_large_array = kind is np.ndarray and part.nbytes >= _LARGE_ARRAY_BYTES
        if id(part) not in parts and not is_large_array and (kind in ATOMS or _is_data(kind)):
            parts[id(part)] = part
            waiting += gc.get_referents(part)[:_MOST_PARTS]
    return parts


def pack(items: Sequence[Any], guess: Estimate) -> FlatList | None:
    """None if the items can't be pickled one by one, or only at many times their size."""
    kinds = set(map(type, items))
    if kinds in ({str}, {pathlib.PosixPath}):
        return FlatList(items, _Text(*kinds))
    try:
        most_bytes = 4 * guess.item_bytes * len(items) + _SLACK_BYTES
        return FlatList(items, _Records(guess.shared), most_bytes)
    except Exception:
        return None


def packed(column: Any) -> Any:
    """A source's column, packed if it is a list that is worth it; else as it is."""
    if type(column) not in (list, tuple) and not is_object_column(column):
        return column
    guess = estimate(column)
    if len(column) < FEWEST_ITEMS or guess.item_bytes * len(column) < _WORTH_BYTES:
        return column
    return pack(column, guess) or column
