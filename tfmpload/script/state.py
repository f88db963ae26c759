"""Reads the values that the user's objects hold, to tell whether a call has changed them."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import numbers
import operator
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script import files
from tfmpload.script.walk import ATOMS, LONG, Reach, Visit, attributes_of, closure_of, codes_in

MISSING: Any = object()

_SEQUENCES = (list, collections.deque)
_CODE = (type, types.FunctionType, types.ModuleType)


class StateWatch:
    """The values that the roots reach, as they are now."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._before = [
            (visit, entries_of(visit.value), mark_of(visit.value))
            for visit in Reach(roots).visits
            if not _is_ours(visit)
        ]

    def moved(self, *, only_counters: bool = False, with_growth: bool = True) -> list[str]:
        """The paths of those that have changed, and of iterators, which may have.

        A value that is set for the first time, such as a handle, counts only if it is a number.
        """
        paths = []
        for (value, path, _), before, mark in self._before:
            now = mark_of(value)
            if _is_iterator(value):
                has_moved = mark is None or now != mark
            else:
                is_ignored = only_counters or (not with_growth and _has_grown(value, before))
                has_moved = now != mark and not is_ignored
            if has_moved:
                paths.append(path)
            for key, new in entries_of(value).items():
                old = before.get(key, MISSING)
                if is_same(old, new) or (old is MISSING and type(value) in _SEQUENCES):
                    continue
                is_counter = issubclass(type(new), numbers.Number) or _is_iterator(new)
                if is_counter or not (only_counters or old is None or old is MISSING):
                    paths.append(f"{path}.{key}")
        return paths

    def has_changed(self) -> bool:
        """Whether any value is known to be another."""
        return any(
            mark_of(value) != mark
            or (now := entries_of(value)).keys() != before.keys()
            or not all(is_same(old, now[key]) for key, old in before.items())
            for (value, _, _), before, mark in self._before
        )


def _has_grown(container: Any, before: dict[Any, Any]) -> bool:
    return type(container) in (*_SEQUENCES, dict, set) and len(container) > len(before)


def _is_ours(visit: Visit) -> bool:
    """One of tfmpload's own objects, or a container of one."""
    module = str(type(visit.value).__module__)
    if visit.holder is not None and files.is_standard(module) and not is_code(visit.value):
        return _is_ours(visit.holder)
    return module.startswith("tfmpload.")


def _is_iterator(value: Any) -> bool:
    """By its type, as `isinstance` would run a proxy's code."""
    return issubclass(type(value), Iterator)


def is_code(value: Any) -> bool:
    return issubclass(type(value), _CODE)


def entries_of(holder: Any) -> dict[Any, Any]:
    """A small container's members, an object's attributes, or a function's outer variables."""
    try:
        return _entries_of(holder)
    except Exception:  # Another thread is changing it, or its class hides its attributes.
        return {}


def _entries_of(holder: Any) -> dict[Any, Any]:
    kind = type(holder)
    if kind is types.FunctionType:
        return _variables_of(holder)
    if issubclass(kind, (type, types.ModuleType)):
        module = holder.__module__ if issubclass(kind, type) else holder.__name__
        names = vars(holder) if isinstance(module, str) and files.is_own(module) else {}
        return {name: value for name, value in list(names.items()) if name[:2] != "__"}
    if kind in _SEQUENCES:
        return dict(enumerate(list(holder))) if len(holder) <= LONG else {}
    if issubclass(kind, dict) and dict.__len__(holder) <= LONG:
        return {key: value for key, value in list(dict.items(holder)) if type(key) in ATOMS}
    return dict(attributes_of(holder))


def set_entry(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, (list, dict, collections.deque)):
        holder[key] = value
    else:
        object.__setattr__(holder, key, value)


def mark_of(value: Any) -> object:
    """A checksum, position or length: a cheap sign of a change that `entries_of` can't show."""
    with contextlib.suppress(Exception):  # As from a closed file.
        if is_a(value, "torch", "Tensor") and value.numel() <= LONG:
            value = value.detach().cpu().numpy()
        if isinstance(value, np.ndarray):
            return zlib.crc32(value.tobytes()) if value.size <= LONG else None
        if isinstance(value, io.IOBase):
            return value.tell() if value.readable() else 0
        if type(value) is itertools.count:
            return repr(value)
        if isinstance(value, Iterator):
            return operator.length_hint(value) or None
        if isinstance(value, (list, dict, set, collections.deque)):
            return len(value)
    return None


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)


def _variables_of(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    if not files.is_own(scope.get("__name__", "")):
        return {}
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    found: dict[str, Any] = {name: scope[name] for name in names if name in scope}
    return {**found, **vars(function), **dict(closure_of(function))}
