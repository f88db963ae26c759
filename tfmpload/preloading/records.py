"""A sample as bytes, without pickle: reading a file must not run code from it.

A record is the length of a JSON text, that text, and the bytes of the arrays that it describes.
Files hold records, so a change here needs a new format number.
"""

from __future__ import annotations

import collections
import functools
import importlib
import json
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from tfmpload.samples.arrays import Array, deeper, to_array
from tfmpload.samples.composites import as_dict
from tfmpload.samples.spec import child_name
from tfmpload.script.walk import Reach

CHECKED_ITEMS = 3  # How many stored items are loaded again before the others are trusted.

_HEADER = 8
_ALIGNMENT = 16  # Enough for every dtype.
_JSON_ATOMS = {str, int, float, bool, type(None)}


class Record(NamedTuple):
    data: bytearray
    named_tuples: set[str]  # Each as "module:qualified name:fields".


def encode(sample: Any) -> Record:
    """Raises `Unfit` for a value that is neither plain data nor like an array."""
    writer = _Writer()
    text = json.dumps(writer.describe(sample, ""), separators=(",", ":")).encode()
    text += b" " * (-(_HEADER + len(text)) % _ALIGNMENT)
    data = bytearray().join([len(text).to_bytes(_HEADER, "little"), text, *writer.parts])
    return Record(data, writer.named_tuples)


def decode(record: Array, classes: Mapping[str, type]) -> Any:
    """The sample, whose arrays are views of `record`."""
    start = _HEADER + int.from_bytes(record[:_HEADER].tobytes(), "little")

    def build(description: dict[str, Any]) -> Any:
        ((kind, value),) = description.items()
        if kind == "array":
            dtype, shape, offset = value
            return np.ndarray(shape, _dtype(dtype), record, start + offset)
        if kind == "named":
            return tuple.__new__(classes[value[0]], value[1])
        return _BUILDERS[kind](value)

    text = record[_HEADER:start].tobytes().decode()
    return json.JSONDecoder(object_hook=build).raw_decode(text)[0]  # `loads` takes a fifth longer.


def is_outdated(stored: Array, load: Callable[[], bytearray]) -> bool:
    """Whether two new loads agree on some leaf, and the stored record has something else there.

    A leaf that differs each time, such as the time of day, says nothing. Nor does an exception.
    """
    try:
        if (first := load()) == stored.data:
            return False
        second = load()
    except Exception:
        return False
    old, new, again = (_leaves(np.frombuffer(each, np.uint8)) for each in (stored, first, second))
    return any(old.get(key) != new.get(key) == again.get(key) for key in old.keys() | new.keys())


def _leaves(record: Array) -> dict[tuple[Any, ...], Any]:
    """Something to compare for each value and each container, by its place in the sample."""
    found: dict[tuple[Any, ...], Any] = {}

    def add(place: tuple[Any, ...], value: Any) -> None:
        is_array = isinstance(value, (np.ndarray, np.generic))
        if is_array and not value.dtype.hasobject:
            found[place] = value.dtype, value.shape, value.tobytes()
        elif is_array or isinstance(value, (list, tuple, dict)):
            found[place] = type(value).__name__, getattr(value, "_fields", None)
            parts = value.flat if is_array else value
            for key, part in value.items() if type(value) is dict else enumerate(parts):
                add((*place, repr(key)), part)
        else:
            found[place] = repr(value)

    add((), decode(record, NamedTuples({})))
    return found


class NamedTuples(dict[str, type]):
    """The classes that records name. A worker has the script's where code reaches them."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots

    def __missing__(self, name: str) -> type:
        classes = (visit.value for visit in Reach(self._roots).visits)
        tuples = (each for each in classes if isinstance(each, type) and issubclass(each, tuple))
        found = (kind for kind in tuples if hasattr(kind, "_fields") and _label(kind) == name)
        return self.setdefault(name, next(found, None) or named_tuple(name))


def _label(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}:{' '.join(kind._fields)}"


def named_tuple(name: str) -> type:
    """The class that a record means, or one like it if this process has none by that name."""
    module, path, fields = name.split(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type) and getattr(found, "_fields", None) == tuple(fields.split()):
        return found
    return collections.namedtuple(path.rpartition(".")[2], fields, rename=True)


class _Writer:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.named_tuples: set[str] = set()
        self._size = 0
        self._depth = 0

    def describe(self, value: Any, name: str) -> Any:
        if type(value) in _JSON_ATOMS:
            return value
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), name)}
        if isinstance(value, (str, int, float)):
            return value
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": self._array(np.frombuffer(value, np.uint8), name)}
        if isinstance(value, os.PathLike):
            return {"path": os.fsdecode(value)}
        outer, self._depth = self._depth, deeper(self._depth)
        description = self._container(as_dict(value), name)
        self._depth = outer
        return description

    def _container(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            pairs = [
                [self.describe(key, name), self.describe(part, child_name(name, dict, key))]
                for key, part in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, (list, tuple)):
            return self._sequence(value, name)
        is_array = type(value) in (np.ndarray, np.memmap)
        return self._array(value if is_array else to_array(value, name or "its value"), name)

    def _sequence(self, values: Any, name: str) -> Any:
        kind = type(values) if hasattr(values, "_fields") else tuple
        parts = [
            part if type(part) in _JSON_ATOMS else self.describe(part, child_name(name, kind, key))
            for key, part in enumerate(values)
        ]
        if kind is tuple:
            return parts if isinstance(values, list) else {"tuple": parts}
        self.named_tuples.add(label := _label(kind))
        return {"named": [label, parts]}

    def _array(self, array: Array, name: str) -> Any:
        dtype = array.dtype
        if dtype.hasobject:
            return {"objects": [array.shape, self._sequence(array.ravel().tolist(), name)]}
        is_extension = dtype.type.__module__ == "ml_dtypes"
        described = f"ml_dtypes.{dtype.name}" if is_extension else dtype_to_descr(dtype)
        offset, padding = self._size, -array.nbytes % _ALIGNMENT
        self.parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8), bytes(padding)]
        self._size += array.nbytes + padding
        return {"array": [described, array.shape, offset]}


def _dtype(described: Any) -> Any:
    return _simple_dtype(described) if isinstance(described, str) else descr_to_dtype(described)


@functools.lru_cache(maxsize=256)
def _simple_dtype(described: str) -> Any:
    if described.startswith("ml_dtypes."):  # bfloat16 and its kin, which NumPy can't spell.
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), described.partition(".")[2]))
    return np.dtype(described)


_BUILDERS: dict[str, Any] = {
    "bytes": lambda array: array.tobytes(),
    "complex": lambda parts: complex(*parts),
    "dict": dict,
    "objects": lambda value: np.fromiter(value[1], object, len(value[1])).reshape(value[0]),
    "path": pathlib.Path,
    "scalar": lambda array: array[()],
    "tuple": tuple,
}
