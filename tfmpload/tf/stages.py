"""tf.data stages that cost less than the usual ones, for each batch and for each epoch.

The public `map` passes each call to another thread. And every new iterator runs the graph
optimizer over the functions of `map` and `flat_map`, which takes 5 to 20 ms for each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# tf.data runs a function with this attribute as it is, on the iterator's own device.
_ON_ONE_DEVICE = {"experimental_ints_on_device": True}


def inline_map(dataset: tf.data.Dataset, function: Callable[..., Any], spec: Any) -> Any:
    """`function` gets an element's tensors and returns those of `spec`, both without nesting.

    An OutOfRange error in it ends the stream.
    """
    options = {"use_inter_op_parallelism": False, "preserve_cardinality": False}
    return _stage(tf.raw_ops.MapDataset, dataset, function, spec, **options)


def slices(dataset: tf.data.Dataset) -> Any:
    """Like `unbatch`, but an aligned slice shares the memory of the whole, and keeps it alive."""

    def split(*tensors: tf.Tensor) -> tf.Tensor:
        return tf.data.experimental.to_variant(tf.data.Dataset.from_tensor_slices(tensors))

    spec = tf.nest.map_structure(
        lambda whole: tf.TensorSpec(whole.shape[1:], whole.dtype), dataset.element_spec
    )
    return _stage(tf.raw_ops.FlatMapDataset, dataset, split, spec)


def _stage(
    op: Any, dataset: tf.data.Dataset, function: Callable[..., Any], spec: Any, **options: Any
) -> Any:
    traced = tf.function(function, autograph=False, experimental_attributes=_ON_ONE_DEVICE)
    outputs = tf.nest.flatten(spec)
    with tf.device("CPU:0"):
        concrete = traced.get_concrete_function(*tf.nest.flatten(dataset.element_spec))
        variant = op(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=concrete.captured_inputs,
            f=concrete,
            output_types=[each.dtype for each in outputs],
            output_shapes=[each.shape for each in outputs],
            **options,
        )
    stage = tf.data.experimental.from_variant(variant, spec)
    stage.kept_alive = dataset, concrete  # The variant doesn't own a generator's Python side.
    return stage
