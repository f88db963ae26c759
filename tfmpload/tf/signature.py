"""Between a tf.data signature and the contract that the loader holds its batches to."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfmpload.loader import Loader
from tfmpload.order.plan import Position
from tfmpload.samples.arrays import TEXT
from tfmpload.samples.contract import Contract
from tfmpload.samples.spec import Branch, Leaf, Node, Spec, branch_of


def inferred(loader: Loader) -> Contract:
    """Every batch is to be like the first, but for its number of rows."""
    feed, plan = loader._feed, loader._progress.plan
    known = feed.stream.contract
    if known is not None and known.declared:
        return known
    first = feed.first_spec(plan, loader._progress.start)
    is_static = plan.order.drop_remainder and not feed.recipe.items_are_batches
    shapes = []
    for _, shape in first.leaves:
        rows = (
            plan.order.batch_size if is_static and shape[:1] == (plan.order.batch_size,) else None
        )
        shapes.append(shape and (rows, *shape[1:]))
    return Contract(first.with_shapes(shapes))


def declared(loader: Loader, output_signature: Any) -> Contract:
    spec = Spec(_node(output_signature))
    if loader._feed.recipe.is_rowwise:
        for leaf in spec.leaves:
            _check_rows(loader, leaf.shape)
    return Contract(spec, declared=True)


def element_spec(contract: Contract) -> Any:
    spec = contract.batch
    return spec.build([tf.TensorSpec(shape, _tf_dtype(dtype)) for dtype, shape in spec.leaves])


def _check_rows(loader: Loader, shape: Any) -> None:
    if shape is None or shape[:1] == (None,):
        return
    plan = loader._progress.plan
    last = plan.step(plan.advance(Position(0, 0), plan.steps - 1))
    sizes = {len(plan.step(Position(0, 0)).indices), len(last.indices)}
    if not shape or sizes != {shape[0]} or loader._feed.faults.on_error == "drop":
        raise ValueError(
            f"output_signature has the shape {shape}. It describes batches, so each shape starts "
            "with None, or with batch_size if drop_remainder=True."
        )


def _node(signature: Any) -> Node:
    if isinstance(signature, tf.TensorSpec):
        dtype = TEXT if signature.dtype == tf.string else np.dtype(signature.dtype.as_numpy_dtype)
        return Leaf(
            dtype, None if signature.shape.rank is None else tuple(signature.shape.as_list())
        )
    if (branch := branch_of(signature)) is None:
        raise TypeError(
            "output_signature must be tf.TensorSpec objects, nested like a batch, "
            f"but it holds {signature!r:.100}."
        )
    kind, keys, order = branch
    return Branch(kind, keys, tuple(_node(signature[key]) for key in keys), order)


def _tf_dtype(dtype: np.dtype[Any]) -> tf.DType:
    try:
        return tf.string if dtype == TEXT else tf.as_dtype(dtype)
    except TypeError:
        raise TypeError(
            f"The samples hold {dtype}, which TensorFlow has no dtype for. Convert it in load()."
        ) from None
