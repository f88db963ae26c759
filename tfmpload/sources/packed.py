"""Long lists as two arrays, which all workers can share.

Python objects can't be shared: merely reading one writes to its reference count.
"""

from __future__ import annotations

import pathlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfmpload.sources.columns import PandasObjects

_WORTH_PACKING = 10_000
_CHUNK = 1 << 16
_PATHS = {pathlib.PosixPath, pathlib.PurePosixPath}
_ATOMS = {str, bytes, int, float, bool, type(None), *_PATHS}


class Packed:
    def __init__(
        self, items: Sequence[Any], encode: Callable[[Any], bytes], decode: Callable[[bytes], Any]
    ) -> None:
        data = bytearray()
        bounds = np.zeros(len(items) + 1, np.int64)
        for start in range(0, len(items), _CHUNK):
            parts = list(map(encode, items[start : start + _CHUNK]))
            bounds[start + 1 : start + 1 + len(parts)] = list(map(len, parts))
            data += b"".join(parts)
        self._data = np.frombuffer(data, np.uint8)
        self._bounds = np.cumsum(bounds, out=bounds)
        self._decode = decode

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Any:
        return self._decode(self._data[self._bounds[index] : self._bounds[index + 1]].tobytes())


def packed(column: Any) -> Any:
    """A long list of strings, paths, numbers or flat records of them, packed; else as it is."""
    is_list = type(column) in (list, tuple) or (
        type(column) in (np.ndarray, PandasObjects) and column.dtype == object and column.ndim == 1
    )
    if not is_list or len(column) < _WORTH_PACKING:
        return column
    kinds = set(map(type, column))
    if kinds == {str}:
        return Packed(column, _encode_text, _decode_text)
    if kinds == {pathlib.PosixPath}:
        return Packed(column, _encode_text, _decode_path)
    if kinds <= _ATOMS or all(map(_is_record, column)):
        return Packed(column, pickle.dumps, pickle.loads)
    return column


def _is_record(item: Any) -> bool:
    if type(item) is dict:
        return _ATOMS.issuperset(map(type, (*item, *item.values())))
    return type(item) in (tuple, list) and _ATOMS.issuperset(map(type, item))


def _encode_text(text: Any) -> bytes:
    return str(text).encode("utf-8", "surrogatepass")


def _decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _decode_path(data: bytes) -> pathlib.Path:
    return pathlib.Path(_decode_text(data))
