"""Writes samples into the rows of a batch. This is the hot path of a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.layout import Layout, Leaf, Node

Write = Callable[[Any, int], bool]

_PYTHON_RANGES: dict[Any, tuple[type, float]] = {
    np.dtype(np.int64): (int, 2**63),
    np.dtype(np.float32): (float, 3.4e38),
    np.dtype(np.bool_): (bool, 2),
}


def quick_writer(layout: Layout, arrays: list[Array]) -> Write:
    """Returns `write(sample, row)`, which handles the plain cases and says False to the rest.

    After a False the row may be half written, and the sample has to go through `flatten`.
    """
    return _writer(layout.tree, iter(arrays))


def _writer(node: Node, arrays: Iterator[Array]) -> Write:
    if isinstance(node, Leaf):
        target = next(arrays)
        return _array_writer(target) if node.shape else _scalar_writer(target)
    kind: Any = node.kind
    size = len(node.keys)
    parts = [(key, _writer(child, arrays)) for key, child in zip(node.keys, node.children)]  # noqa: B905

    def write(value: Any, row: int) -> bool:
        if type(value) is not kind or len(value) != size:
            return False
        try:
            for key, write_part in parts:
                if not write_part(value[key], row):
                    return False
        except KeyError:
            return False
        return True

    return write


def _array_writer(target: Array) -> Write:
    dtype, shape, ndarray = target.dtype, target.shape[1:], np.ndarray
    if dtype == TEXT:
        return lambda value, row: False

    def write(value: Any, row: int) -> bool:
        if type(value) is ndarray and value.shape == shape and value.dtype == dtype:
            target[row] = value
            return True
        return False

    return write


def _scalar_writer(target: Array) -> Write:
    dtype = target.dtype
    exact = (str, bytes) if dtype == TEXT else (dtype.type,) if dtype.kind in "biufc" else ()
    python, bound = _PYTHON_RANGES.get(dtype, (None, 0))

    def write(value: Any, row: int) -> bool:
        kind = type(value)
        if kind in exact or (kind is python and -bound < value < bound):
            target[row] = value
            return True
        return False

    return write
