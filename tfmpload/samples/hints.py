"""Where a value leaves its form open, it takes the one that the first batch had in that place.

That holds for Python's whole numbers among its floats, for a batch of nothing but empty lists, and
for arrays that `Ragged` has stacked because they happened to be equally long.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfmpload.samples.arrays import Array, Inference, as_floats
from tfmpload.samples.composites import RaggedParts
from tfmpload.samples.spec import Branch, Leaf, Node, Spec, child_name

# By a leaf's name: that of its dtype, and its sizes behind the batch's. Statuses store them.
DtypeHints = dict[str, tuple[str, list[int | None]]]


def set_by(batch: Spec) -> DtypeHints:
    return {
        name: (dtype.name, list(shape[1:]))
        for name, (dtype, shape, origin) in zip(batch.names, batch.leaves, strict=True)
        if shape and dtype.kind in "biufcO" and origin is not Inference.EMPTY
        if None in shape or (origin is Inference.PYTHON and dtype == np.float32)
    }


def needs_coercion(spec: Spec, hints: DtypeHints) -> bool:
    """Whether `followed` may change a value of this spec."""
    pairs = zip(spec.names, spec.leaves, strict=True) if hints else ()
    return any(_gives_way(name, leaf, hints) for name, leaf in pairs if leaf.origin)


def followed(spec: Spec, arrays: list[Array], hints: DtypeHints) -> tuple[Spec, list[Array]]:
    if not needs_coercion(spec, hints):
        return spec, arrays
    changed: list[Array] = []
    return Spec.of(_followed(spec.tree, "", iter(arrays), changed, hints)), changed


def _gives_way(name: str, leaf: Leaf, hints: DtypeHints) -> bool:
    if leaf.origin is Inference.STACKED:
        return child_name(name, RaggedParts, 1) in hints
    if leaf.origin is Inference.PYTHON:
        return leaf.dtype == np.int64 and hints.get(name, "?")[0] == "float32"
    return leaf.origin is Inference.EMPTY and name in hints


def _followed(
    node: Node, name: str, arrays: Iterator[Array], changed: list[Array], hints: DtypeHints
) -> Node:
    if isinstance(node, Branch):
        children = [
            _followed(child, child_name(name, node.kind, key), arrays, changed, hints)
            for key, child in zip(node.keys, node.children, strict=True)
        ]
        return Branch(node.kind, node.keys, tuple(children), node.written_order)
    array = next(arrays)
    if not _gives_way(name, node, hints):
        changed.append(array)
        return node
    if node.origin is Inference.STACKED:
        rows, length, *inner = array.shape
        changed += [np.full(rows, length, np.int64), array.reshape(rows * length, *inner)]
        parts = Leaf(np.dtype(np.int64), (rows,)), Leaf(array.dtype, (None, *inner))
        return Branch(RaggedParts, (0, 1), parts)
    if node.origin is Inference.PYTHON:
        changed.append(as_floats(array))
        return node._replace(dtype=changed[-1].dtype)
    dtype, sizes = hints[name]
    inner = sizes[array.ndim - 1 :]
    changed.append(np.empty((*array.shape, *[size or 0 for size in inner]), dtype))
    return Leaf(changed[-1].dtype, (*node.shape, *inner))
