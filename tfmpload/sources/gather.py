"""Array columns that need no `load` are copied a batch at a time, not a sample at a time."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Spec, branch_of, flatten
from tfmpload.sources.columns import Columns, columns_of


class Gatherer:
    def __init__(self, source: Any) -> None:
        self.spec: Spec = flatten(source[0])[0]
        self.columns = _in_leaf_order(source)

    @classmethod
    def of(cls, source: Any) -> Gatherer | None:
        """None unless every column is an array of numbers."""
        for column in columns_of(source):
            if type(column) not in (np.ndarray, np.memmap):
                return None
            if column.dtype.kind not in "biufc" or not column.dtype.isnative:
                return None
        return cls(source)

    @property
    def is_in_memory(self) -> bool:
        """False if reading a column may wait for a disk."""
        return not any(map(_is_mapped, self.columns))

    def fill(self, arrays: list[Array], indices: Any) -> None:
        for array, column in zip(arrays, self.columns, strict=True):
            if column.flags.c_contiguous and column.flags.aligned:
                # "clip" spares it a buffer. The indices are known to be in range.
                column.take(indices, axis=0, out=array, mode="clip")
            else:  # `take` would first copy the whole column.
                array[...] = column[indices]


def _is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = getattr(array, "base", None)
    return array is not None


def _in_leaf_order(source: Any) -> list[Array]:
    if not isinstance(source, Columns):
        return [np.asarray(source)]
    by_key = dict(zip(source.keys, source.columns, strict=True))
    _, keys, _ = branch_of(by_key if source.kind is dict else source.columns) or (None, (), ())
    return [array for key in keys for array in _in_leaf_order(by_key[key])]
