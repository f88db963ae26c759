"""Python values as what a checkpoint can hold, and back with their types. There is no pickle."""

from __future__ import annotations

import ast
import collections
import contextlib
import enum
import itertools
import math
import random
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfmpload.adapters.keras import backends
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.errors import StatusError, without_secrets
from tfmpload.script import files
from tfmpload.script.walk import LONG, attributes_of

_BACKEND = backends.current()
_PLAIN = (type(None), bool, int, float, str)
_BUILT_IN = (collections.Counter, collections.OrderedDict, collections.defaultdict, dict)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*_BUILT_IN, *_SEQUENCES, int, float)}
CONTAINERS = (dict, *_SEQUENCES)
_MUTABLE = {dict: "update", set: "update", list: "extend", collections.deque: "extend"}
_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_DEEPEST = 12
_READ_WHOLE = 16 << 20  # Of a larger array, only a sample of so many bytes is compared.


class Unsavable(Exception):
    pass


def encode(value: Any, paths: Mapping[int, str], seen: set[int], depth: int = 0) -> Any:
    """A copy. The ids of the containers and objects that it holds are added to `seen`.

    `paths` has, by their ids, the objects that a resumed script will have made by itself.
    """
    if isinstance(value, (str, Path)) and without_secrets(str(value)) != str(value):
        raise Unsavable
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Path):
        return {"kind": "path", "value": str(value)}
    if type(value) is itertools.count:  # Only its repr shows its state.
        return {"kind": "count", "value": ast.literal_eval(f"[{repr(value)[6:-1]}]")}
    if isinstance(value, bytes):
        return {"kind": "bytes", "value": np.frombuffer(value, np.uint8)}
    if isinstance(value, np.generic):
        return {"kind": "scalar", "value": value}
    # Training has changed it in place, so others may hold it too.
    into = {"into": paths[id(value)]} if id(value) in paths else {}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"kind": "array", "value": value.copy(), **into}
    if not _is_variable(value) and (array := _BACKEND.to_array(value)) is not None:
        return {"kind": "tensor", "value": array, "on_host": _BACKEND.is_on_host(value), **into}
    if id(value) in paths:
        return {"kind": "reference", "path": paths[id(value)]}
    if depth == _DEEPEST:
        raise Unsavable

    def inner(parts: Any) -> list[Any]:
        return [encode(part, paths, seen, depth + 1) for part in parts]

    found: State
    if isinstance(value, enum.Enum) and _is_own(value):
        found = {"kind": "enum", "path": class_path(type(value)), "value": value.name}
    elif type(value) is random.Random:
        found = {"kind": "Random", "items": inner([value.getstate()])}
    elif type(value) is np.random.RandomState:
        found = {"kind": "RandomState", "items": inner([value.get_state(legacy=False)])}
    elif (
        type(value) is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values()
    ):
        found = {"kind": "Generator", "items": inner([value.bit_generator.state])}
    elif isinstance(value, dict):
        found = {"kind": _name(value, _BUILT_IN), "keys": inner(value)}
        found["items"] = inner(value.values())
        if (factory := getattr(value, "default_factory", None)) is not None:
            if factory not in _KINDS.values():
                raise Unsavable
            found["factory"] = factory.__name__
    elif isinstance(value, _SEQUENCES):
        found = {"kind": _name(value, _SEQUENCES), "items": inner(value)}
        if isinstance(value, collections.deque):
            found["most"] = value.maxlen
        elif hasattr(value, "_fields") and _is_own(value):
            found["path"] = class_path(type(value))
    elif _is_own(value) and all(files.is_own(k.__module__) for k in type(value).__mro__[:-1]):
        own = dict(attributes_of(value))
        found = {"kind": "object", "path": class_path(type(value)), "keys": list(own)}
        found["items"] = inner(own.values())
    else:
        raise Unsavable
    seen.add(id(value))
    return found


