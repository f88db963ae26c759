"""Pickles a stream's items. A class of the script's goes by a name, as every worker has it."""

from __future__ import annotations

import collections
import io
import pickle
import types
import weakref
from collections.abc import Mapping
from typing import Any

import cloudpickle

from tfmpload.script.walk import Reach, is_importable

_by_name = weakref.WeakValueDictionary[str, Any]()


def names_of_code(job: str, parts: Mapping[str, Any]) -> dict[int, str]:
    """Names the classes and functions that pickle can't find, and returns the names by their ids.

    `job` keeps several jobs of one process apart.
    """
    names, uses = dict[int, str](), collections.Counter[str]()
    for value, _, _ in Reach(parts).visits:
        if issubclass(type(value), (type, types.FunctionType)) and not is_importable(value):
            uses[value.__qualname__] += 1
            names[id(value)] = name = f"{job} {value.__qualname__} {uses[value.__qualname__]}"
            _by_name[name] = value
    return names


class ItemPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For one thread."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names, self._file = names, io.BytesIO()
        self._is_needed = False
        super().__init__(self._file, 5)

    def dumps(self, item: Any) -> bytes:
        if not self._is_needed:
            try:
                return pickle.dumps(item, 5)
            except (pickle.PicklingError, AttributeError):
                self._is_needed = True
        self._file.seek(0)
        self._file.truncate()
        try:
            self.dump(item)
        finally:
            self.clear_memo()
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if (name := self._names.get(id(value))) is not None and _by_name.get(name) is value:
            return _named, (name,)
        return super().reducer_override(value)


def _named(name: str) -> Any:
    return _by_name[name]
