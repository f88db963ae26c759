"""tf.data stages that cost less than the usual ones, for each batch and for each epoch.

Every new iterator runs the graph optimizer over each function of a dataset. That takes 4 to 20 ms
for each, `from_generator` has four, and there is nothing in them to optimize.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfmpload.adapters.tf.composites import NoneSpec, encoded

# tf.data runs a function with this attribute as it is, on the iterator's own device.
_UNOPTIMIZED = "experimental_ints_on_device"
_IGNORE_STATE = 1


def generated(generator: Callable[[], Iterable[Any]], spec: Any) -> tf.data.Dataset:
    """`from_generator`, with a thread of its own for each pass.

    A call costs a third less there than on TensorFlow's shared threads, and a pass that waits
    holds up none of those.
    """

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def one_pass(_: tf.Tensor) -> Any:
        dataset = tf.data.Dataset.from_generator(generator, output_signature=spec)
        variant = tf.raw_ops.PrivateThreadPoolDataset(
            input_dataset=tf.data.experimental.to_variant(dataset), num_threads=1, **_outputs(spec)
        )
        return _wrapped(variant, dataset.element_spec, dataset)

    return tf.data.Dataset.from_tensors(0).flat_map(one_pass)


def quick_to_open(dataset: tf.data.Dataset) -> Any:
    """The same dataset, spared the optimizer. Its functions must not capture a variable.

    An epoch then opens in a fifth of the time.
    """
    if not tf.executing_eagerly():
        return dataset
    with tf.device("CPU:0"):
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_STATE,
            strip_device_assignment=True,
        )
        graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        for function in graph.library.function:
            function.attr[_UNOPTIMIZED].b = True
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return _wrapped(variant, dataset.element_spec, dataset)


def inline_map(dataset: tf.data.Dataset, function: Callable[..., Any], spec: Any) -> Any:
    """Unlike `map`, it passes no call to another thread.

    `function` gets an element's tensors and returns those of `spec`, both without nesting.
    """
    with tf.device("CPU:0"):
        concrete = _traced(lambda *parts: list(map(encoded, function(*parts))), dataset)
        variant = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=concrete.captured_inputs,
            f=concrete,
            use_inter_op_parallelism=False,
            **_outputs(spec),
        )
    return _wrapped(variant, spec, dataset, concrete)


def while_flagged(dataset: tf.data.Dataset, flag: int) -> Any:
    """`take_while` the element's tensor of this number is true. It may have the shape (1,).

    tf.data doesn't even run a function that only returns an argument.
    """
    with tf.device("CPU:0"):
        concrete = _traced(lambda *parts: parts[flag], dataset)
        variant = tf.raw_ops.TakeWhileDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=[],
            predicate=concrete,
            **_outputs(dataset.element_spec),
        )
    return _wrapped(variant, dataset.element_spec, dataset, concrete)


def _traced(function: Callable[..., Any], dataset: tf.data.Dataset) -> Any:
    traced = tf.function(function, autograph=False, experimental_attributes={_UNOPTIMIZED: True})
    return traced.get_concrete_function(*tf.nest.flatten(dataset.element_spec))


def _outputs(spec: Any) -> dict[str, list[Any]]:
    variant = tf.TensorSpec(None, tf.variant)
    present = [each for each in tf.nest.flatten(spec) if not isinstance(each, NoneSpec)]
    leaves = [each if isinstance(each, tf.TensorSpec) else variant for each in present]
    return {
        "output_types": [leaf.dtype for leaf in leaves],
        "output_shapes": [leaf.shape for leaf in leaves],
    }


def _wrapped(variant: tf.Tensor, spec: Any, *parts: Any) -> Any:
    dataset = tf.data.experimental.from_variant(variant, spec)
    dataset.kept_alive = parts  # The variant doesn't own a generator's Python side.
    return dataset