def decode(saved: Any, objects: Mapping[str, Any], *, fills: bool) -> Any:
    """`objects` has the script's by their paths. Of its classes no code is run.

    Only with `fills` are the script's arrays written to.
    """
    if not isinstance(saved, dict):
        return saved
    kind: str = saved["kind"]
    value: Any = saved.get("value")
    if kind == "bytes":
        return value.tobytes()
    if kind == "scalar":
        return value
    if kind in ("path", "count"):
        return Path(value) if kind == "path" else itertools.count(*value)
    if kind in ("array", "tensor"):
        value, into = np.array(value), objects.get(saved.get("into", ""))
        if kind == "tensor":
            value = _BACKEND.from_array(value, on_host=saved["on_host"])
        return into if fills and fill(into, value) else value
    own: Any = objects.get(saved.get("path", ""))
    if "path" in saved and own is None:
        raise StatusError(f"It refers to {saved['path']}, which the script no longer reaches.")
    if kind == "reference":
        return own
    keys, items = (
        [decode(each, objects, fills=fills) for each in saved.get(key, ())]
        for key in ("keys", "items")
    )
    if kind == "enum":
        return own[value]
    if kind in ("Random", "RandomState", "Generator"):
        return _generator(kind, *items)
    if kind == "object":
        made = object.__new__(own)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(made, key, item)
        return made
    if "keys" in saved:
        pairs = dict(zip(keys, items, strict=True))
        if kind == "defaultdict":
            return collections.defaultdict(_KINDS.get(saved.get("factory", "")), pairs)
        return _KINDS[kind](pairs)
    if kind == "deque":
        return collections.deque(items, saved["most"])
    return tuple.__new__(own, items) if own else _KINDS[kind](items)


def _generator(kind: str, state: Any) -> object:
    """One that training has made, so that a resumed script doesn't have it yet."""
    if kind == "Random":
        (made := random.Random(0)).setstate(state)
        return made
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    if kind == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    (legacy := np.random.RandomState(bits)).set_state(state)
    return legacy


def class_path(kind: type) -> str:
    return f"class {kind.__qualname__}"


def fill(current: Any, value: Any) -> bool:
    """Gives `current` the content of `value`, for all who hold it. False if it can't."""
    if isinstance(current, np.ndarray) and isinstance(value, np.ndarray):
        if fits := current.flags.writeable and current.shape == value.shape:
            current[...] = value
        return fits
    for kind, add in _MUTABLE.items():
        if all(isinstance(each, kind) for each in (current, value)):
            current.clear()
            getattr(current, add)(value)
            return True
    return _BACKEND.fill(current, value)


def mark(value: Any, depth: int = 0) -> object:
    """Something small that changes with the value. An object counts by its identity."""
    if type(value) in _PLAIN or isinstance(value, (np.generic, Path, itertools.count)):
        return repr(value)
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if _is_variable(value) or isinstance(value, np.memmap):  # That is data, and may be huge.
        return id(value)
    if _is_large_tensor(value):
        return id(value), getattr(value, "_version", 0)  # A copy of it would stall each save.
    array = value if isinstance(value, np.ndarray) else _BACKEND.to_array(value)
    if array is not None and not array.dtype.hasobject:
        stride = array.nbytes // _READ_WHOLE + 1
        return array.shape, zlib.crc32((array.flat[::stride] if stride > 1 else array).tobytes())
    if isinstance(value, CONTAINERS) and depth < _DEEPEST:
        parts = value.values() if isinstance(value, dict) else value
        most = LONG * LONG if not depth else LONG
        with contextlib.suppress(RuntimeError):  # Another thread is changing it.
            sample = itertools.islice(parts, 0, None, len(value) // most + 1)
            return len(value), hash(tuple(mark(part, depth + 3) for part in sample))
    return id(value)


def _is_variable(value: Any) -> bool:
    """Its content is saved with the variables."""
    is_of_backend = isinstance(value, _BACKEND.variable_types)
    return is_of_backend and _BACKEND.variable(value, is_buffer=False) is not None


def _is_large_tensor(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not keras.ops.is_tensor(value):
        return False
    with contextlib.suppress(TypeError, ValueError):  # A graph's tensor may lack its sizes.
        return bool(math.prod(value.shape) > LONG * LONG)
    return False


def _name(value: Any, kinds: tuple[type, ...]) -> str:
    return next(kind.__name__ for kind in kinds if isinstance(value, kind))


def _is_own(value: Any) -> bool:
    return files.is_own(str(type(value).__module__))
