"""Batches cross into TensorFlow several at a time, because each crossing holds up the model.

Python then no longer sees each batch being handed over. So each carries a stamp with the position
that follows it, which TensorFlow writes to a variable as the batch leaves the group.
Each also carries a flag, which a seek clears, to end the pass in the middle of a group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from tfmpload.batching.run import can_form_runs, most_together
from tfmpload.batching.seat import SMALL_BYTES
from tfmpload.loader import Loader
from tfmpload.order.plan import Position
from tfmpload.samples.arrays import Array, aligned_empty
from tfmpload.samples.contract import Contract
from tfmpload.tf import stages
from tfmpload.tf.variables import host_variables

# TensorFlow 2.16 crashes when it unbatches a tensor without elements; 2.22 doesn't.
_UNBATCHES_EMPTY = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)
_MOST_BATCHES = 256
_POSITION_BITS = 48  # The bits above them tell one seek from the next.
_NONE = -1


class Grouping(NamedTuple):
    most: int  # Batches that cross at once.
    copies: bool = False  # Each is copied out of its group, so that who keeps it keeps no more.


def grouping(loader: Loader, contract: Contract) -> Grouping:
    """Small batches can be stacked into a group. Larger ones must have been loaded as a run."""
    feed, plan = loader._feed, loader._progress.plan
    is_inline = feed.workers.count == 0 and feed.gatherer is None
    if is_inline or (nbytes := _batch_bytes(loader, contract)) is None:
        return Grouping(1)
    most = most_together(nbytes, can_share=can_form_runs(feed.stream, plan, contract.batch))
    return Grouping(min(most, _MOST_BATCHES), copies=nbytes <= SMALL_BYTES)


def _batch_bytes(loader: Loader, contract: Contract) -> int | None:
    """None if the batches vary in shape, or can't be grouped for another reason."""
    recipe, first = loader._feed.recipe, loader._feed.stream.first
    order = loader._progress.plan.order
    may_be_empty = not recipe.is_rowwise or order.shard_count > 1
    nbytes = 1
    for number, (dtype, shape) in enumerate(contract.batch.leaves):
        if shape is None or None in shape[1:] or (first is None and not recipe.is_rowwise):
            return None
        if (may_be_empty or 0 in shape) and not _UNBATCHES_EMPTY:
            return None
        rows = order.batch_size
        if first is not None and not recipe.is_rowwise:
            rows = max(rows, *first.leaves[number].shape[:1], 1)
        nbytes += rows * math.prod(shape[1:]) * dtype.itemsize
    return nbytes if contract.batch.leaves else None


class Stamps:
    """The `Witness` of a loader's batches leaving their groups."""

    def __init__(self, epoch_length: int) -> None:
        self._epoch_length = epoch_length
        self._first_epoch = 0
        [self._latest] = host_variables(tf.int64, _NONE)
        self._current = 0, _flags(True)  # A generation and its flags, replaced in one step.

    def restart(self, generation: int, epoch: int) -> None:
        self._first_epoch = epoch
        (_, stale), self._current = self._current, (generation, _flags(True))
        stale[:] = False
        self.forget()

    def forget(self) -> None:
        with tf.init_scope():
            self._latest.assign(_NONE, read_value=False)

    def latest(self) -> Position | None:
        with tf.init_scope():
            stamp = int(self._latest.numpy())
        generation, _ = self._current
        if stamp >> _POSITION_BITS != self._era_of(generation) >> _POSITION_BITS:
            return None
        epochs, offset = divmod(stamp % (1 << _POSITION_BITS), self._epoch_length)
        return Position(self._first_epoch + epochs, offset)

    def stamp(self, generation: int, position: Position) -> int:
        samples = (position.epoch - self._first_epoch) * self._epoch_length + position.offset
        return self._era_of(generation) + samples % (1 << _POSITION_BITS)

    def flags(self, generation: int) -> Array:
        current, flags = self._current
        return flags if generation == current else _flags(False)

    def ungrouped(self, groups: tf.data.Dataset, copies: bool) -> tf.data.Dataset:
        """Without `copies`, a batch shares its group's memory wherever it is aligned."""
        latest, unbatched = self._latest, groups.unbatch()

        def leave_group(*parts: tf.Tensor) -> Any:
            stamp, _, *batch = parts if copies else (tf.squeeze(part, 0) for part in parts)
            tf.raw_ops.AssignVariableOp(resource=latest.handle, value=stamp)
            return batch

        current = stages.while_flagged(unbatched if copies else groups.rebatch(1), flag=1)
        return stages.inline_map(
            stages.quick_to_open(current), leave_group, unbatched.element_spec[2]
        )

    @staticmethod
    def _era_of(generation: int) -> int:
        return generation % (1 << 63 - _POSITION_BITS) << _POSITION_BITS


def stamps_of(loader: Loader) -> Stamps:
    progress = loader._progress
    if progress.witness is None:
        progress.attach(Stamps(progress.plan.epoch_length))
    return cast(Stamps, progress.witness)


def one_epoch(loader: Loader, most: int) -> Iterator[tuple[Array, Array, Any]]:
    """The rest of the epoch in stamped groups, for `from_generator`."""
    progress = loader._progress
    progress.rewind()
    stamps, cursor = stamps_of(loader), progress.cursor()
    stride = cursor.plan.order.global_batch_size
    for group in loader._pass(cursor, most):
        last = stamps.stamp(cursor.generation, group.step.following)
        count, flags = len(group.arrays[0]), stamps.flags(cursor.generation)
        yield last - stride * np.arange(count)[::-1], flags[:count], group.nested()


def spec_of(spec: Any) -> Any:
    grouped = tf.nest.map_structure(lambda s: tf.TensorSpec((None, *s.shape), s.dtype), spec)
    return tf.TensorSpec((None,), tf.int64), tf.TensorSpec((None,), tf.bool), grouped


def _flags(value: bool) -> Array:
    """Aligned, so that TensorFlow wraps this very memory, and sees a later change."""
    flags = aligned_empty((_MOST_BATCHES,), np.dtype(bool))
    flags[:] = value
    return flags
