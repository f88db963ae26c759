"""Keeps the loader's status exact while TensorFlow takes batches out of their groups.

Each batch carries a stamp, which TensorFlow writes to a variable as it delivers the batch. Each
also carries a flag, which a seek clears in place, to end the pass in the middle of a group.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfmpload.adapters.tf.variables import host_variables
from tfmpload.chunks.layout import MOST_BATCHES
from tfmpload.cursor.port import Delivery
from tfmpload.samples.arrays import Array, aligned_empty

_COUNT_BITS = 44  # Of a stamp. The bits above them hold the number of the pass.
_NONE = -1


class StampCounter:
    """A `DeliveryCounter`. The cursor calls it on any thread, and the generator on its own."""

    def __init__(self) -> None:
        [self._latest] = host_variables(tf.int64, _NONE)
        self._flags = _flags(True)

    def read(self) -> tuple[int, int] | None:
        with tf.init_scope():
            stamp = int(self._latest.numpy())
        return None if stamp == _NONE else divmod(stamp, 1 << _COUNT_BITS)

    def clear(self) -> None:
        with tf.init_scope():
            self._latest.assign(_NONE, read_value=False)

    def end_passes(self) -> None:
        flags, self._flags = self._flags, _flags(True)
        flags[:] = False

    def labels(self, delivery: Delivery, counts: range) -> tuple[Array, Array]:
        """The stamps and flags for the batches after which so many have been delivered."""
        flags = self._flags  # Taken first: a seek ends its passes before it clears their flags.
        stamps = np.arange(counts.start, counts.stop, dtype=np.int64)
        stamps += delivery.number << _COUNT_BITS
        return stamps, (flags if delivery.is_open() else _flags(False))[: len(counts)]

    def record(self, stamp: tf.Tensor) -> None:
        """Adds the write of a stamp to the function that is being traced."""
        tf.raw_ops.AssignVariableOp(resource=self._latest.handle, value=stamp)


def _flags(value: bool) -> Array:
    """Aligned, so that TensorFlow wraps this very memory, and sees a later change."""
    flags = aligned_empty((MOST_BATCHES,), np.dtype(bool))
    flags[:] = value
    return flags
