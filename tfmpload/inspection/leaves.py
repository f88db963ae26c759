"""What is known of one leaf over many samples. Workers gather it, and the parent adds it up."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.composites import SparseParts
from tfmpload.samples.spec import Leaf, Node, Spec

MOST_LEAVES = 200  # Lists of unequal length may count as ever more of them.

_MOST_SHAPES = 1000
_FEW_LABELS, _FEW_VALUES = 1000, 32  # For one integer or text in each sample, and for the rest.
_LONGEST_LABEL = 100


class LeafSummary(NamedTuple):
    """An entry of a report's `leaves`."""

    dtype: str  # The commonest.
    shapes: dict[Any, int]  # The samples with each. None stands for all beyond the first thousand.
    min: Any  # Of the finite values. None if there are none, as for text.
    max: Any
    counts: dict[Any, int] | None  # How often each value occurs, if there are few.


class LeafTally:
    def __init__(self, *, counts_values: bool = True) -> None:
        self.dtypes, self.shapes = Counter[str](), Counter[Any]()
        self.range: tuple[Any, Any] | None = None
        self.counts = Counter[Any]() if counts_values else None
        self._most_values = _FEW_VALUES

    def add(self, values: Array, shapes: list[Any]) -> bool:
        """Takes the flat values of samples with these shapes. Returns whether all are finite."""
        self.dtypes["string" if values.dtype == TEXT else values.dtype.name] += len(shapes)
        self.shapes.update(shapes)
        values, is_finite = _as_standard(values), True
        if values.size and values.dtype.kind in "biuf":
            low, high = values.min(), values.max()  # Any NaN or infinity shows in these.
            if not (is_finite := bool(np.isfinite(low) and np.isfinite(high))):
                values = values[np.isfinite(values)]
                low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
            self._widen((low.item(), high.item()) if values.size else None)
        elif values.dtype.kind == "c":
            is_finite, self.counts = all_finite(values), None
        if self.counts is not None and values.size:
            is_label = values.size == len(shapes) and values.dtype.kind != "f"
            self._count(_counted(values), _FEW_LABELS if is_label else _FEW_VALUES)
        return is_finite

    def merge(self, other: LeafTally) -> None:
        self.dtypes.update(other.dtypes)
        for shape, count in other.shapes.items():
            has_room = shape in self.shapes or len(self.shapes) < _MOST_SHAPES
            self.shapes[shape if has_room else None] += count
        self._widen(other.range)
        self._count(other.counts, other._most_values)

    def summary(self) -> LeafSummary:
        counts = self.counts and dict(sorted(self.counts.items(), key=_by_value))
        dtype, shapes = self.dtypes.most_common(1)[0][0], dict(self.shapes.most_common())
        low, high = self.range or (None, None)
        return LeafSummary(dtype, shapes, low, high, counts or None)

    def _widen(self, other: tuple[Any, Any] | None) -> None:
        if other is not None:
            low, high = self.range or other
            self.range = min(low, other[0]), max(high, other[1])

    def _count(self, counts: dict[Any, int] | None, most: int) -> None:
        self._most_values = max(self._most_values, most)
        if counts is not None and self.counts is not None:
            self.counts.update(counts)
        if counts is None or len(self.counts or ()) > self._most_values:
            self.counts = None


def with_sparse_entries(spec: Spec, arrays: list[Array]) -> list[Array]:
    """A sparse array's indices and values travel as bytes. This gives them as numbers."""
    arrays = list(arrays)
    for first in _sparse_starts(spec):
        for leaf, dtype in ((first + 1, np.dtype(np.int64)), (first + 2, arrays[first].dtype)):
            if dtype != TEXT:
                arrays[leaf] = np.frombuffer(b"".join(arrays[leaf].ravel().tolist()), dtype)
    return arrays


@functools.lru_cache(maxsize=1024)
def _sparse_starts(spec: Spec) -> list[int]:
    def marks(node: Node) -> Iterator[bool]:
        if isinstance(node, Leaf) or node.kind is SparseParts:
            yield from [False] if isinstance(node, Leaf) else [True, False, False]
        else:
            yield from (mark for child in node.children for mark in marks(child))

    return [number for number, is_start in enumerate(marks(spec.tree)) if is_start]


def all_finite(values: Array) -> bool:
    values = _as_standard(values)
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())


def _as_standard(values: Array) -> Array:
    """NumPy doesn't take bfloat16 and its like for numbers."""
    return values.astype(np.float32) if values.dtype.type.__module__ == "ml_dtypes" else values


def _counted(values: Array) -> dict[Any, int] | None:
    """None if there are too many."""
    if values.dtype == TEXT:
        texts = values.tolist()
        return Counter(texts) if max(map(len, texts)) <= _LONGEST_LABEL else None
    if values.dtype in (np.uint8, np.bool_):  # Masks, for which sorting would be slow.
        counts = np.bincount(values.view(np.uint8))
        found, counts = np.flatnonzero(counts).astype(values.dtype), counts[counts > 0]
    else:
        found, counts = np.unique(values, return_counts=True)
    is_few = len(found) <= _FEW_LABELS
    return dict(zip(found.tolist(), counts.tolist(), strict=True)) if is_few else None


def _by_value(pair: tuple[Any, int]) -> tuple[str, Any]:
    return type(pair[0]).__name__ if isinstance(pair[0], (str, bytes)) else "", pair[0]
