"""Between a tf.data signature and the spec that the loader holds its batches to."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfmpload.samples.arrays import TEXT
from tfmpload.samples.spec import Branch, Leaf, Node, Spec, branch_of


def declared(output_signature: Any) -> Spec:
    return Spec(_node(output_signature))


def leaf_specs(spec: Spec) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, _tf_dtype(dtype)) for dtype, shape in spec.leaves]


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
