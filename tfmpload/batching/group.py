"""Batches as the consumer gets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfmpload.batching.bad_samples import BadSample
from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Shapes, Spec


class Group(NamedTuple):
    """One or more batches that leave their chunk together.

    The last batch of an epoch, and one with bad samples, is a group by itself.
    """

    spec: Spec  # It gives the nesting.
    tables: list[Array]  # For each leaf, a cell for each batch. See `SlotLayout`.
    shapes: list[Shapes]  # For each batch.
    ends_epoch: bool
    bad_samples: Sequence[BadSample] = ()

    @property
    def samples(self) -> int:
        return sum(shapes[0][0] if shapes and shapes[0] else 1 for shapes in self.shapes)

    def first(self) -> Any:
        """The first batch, nested as the user made it."""
        pairs = zip(self.tables, self.shapes[0], strict=True)
        return self.spec.build([table[0, : math.prod(s)].reshape(s) for table, s in pairs])
