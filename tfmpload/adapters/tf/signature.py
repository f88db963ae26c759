"""Between a tf.data signature and the spec that the loader holds its batches to."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfmpload.adapters.tf import composites
from tfmpload.samples.arrays import TEXT
from tfmpload.samples.composites import RaggedParts, SparseParts
from tfmpload.samples.spec import ABSENT, Branch, Leaf, Node, Spec, branch_of


def declared(output_signature: Any) -> Spec:
    return Spec(_node(output_signature))


def leaf_specs(spec: Spec) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, _tf_dtype(dtype)) for dtype, shape, _ in spec.leaves]


def element_spec(spec: Spec) -> Any:
    return spec.build(leaf_specs(spec), composites.SPECS)


def _node(signature: Any) -> Node:
    if signature is None or isinstance(signature, composites.NoneSpec):
        return ABSENT
    if isinstance(signature, tf.TensorSpec):
        return _leaf(signature.dtype, signature.shape)
    if isinstance(signature, (tf.RaggedTensorSpec, tf.SparseTensorSpec)):
        if not signature.shape.rank:
            raise TypeError(f"output_signature has {signature}. Give it a shape.")
        return _composite(signature, signature.shape)
    if (branch := branch_of(signature)) is None:
        raise TypeError(
            "output_signature must be tf.TensorSpec objects, or ragged or sparse ones, nested like "
            f"a batch, but it holds {signature!r:.100}."
        )
    kind, keys, order = branch
    return Branch(kind, keys, tuple(_node(signature[key]) for key in keys), order)


def _composite(signature: Any, shape: tf.TensorShape) -> Node:
    if isinstance(signature, tf.SparseTensorSpec):
        rows = _leaf(tf.string, shape[:1])
        extent = _leaf(signature.dtype, shape.concatenate([0]))
        return Branch(SparseParts, (0, 1, 2), (extent, rows, rows))
    rank = signature.ragged_rank
    node: Node = _leaf(signature.dtype, tf.TensorShape([None]).concatenate(shape[rank + 1 :]))
    for level in reversed(range(rank)):
        lengths = _leaf(signature.row_splits_dtype, tf.TensorShape([None]) if level else shape[:1])
        node = Branch(RaggedParts, (0, 1), (lengths, node))
    return node


def _leaf(dtype: tf.DType, shape: tf.TensorShape) -> Leaf:
    own = TEXT if dtype == tf.string else np.dtype(dtype.as_numpy_dtype)
    return Leaf(own, None if shape.rank is None else tuple(shape.as_list()))


def _tf_dtype(dtype: np.dtype[Any]) -> tf.DType:
    try:
        return tf.string if dtype == TEXT else tf.as_dtype(dtype)
    except TypeError:
        raise TypeError(
            f"The samples hold {dtype}, which TensorFlow has no dtype for. Convert it in load()."
        ) from None
