"""Takes groups into TensorFlow, and there turns them into single batches.

A call of the generator holds up the model several times as long as the delivery of a ready batch.
So each call brings as many batches as are ready.

Most leaves cross stacked. A leaf whose shape changes from batch to batch crosses flat, in the
cells of its table, together with each batch's size and shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfmpload.adapters.tf import composites, signature, stages, text
from tfmpload.adapters.tf.counter import StampCounter
from tfmpload.chunks.layout import SMALL_BYTES
from tfmpload.cursor.port import Delivery, Port
from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.spec import Leaf, Shapes, Spec

Element = tuple[Array, ...]  # Stamps, flags, each leaf, and then each flat leaf's size and shape.

# TensorFlow 2.16 crashes when it unbatches a tensor without elements; 2.22 doesn't.
_UNBATCHES_EMPTY = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


class Crossing:
    def __init__(self, port: Port, spec: Spec, counter: StampCounter) -> None:
        self._spec, self._counter = spec, counter
        self._specs = signature.leaf_specs(spec)
        leaves = enumerate(zip(spec.leaves, spec.are_ragged, strict=True))
        self._flat = [n for n, (leaf, is_ragged) in leaves if _is_flat(leaf, is_ragged, port)]
        self._stacked = [n for n in range(len(spec.leaves)) if n not in self._flat]
        # A small batch is copied out of its group, so that who keeps it keeps no more.
        is_small = (nbytes := port.batch_bytes) is not None and nbytes <= SMALL_BYTES
        self._copies = is_small and all(_is_common(leaf.dtype) for leaf in spec.leaves)

    def elements(self, delivery: Delivery) -> Iterator[Element]:
        """The group as the generator yields it. It is cut where a stacked leaf changes shape."""
        group, start = delivery.group, 0
        before = delivery.end - len(group.shapes)
        for count in self._stretches(group.shapes):
            stop = start + count
            counts = range(before + start + 1, before + stop + 1)
            tables = [table[start:stop] for table in group.tables]
            arrays = self._arrays(tables, group.shapes[start:stop])
            yield *self._counter.labels(delivery, counts), *arrays
            start = stop

    def dataset(self, generator: Callable[[], Iterator[Element]]) -> tf.data.Dataset:
        """The batches of the generator's elements. Large ones share their group's memory."""
        groups = stages.generated(generator, self._element_spec())
        singles = groups.unbatch() if self._copies else groups.rebatch(1)
        current = stages.quick_to_open(stages.while_flagged(singles, flag=1))
        return stages.inline_map(current, self._deliver, signature.element_spec(self._spec))

    def _stretches(self, shapes: list[Shapes]) -> list[int]:
        if shapes.count(shapes[0]) == len(shapes):
            return [len(shapes)]
        stretches = itertools.groupby(shapes, lambda each: [each[n] for n in self._stacked])
        return [len(list(stretch)) for _, stretch in stretches]

    def _arrays(self, tables: list[Array], shapes: list[Shapes]) -> list[Array]:
        arrays = list(tables)
        for leaf in self._stacked:
            shape = shapes[0][leaf]
            arrays[leaf] = tables[leaf][:, : math.prod(shape)].reshape(len(shapes), *shape)
        for leaf in self._flat:
            own = np.array([each[leaf] for each in shapes], np.int64)
            arrays += [own.prod(1, keepdims=True), own]
            if not tables[leaf].size:
                dtype = tables[leaf].dtype
                arrays[leaf] = np.full((len(shapes), 1), b"" if dtype == TEXT else 0, dtype)
        return [text.encoded(array) if array.dtype == TEXT else array for array in arrays]

    def _element_spec(self) -> tuple[tf.TensorSpec, ...]:
        specs = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.bool)]
        for leaf, spec in enumerate(self._specs):
            shape = tf.TensorShape([None]) if leaf in self._flat else spec.shape
            specs.append(tf.TensorSpec(tf.TensorShape([None]).concatenate(shape), spec.dtype))
        for leaf in self._flat:
            specs += [tf.TensorSpec([None, n], tf.int64) for n in (1, self._specs[leaf].shape.rank)]
        return tuple(specs)

    def _deliver(self, *parts: tf.Tensor) -> Any:
        """Traced once. Gives one batch's tensors, in the order in which `tf.nest` has them."""
        stamp, _, *tensors = parts if self._copies else (tf.squeeze(part, 0) for part in parts)
        self._counter.record(stamp)
        leaves, sizes = tensors[: len(self._specs)], iter(tensors[len(self._specs) :])
        for leaf, size, shape in zip(self._flat, sizes, sizes, strict=False):
            leaves[leaf] = tf.reshape(tf.slice(leaves[leaf], tf.zeros(1, tf.int64), size), shape)
        batch = self._spec.build(leaves, composites.TENSORS)
        return [each for each in tf.nest.flatten(batch) if each is not None]


def _is_flat(leaf: Leaf, is_ragged: bool, port: Port) -> bool:
    if not leaf.shape or not _is_common(leaf.dtype):
        return False
    may_be_empty = port.may_have_no_rows or 0 in leaf.shape
    return is_ragged or None in leaf.shape[1:] or (may_be_empty and not _UNBATCHES_EMPTY)


def _is_common(dtype: np.dtype[Any]) -> bool:
    """TensorFlow can't unbatch or slice the newer dtypes of `ml_dtypes`, such as float8."""
    return dtype.type.__module__ != "ml_dtypes" or dtype.name == "bfloat16"
