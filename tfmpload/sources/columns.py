"""Turns what the user has into something with `len()` and `[i]`."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.errors import shown
from tfmpload.sources.arrays import by_rows, check_first_dimension, check_names, has_len, is_foreign

SHRUNK = "A source must keep its items while it is read. Pass a copy, or make a new loader."


class Composite(ABC):
    """A source that is made of others."""

    columns: list[Any]

    @abstractmethod
    def with_columns(self, columns: list[Any]) -> Composite: ...


class Wrapper:
    """A source that makes an item from each of another's. Errors and statuses go by that one."""

    source: Any


class Columns(Composite):
    """A tuple or dict of equally long sources, whose items are tuples or dicts."""

    def __init__(self, kind: type, keys: Sequence[Any], columns: Sequence[Any]) -> None:
        self.kind, self.keys, self.columns = kind, list(keys), list(columns)

    def with_columns(self, columns: list[Any]) -> Columns:
        return Columns(self.kind, self.keys, columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        values = [column[index] for column in self.columns]
        if self.kind is tuple:
            return tuple(values)
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return self.kind(*values)


class PandasObjects(np.ndarray[Any, Any]):
    """The strings or other objects of a pandas column, which `names_digest` has to tell apart."""


_PLAIN = (list, tuple, range, np.ndarray, PandasObjects)


def as_source(source: Any) -> Any:
    """Checks a source, and wraps it where `[i]` alone would not give its i-th item."""
    if isinstance(source, (str, bytes, os.PathLike)):
        raise TypeError(
            f"source must be a collection of items, not the {type(source).__name__} "
            f"{shown(source)}. For a folder, pass the sorted list of its files."
        )
    if is_a(source, "polars", "LazyFrame"):
        raise TypeError("source is a lazy frame, whose rows are not known yet. Pass its collect().")
    if not is_sized(source):
        raise TypeError(
            f"source must have len() and [i], and this {type(source).__name__} doesn't. "
            "Pass list(source), or a list of keys such as paths and a load function for them. "
            "A loader also takes a function that returns it, as a stream."
        )
    source = _adapted(source, "source")
    if len(source) == 0:
        raise ValueError("source is empty. Check the path or the filter that made it.")
    return source


def is_sized(source: Any) -> bool:
    return _is_indexable(source) and not is_a(source, "torch.utils.data", "IterableDataset")


def map_columns(source: Any, change: Callable[[Any], Any]) -> Any:
    """The source with `change` applied to each of its columns, or to itself if it has none."""
    if isinstance(source, Composite):
        return source.with_columns([map_columns(column, change) for column in source.columns])
    return change(source)


def unwrapped(source: Any) -> Any:
    return map_columns(source, lambda c: unwrapped(c.source) if isinstance(c, Wrapper) else c)


def columns_of(source: Any) -> list[Any]:
    if isinstance(source, Columns):
        return [inner for column in source.columns for inner in columns_of(column)]
    return [source]


def shortest_length(source: Any) -> int:
    if isinstance(source, Columns):
        return min(map(shortest_length, source.columns))
    return len(source)


def is_plain(source: Any) -> bool:
    """Whether `source[i]` runs none of the user's code, so that the parent may look at it."""
    return all(type(column) in _PLAIN for column in columns_of(source))


def _is_indexable(value: Any) -> bool:
    if is_a(value, "h5py", "HLObject") and not value.id.valid:
        raise ValueError("source is part of a closed HDF5 file. Keep it open while you load.")
    if isinstance(value, (str, bytes, bytearray)):
        return False
    return (hasattr(type(value), "__getitem__") and has_len(value)) or is_foreign(value)


def _adapted(source: Any, name: str) -> Any:
    if is_a(source, "datasets", "DatasetDict"):
        raise TypeError(f"{name} holds the splits {list(source)}. Pass one of them.")
    if is_a(source, "xarray", "Dataset"):
        check_first_dimension(source, name)
    if isinstance(source, Mapping):
        return _columns(dict, dict(source), name)
    if isinstance(source, tuple) and any(map(_is_indexable, source)):
        kind = type(source) if hasattr(source, "_fields") else tuple
        return _columns(kind, dict(enumerate(source)), name)
    if any(is_a(source, "tensorflow", kind) for kind in ("Tensor", "Variable", "RaggedTensor")):
        return source.numpy()  # As a tensor, it would make every worker import TensorFlow.
    if type(source) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None):
        return _columns(tuple, dict(enumerate(source.tensors)), name)
    if is_a(source, "pandas", "DataFrame"):
        check_names(list(source.columns), name)
        # Column by column: a row of pandas' own has one dtype, which turns integers into floats.
        return _columns(dict, dict(source.items()), name)
    if is_a(source, "pandas", "Series"):
        return _by_position(source)
    return by_rows(source, name)


def _by_position(series: Any) -> Any:
    """A NumPy array where that changes no value: workers share it, and don't import pandas."""
    dtype = series.dtype
    is_numpy_or_text = isinstance(dtype, np.dtype) or dtype.type is str
    if dtype.kind in "mM" or (not is_numpy_or_text and series.hasnans):
        return series.array
    values = series.to_numpy(getattr(dtype, "numpy_dtype", None) if dtype.kind in "biuf" else None)
    return values.view(PandasObjects) if values.dtype == object else values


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
