"""Keeps the loader's status exact while TensorFlow takes batches out of their groups.

Each batch carries a stamp, which TensorFlow writes to a variable as it delivers the batch. Each
also carries a flag, which a seek clears in place, to end the pass in the middle of a group.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfmpload.batching.layout import MOST_BATCHES
from tfmpload.samples.arrays import Array, aligned_empty
from tfmpload.tf.variables import host_variables

_COUNT_BITS = 44  # Of a stamp. The bits above them tell one seek from the next.
_NONE = -1


class StampCounter:
    """A `DeliveryCounter`. The cursor calls it on any thread, and the generator on its own."""

    def __init__(self) -> None:
        [self._latest] = host_variables(tf.int64, _NONE)
        self._current = 0, _flags(True)  # A seek and its flags, replaced in one step.

    def read(self, seek: int) -> int | None:
        with tf.init_scope():
            count = int(self._latest.numpy()) - _base(seek)
        return count if 0 <= count < 1 << _COUNT_BITS else None

    def clear(self) -> None:
        with tf.init_scope():
            self._latest.assign(_NONE, read_value=False)

    def restart(self, seek: int) -> None:
        self._current[1][:] = False
        self._current = seek, _flags(True)
        self.clear()

    def labels(self, seek: int, counts: range) -> tuple[Array, Array]:
        """The stamps and flags for the batches after which so many have been delivered."""
        current, flags = self._current
        stamps = np.arange(counts.start, counts.stop, dtype=np.int64) + _base(seek)
        return stamps, (flags if seek == current else _flags(False))[: len(counts)]

    def record(self, stamp: tf.Tensor) -> None:
        """Adds the write of a stamp to the function that is being traced."""
        tf.raw_ops.AssignVariableOp(resource=self._latest.handle, value=stamp)


def _base(seek: int) -> int:
    return seek % (1 << 63 - _COUNT_BITS) << _COUNT_BITS


def _flags(value: bool) -> Array:
    """Aligned, so that TensorFlow wraps this very memory, and sees a later change."""
    flags = aligned_empty((MOST_BATCHES,), np.dtype(bool))
    flags[:] = value
    return flags
