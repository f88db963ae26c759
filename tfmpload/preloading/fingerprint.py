"""A digest of a source and a `load`, which is the same in each run of the same script.

A pickle won't do: it holds line numbers, random class ids and sets in the order of their hashes,
and only the name of a function that can be imported.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import os
import pickle
import random
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfmpload.executor.functions import InFile
from tfmpload.preloading import code
from tfmpload.samples.arrays import Array
from tfmpload.sources.columns import columns_of

_ATOMS = {type(None), bool, int, float, complex, range, type(Ellipsis)}
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_BLOCK_BYTES = 1 << 24
_LONGEST_PATH = 4096
_DEEPEST = 40


def fingerprint(source: Any, load: Any) -> str:
    items = _Walk(watches_files=True).whole([*columns_of(source), source])
    return _joined("", [items, _Walk(watches_files=False).whole([load])]).hex()


class _Walk:
    def __init__(self, *, watches_files: bool) -> None:
        self._watches_files = watches_files
        self._seen: dict[int, tuple[Any, bytes]] = {}  # It holds the value, to keep its id taken.
        self._depth = 0
        self._put_off: list[Any] = []

    def whole(self, values: list[Any]) -> bytes:
        self._put_off = values  # It grows while it is read.
        return self._all("whole", values, True)

    def digest(self, value: Any, is_item: bool = False) -> bytes:
        """`is_item`: the value is in a list or an array, and not some object's setting."""
        kind = type(value)
        if kind in _ATOMS:
            return repr(value).encode()
        if isinstance(value, (str, os.PathLike)):
            text = value if isinstance(value, str) else os.fsdecode(value)
            is_path = text is not value or "/" in text or "." in text  # And not a label or a key.
            stamp = _stamp(text) if is_item and is_path and self._watches_files else ""
            return ascii((kind.__name__, str.__str__(text), stamp)).encode()
        if kind is tuple:
            return self._all("tuple", value, is_item)
        if id(value) not in self._seen:
            if self._depth == _DEEPEST:  # A long chain of helpers would overflow the stack.
                self._put_off.append(value)
                return b"later"
            self._seen[id(value)] = value, b"cycle"
            self._depth += 1
            self._seen[id(value)] = value, self._first_look(value, is_item)
            self._depth -= 1
        return self._seen[id(value)][1]

    def _all(self, label: str, values: Iterable[Any], is_item: bool = False) -> bytes:
        return _joined(label, (self.digest(value, is_item) for value in values))

    def _first_look(self, value: Any, is_item: bool) -> bytes:
        kind = type(value)
        if kind is list:
            return self._all("list", value, True)
        if kind is dict:
            return self._all("dict", value.items(), is_item)
        if isinstance(value, (set, frozenset)):
            return _joined("set", sorted(map(self.digest, value)))
        if kind in (bytes, bytearray, pickle.PickleBuffer):
            return _joined("bytes", [value])
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if kind is InFile:
            return self._all("file", (value.name, code.of_file(value.path)))
        if (parts := code.parts_of(value)) is not None:
            return self._all("code", parts)
        is_record = is_item and isinstance(value, (tuple, dict))
        return self._all("object", (kind, *_state(value)), is_record)

    def _array(self, array: Array) -> bytes:
        label = f"{array.dtype}{array.shape}"
        if array.dtype.hasobject or array.dtype.kind == "U":
            return self._all(label, array.ravel().tolist(), True)
        return _joined(label, _blocks(np.atleast_1d(array)))


def _state(value: Any) -> tuple[Any, ...]:
    """What pickle would save of an object, but for those of which that differs in each run."""
    if any(value is generator for generator in _GLOBAL_GENERATORS):
        return ()
    if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.HLObject) and value:
        return value.name, value.file.filename, _stamp(value.file.filename)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    if (keras := sys.modules.get("keras")) and isinstance(value, keras.layers.Layer):
        return tuple(value.get_weights())
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    except Exception:  # A lock, an open file, or an object that refuses to be pickled.
        return (getattr(value, "__dict__", None),)
    if isinstance(reduced, str):
        return (reduced,)
    return tuple(list(part) if isinstance(part, Iterator) else part for part in reduced)


def _stamp(path: str) -> str:
    """The size and time of the file that a string names, if it names one."""
    if len(path) < _LONGEST_PATH:
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return f"{status.st_size} {status.st_mtime_ns}"
    return ""


def _blocks(array: Array) -> Iterator[Any]:
    """The bytes of an array, without a copy of all of it."""
    rows = max(1, _BLOCK_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array) if array.nbytes else 0, rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8)


def _joined(label: str, parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256(label.encode())
    for part in parts:
        data = part.raw() if isinstance(part, pickle.PickleBuffer) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.digest()
