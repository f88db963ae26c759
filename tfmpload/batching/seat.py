"""Where a batch lies in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from tfmpload.executor.protocol import Region, Slot
from tfmpload.samples.arrays import Array, aligned_copy, unpinned
from tfmpload.samples.spec import Spec

SMALL_BYTES = 1 << 19  # Copying a batch of this size costs less than handing it over alone.

Address = tuple[Region, Spec, int, int, int]  # A `Seat` as a worker is told of it.


class Seat(NamedTuple):
    """The rows from `start` to `stop` of a slot. It is a part only if the slot is a run's."""

    slot: Slot
    spec: Spec
    slot_rows: int
    start: int
    stop: int

    @property
    def address(self) -> Address:
        return self.slot.region, *self[1:]

    def part(self, start: int, stop: int) -> Seat:
        return Seat(self.slot, self.spec, self.slot_rows, start, stop)

    def views(self) -> list[Array]:
        return views_at(self.slot.memory, *self[1:])

    def arrays(self) -> list[Array]:
        """For the consumer to keep. What is small is copied, so that it keeps no more alive."""
        nbytes = self.spec.nbytes(rows := self.stop - self.start)
        if rows < self.slot_rows and nbytes <= SMALL_BYTES:
            return [aligned_copy(view) for view in self.views()]
        return [unpinned(view, nbytes) for view in self.views()]


def views_at(memory: Array, spec: Spec, slot_rows: int, start: int, stop: int) -> list[Array]:
    views = spec.views(memory, slot_rows)
    return views if stop - start == slot_rows else [view[start:stop] for view in views]
