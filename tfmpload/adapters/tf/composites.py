"""Ragged and sparse tensors, put together in the graph from the parts in which they travel."""

from __future__ import annotations

from types import NoneType
from typing import Any

import tensorflow as tf

from tfmpload.samples.composites import Makers, RaggedParts, SparseParts

NoneSpec = type(tf.type_spec_from_value(None))  # TensorFlow 2.16 has no public name for it.

_DECODED_AS = {tf.uint32: tf.int32, tf.uint64: tf.int64}


def encoded(value: Any) -> Any:
    """As tf.data holds it: a composite tensor is one variant."""
    if isinstance(value, tf.SparseTensor):
        return tf.io.serialize_sparse(value, out_type=tf.variant)
    if isinstance(value, tf.RaggedTensor):
        return tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=value.nested_row_splits,
            rt_dense_values=value.flat_values,
            batched_input=False,
        )
    return value


def _ragged_spec(lengths: tf.TensorSpec, values: Any) -> tf.RaggedTensorSpec:
    shape = lengths.shape.concatenate([None]).concatenate(values.shape[1:])
    rank = getattr(values, "ragged_rank", 0) + 1
    return tf.RaggedTensorSpec(shape, values.dtype, rank, lengths.dtype)


def _sparse_spec(extent: tf.TensorSpec, *_: tf.TensorSpec) -> tf.SparseTensorSpec:
    return tf.SparseTensorSpec(extent.shape[:-1], extent.dtype)


def _ragged(lengths: tf.Tensor, values: Any) -> tf.RaggedTensor:
    splits = tf.pad(tf.cumsum(lengths), [[1, 0]])
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def _sparse(extent: tf.Tensor, indices: tf.Tensor, values: tf.Tensor) -> tf.SparseTensor:
    shape, dtype = tf.shape(extent, tf.int64)[:-1], extent.dtype
    rows = tf.repeat(tf.range(shape[0]), tf.strings.length(values) // dtype.size)
    inner = tf.reshape(_decoded(indices, tf.int64), [tf.size(rows), extent.shape.rank - 2])
    return tf.SparseTensor(tf.concat([rows[:, None], inner], 1), _decoded(values, dtype), shape)


def _decoded(rows: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    numbers = tf.io.decode_raw(tf.strings.reduce_join(rows), _DECODED_AS.get(dtype, dtype))
    return tf.bitcast(numbers, dtype) if dtype in _DECODED_AS else numbers


SPECS: Makers = {RaggedParts: _ragged_spec, SparseParts: _sparse_spec, NoneType: NoneSpec}
TENSORS: Makers = {RaggedParts: _ragged, SparseParts: _sparse}
