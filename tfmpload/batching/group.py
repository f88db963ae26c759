"""Batches as the consumer gets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batching.bad_samples import BadSample
from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Shapes, Spec, flatten


class Group(NamedTuple):
    """One or more batches that leave their chunk together.

    The last batch of an epoch, and one with bad samples, is a group by itself. The group of a
    batch that has lost all its samples holds no batch.
    """

    spec: Spec  # It gives the nesting.
    tables: list[Array]  # For each leaf, a cell for each batch. See `SlotLayout`.
    shapes: list[Shapes]  # For each batch.
    ends_epoch: bool
    bad_samples: Sequence[BadSample] = ()

    @classmethod
    def dropped(cls, ends_epoch: bool, bad_samples: Sequence[BadSample]) -> Group:
        """Its spec means nothing: there may not have been a good sample yet."""
        return cls(flatten(np.empty(0))[0], [], [], ends_epoch, bad_samples)

    @property
    def samples(self) -> int:
        return sum(shapes[0][0] if shapes and shapes[0] else 1 for shapes in self.shapes)

    def part(self, batches: slice) -> Group:
        tables = [table[batches] for table in self.tables]
        return self._replace(tables=tables, shapes=self.shapes[batches])

    def first(self) -> Any:
        """The first batch, nested as the user made it."""
        pairs = zip(self.tables, self.shapes[0], strict=True)
        return self.spec.build([table[0, : math.prod(s)].reshape(s) for table, s in pairs])
