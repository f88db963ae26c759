"""Gives code that may change an item in place its own copy, so that the source stays as it is."""

from __future__ import annotations

import collections
import contextlib
import copy
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script import files
from tfmpload.script.walk import ATOMS, LONG, attributes_of
from tfmpload.sources.columns import map_columns
from tfmpload.sources.packed import FlatList, is_record_class

_COPIED_ROW_BYTES = 1 << 18
_COPIED_RESULT_BYTES = 16 << 20
_HOLDERS = (collections.UserDict, collections.UserList)


def guarded(source: Any, key_types: set[type]) -> Any:
    """`key_types` are classes whose instances the code looks up, which a copy would defeat."""
    return map_columns(source, lambda column: _guarded(column, key_types))


def _guarded(column: Any, key_types: set[type]) -> Any:
    kind = type(column)
    if isinstance(column, np.ndarray) or is_a(column, "torch", "Tensor"):
        needs_guard = column.ndim > 1 or getattr(column.dtype, "kind", "") in ("O", "V")
    elif kind in (list, tuple):
        needs_guard = not ATOMS.issuperset(map(type, column))
    elif kind is FlatList:
        needs_guard = not all(map(callable, column.codec.constants))
    else:
        # Libraries such as h5py make each item anew.
        is_python = kind.__module__ in ("collections", "tfmpload.sources.pydataset")
        is_dataset = is_a(column, "torch.utils.data", "Dataset")
        may_keep_items = (
            is_python or is_dataset or _is_xarray(column) or files.is_own(kind.__module__)
        )
        return _GuardedRows(column, key_types, are_results=True) if may_keep_items else column
    return _GuardedRows(column, key_types, are_results=False) if needs_guard else column


class _GuardedRows:
    """Small arrays are copies. A large one, of which `load` may want only a part, is read-only.

    If the items `are_results` of a `__getitem__`, a large array may be new, and so stays writable.
    """

    def __init__(self, rows: Any, key_types: set[type], *, are_results: bool) -> None:
        self._rows, self._key_types, self._are_results = rows, key_types, are_results

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        item = self._rows[index]
        try:
            return self._copy(item, None)
        except RecursionError:
            raise ValueError("The item is nested too deeply, or contains itself.") from None

    def _copy(self, item: Any, copies: dict[int, Any] | None) -> Any:
        """`copies` has the objects that have been copied, once there is one: they form cycles."""
        kind = type(item)
        if kind in ATOMS:
            return item
        if isinstance(item, np.ndarray):
            return self._array(item)
        if kind in (list, tuple) and ATOMS.issuperset(map(type, item)):  # Such as tokens.
            return kind(item)
        if copies and isinstance(item, (list, tuple, dict)) and len(item) > LONG:
            return item  # What an object refers to may be the whole data set.
        if kind in (list, tuple):
            return kind([self._copy(part, copies) for part in item])
        if kind is dict:
            return {key: self._copy(value, copies) for key, value in item.items()}
        if isinstance(item, tuple):
            parts = (self._copy(part, copies) for part in item)
            return item._make(parts) if hasattr(item, "_make") else item
        if is_a(item, "torch", "Tensor"):  # torch has no read-only.
            return item.clone()
        if isinstance(item, np.void) or _is_xarray(item):  # A view of a row.
            return item.copy()
        return self._object(item, {} if copies is None else copies)

    def _array(self, array: Any) -> Any:
        most = _COPIED_RESULT_BYTES if self._are_results else _COPIED_ROW_BYTES
        if self._are_results and (not array.flags.writeable or array.nbytes > most):
            return array
        if array.nbytes <= most:
            return (
                np.array(array)
                if type(array) is np.memmap
                else array.copy("K" if self._are_results else "C")
            )
        view = array.view()
        view.flags.writeable = False
        return view

    def _object(self, item: Any, copies: dict[int, Any]) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        if type(item) in self._key_types or not _is_mutable(item):
            return item
        try:
            own = copies[id(item)] = copy.copy(item)
        except Exception:  # It holds a handle.
            return item
        with contextlib.suppress(TypeError):  # It is frozen.
            if isinstance(item, dict):
                for key, value in dict.items(item):
                    own[key] = self._copy(value, copies)
            elif isinstance(item, (list, collections.deque)):
                for place, value in enumerate(item):
                    own[place] = self._copy(value, copies)
        # A library's own `__copy__` knows best, but that of the standard holders is shallow.
        if own is not item and (isinstance(item, _HOLDERS) or not hasattr(type(item), "__copy__")):
            for name, value in attributes_of(item):
                object.__setattr__(own, name, self._copy(value, copies))
        return own


def _is_xarray(value: Any) -> bool:
    return is_a(value, "xarray", "DataArray") or is_a(value, "xarray", "Variable")


def _is_mutable(item: Any) -> bool:
    kind = type(item)
    if is_a(item, "PIL.Image", "Image"):  # One that still has its file has not been decoded yet.
        return getattr(item, "fp", None) is None
    if kind.__module__ == "tfmpload.sources.shared" or is_a(item, "tensorflow", "Tensor"):
        return False
    # By convention, what can't be hashed is a value that can change.
    return kind.__hash__ is None or is_record_class(kind)
