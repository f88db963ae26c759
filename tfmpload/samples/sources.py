"""Turns what the user has into something with `len()` and `[i]`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfmpload.samples.arrays import Array

_COPIED_ROW_BYTES = 1 << 18


class Columns:
    """A tuple or dict of equally long sources, whose items are tuples or dicts."""

    def __init__(self, kind: type, keys: Sequence[Any], columns: Sequence[Any]) -> None:
        self.kind, self.keys, self.columns = kind, list(keys), list(columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        values = [column[index] for column in self.columns]
        if self.kind is tuple:
            return tuple(values)
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return self.kind(*values)


class GuardedRows:
    """An array's rows for code that may change them in place, which must not change the source.

    Small rows are copies. Large ones, of which `load` may want only a part, are read-only.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self._copies = array[0].nbytes <= _COPIED_ROW_BYTES

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Any:
        row = self.array[index]
        if self._copies:
            return np.array(row) if type(row) is np.memmap else row.copy()
        row.flags.writeable = False
        return row


def as_source(source: Any) -> Any:
    """Checks a source, and wraps it where `[i]` alone would not give its i-th item."""
    if isinstance(source, (str, bytes, os.PathLike)):
        raise TypeError(
            f"source must be a collection of items, not the {type(source).__name__} "
            f"{source!r:.80}. For a folder, pass the sorted list of its files."
        )
    if not _is_indexable(source):
        raise TypeError(
            f"source must have len() and [i], and this {type(source).__name__} doesn't. "
            "Pass list(source), or a list of keys such as paths and a load function for them."
        )
    source = _adapted(source, "source")
    if len(source) == 0:
        raise ValueError("source is empty. Check the path or the filter that made it.")
    return source


def map_columns(source: Any, change: Callable[[Any], Any]) -> Any:
    """The source with `change` applied to each of its columns, or to itself if it has none."""
    if isinstance(source, Columns):
        changed = [map_columns(column, change) for column in source.columns]
        return Columns(source.kind, source.keys, changed)
    return change(source)


def columns_of(source: Any) -> list[Any]:
    if isinstance(source, Columns):
        return [inner for column in source.columns for inner in columns_of(column)]
    return [source]


def guarded(column: Any) -> Any:
    return GuardedRows(column) if isinstance(column, np.ndarray) and column.ndim > 1 else column


def is_plain(source: Any) -> bool:
    """Whether `source[i]` runs none of the user's code, so that the parent may look at it."""
    plain = (list, tuple, range, np.ndarray)
    return all(type(column) in plain for column in columns_of(source))


def _is_indexable(value: Any) -> bool:
    if isinstance(value, (str, bytes, bytearray)) or not hasattr(type(value), "__getitem__"):
        return False
    try:
        len(value)
    except TypeError:
        return False
    return True


def _adapted(source: Any, name: str) -> Any:
    if isinstance(source, Mapping):
        return _columns(dict, dict(source), name)
    if isinstance(source, tuple) and any(map(_is_indexable, source)):
        kind = type(source) if hasattr(source, "_fields") else tuple
        return _columns(kind, dict(enumerate(source)), name)
    if (tf := sys.modules.get("tensorflow")) and isinstance(source, tf.Tensor):
        return source.numpy()  # As a tensor, it would make every worker import TensorFlow.
    return source


def _columns(kind: type, given: dict[Any, Any], name: str) -> Any:
    for key, column in given.items():
        if not _is_indexable(column):
            raise TypeError(
                f"{name}[{key!r}] is a {type(column).__name__}, not a column with len() and [i]. "
                "A tuple or dict is read as columns; pass a list for a collection of items."
            )
    columns = {key: _adapted(column, f"{name}[{key!r}]") for key, column in given.items()}
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The columns of {name} must be equally long, but their lengths are {lengths}. "
            "A tuple or dict is read as columns; pass a list for a collection of items."
        )
    return Columns(kind, list(columns), list(columns.values())) if columns else []
