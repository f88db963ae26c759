"""Small batches cross into TensorFlow several at a time, because a crossing costs more than one.

Python then no longer sees each batch being handed over. So each carries a stamp with the position
that follows it, which TensorFlow writes to a variable as the batch leaves the group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfmpload.loader import Loader
from tfmpload.order.plan import Position
from tfmpload.samples.contract import Contract

try:  # The public `map` passes each call to another thread, which costs what groups save.
    from tensorflow.python.data.ops.map_op import _MapDataset
except ImportError:
    _MapDataset = None

# TensorFlow 2.16 crashes when it unbatches a tensor without elements; 2.22 doesn't.
_UNBATCHES_EMPTY = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)
_MOST_BATCH_BYTES = 1 << 19
_MOST_GROUP_BYTES = 8 << 20
_MOST_BATCHES = 256
_POSITION_BITS = 48  # The bits above them tell one seek from the next.
_NONE = -1
_LIMIT = 2**63 - 1


def group_size(loader: Loader, contract: Contract) -> int:
    """The most batches that should cross at once; 1 if they are large or vary in shape."""
    feed, first = loader._feed, loader._feed.stream.first
    if (
        not contract.batch.leaves
        or _MapDataset is None
        or (feed.workers.count == 0 and feed.gatherer is None)
    ):
        return 1
    may_be_empty = not feed.recipe.is_rowwise or loader._progress.plan.order.shard_count > 1
    nbytes = 1
    for number, (dtype, shape) in enumerate(contract.batch.leaves):
        if shape is None or None in shape[1:] or (first is None and not feed.recipe.is_rowwise):
            return 1
        if (may_be_empty or 0 in shape) and not _UNBATCHES_EMPTY:
            return 1
        rows = loader._progress.plan.order.batch_size
        if first is not None and not feed.recipe.is_rowwise:
            rows = max(rows, *first.leaves[number].shape[:1], 1)
        nbytes += rows * math.prod(shape[1:]) * dtype.itemsize
    return min(_MOST_BATCHES, _MOST_GROUP_BYTES // nbytes) if nbytes <= _MOST_BATCH_BYTES else 1


class Stamps:
    """The `Witness` of a loader's batches leaving their groups."""

    def __init__(self, epoch_length: int) -> None:
        self._epoch_length = epoch_length
        self._generation = self._first_epoch = 0
        # On a thread of its own, out of reach of a distribution strategy's scope.
        with ThreadPoolExecutor(1) as thread:
            self._latest, self._era, *self._counters = thread.map(_variable, (_NONE, 0, 0, _LIMIT))

    def restart(self, generation: int, epoch: int) -> None:
        self._generation, self._first_epoch = generation, epoch
        _assign(self._era, self._era_of(generation))
        self.forget()

    def forget(self) -> None:
        _assign(self._latest, _NONE)

    def latest(self) -> Position | None:
        with tf.init_scope():
            stamp = int(self._latest.numpy())
        if stamp >> _POSITION_BITS != self._era_of(self._generation) >> _POSITION_BITS:
            return None
        epochs, offset = divmod(stamp % (1 << _POSITION_BITS), self._epoch_length)
        return Position(self._first_epoch + epochs, offset)

    def stamp(self, generation: int, position: Position) -> int:
        samples = (position.epoch - self._first_epoch) * self._epoch_length + position.offset
        return self._era_of(generation) + samples % (1 << _POSITION_BITS)

    def ungrouped(self, groups: tf.data.Dataset) -> tf.data.Dataset:
        latest, era, (running, run_out) = self._latest, self._era, self._counters

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def leave_group(stamp: tf.Tensor, batch: Any) -> Any:
            # After a seek, the rest of a group is stale and the pass must end. tf.data ends a
            # stream at OutOfRange, which a counter raises at its limit. A tf.cond would cost
            # more than all the rest of a batch's way.
            is_current = tf.bitwise.bitwise_xor(stamp, era) < (1 << _POSITION_BITS)
            counter = tf.raw_ops.SelectV2(condition=is_current, t=running.handle, e=run_out.handle)
            gate = tf.raw_ops.ResourceCountUpTo(resource=counter, limit=_LIMIT, T=tf.int64)
            with tf.control_dependencies([gate]):
                tf.raw_ops.AssignVariableOp(resource=latest.handle, value=stamp)
            return batch

        return _MapDataset(
            groups.unbatch(),
            leave_group,
            use_inter_op_parallelism=False,
            preserve_cardinality=False,
        )

    @staticmethod
    def _era_of(generation: int) -> int:
        return generation % (1 << 63 - _POSITION_BITS) << _POSITION_BITS


def stamps_of(loader: Loader) -> Stamps:
    progress = loader._progress
    if progress.witness is None:
        progress.attach(Stamps(progress.plan.epoch_length))
    return cast(Stamps, progress.witness)


def one_epoch(loader: Loader, most: int) -> Iterator[tuple[Any, Any]]:
    """The rest of the epoch in stamped groups, for `from_generator`."""
    progress = loader._progress
    progress.rewind()
    stamps, cursor = stamps_of(loader), progress.cursor()
    stride = cursor.plan.order.global_batch_size
    for group in loader._pass(cursor, most):
        last = stamps.stamp(cursor.generation, group.step.following)
        yield last - stride * np.arange(len(group.arrays[0]))[::-1], group.nested()


def spec_of(spec: Any) -> Any:
    grouped = tf.nest.map_structure(lambda s: tf.TensorSpec((None, *s.shape), s.dtype), spec)
    return tf.TensorSpec((None,), tf.int64), grouped


def _variable(value: int) -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(value, dtype=tf.int64, trainable=False)


def _assign(variable: tf.Variable, value: int) -> None:
    with tf.init_scope():
        variable.assign(value, read_value=False)
