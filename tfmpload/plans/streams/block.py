"""What a lane asks of the worker that reads it, and the block of pickled items that comes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.executor.failure import Failure
from tfmpload.plans.streams.part import SeekPoint
from tfmpload.plans.streams.replica import Carried
from tfmpload.samples.hashing import derive_key, permute
from tfmpload.samples.items import DRAW, NONE, NUMBER, Item, Items

_PARTS_AT_ONCE = 4096

# A part's place in the epoch's order, an item's number in it, and the nearest point to seek to.
ReadOffset = tuple[int, int, "SeekPoint | None"]


class LaneParts(NamedTuple):
    """Which parts a lane reads."""

    seed: int
    source: int | None
    label: int | None  # See `StreamConfig.label`.
    epoch: int
    random_epoch: int  # The one whose order and draws it has.
    parts: int
    lanes: int
    is_shuffled: bool
    carried: Carried
    is_trial: bool = False  # It gives no item, and only a failure if the part is not repeatable.

    def part_at(self, place: int) -> int:
        if not self.is_shuffled:
            return place
        block, place = divmod(place, _PARTS_AT_ONCE)
        return _shuffled_parts(self.seed, self.label, self.random_epoch, self.parts, block)[place]

    def head(self, place: int) -> Item:
        """The part's item 0, without its number and data."""
        part = self.part_at(place)
        draw = derive_key(self.seed, "part", str(self.label), self.random_epoch, part) >> 2
        return draw, self.source, self.epoch, place % self.lanes, part

    def item_at(self, offset: ReadOffset) -> Item:
        draw, *head = self.head(offset[0])
        return draw + offset[1], *head, offset[1], None

    def failed_at(self, offset: ReadOffset, failure: Failure) -> Segment:
        return Segment(self.head(offset[0]), offset, [failure], 0)

    def next_part(self, offset: ReadOffset) -> ReadOffset:
        return offset[0] + self.lanes, 0, None


class Segment(NamedTuple):
    """Items that follow each other in one part and share a seek point; or else one failure."""

    head: Item
    offset: ReadOffset  # Of the first.
    data: list[Any]
    nbytes: int

    @property
    def failure(self) -> Failure | None:
        return self.data[0] if type(self.data[0]) is Failure else None

    @property
    def last(self) -> tuple[int, int]:
        return self.offset[0], self.offset[1] + len(self.data) - 1

    def split(self, count: int) -> tuple[Segment, Segment]:
        (place, first, seek_point), nbytes = self.offset, sum(map(len, front := self.data[:count]))
        rest = (place, first + count, seek_point), self.data[count:], self.nbytes - nbytes
        return Segment(self.head, self.offset, front, nbytes), Segment(self.head, *rest)


class Stored:
    """A large item's pickle in shared memory. In the parent it keeps its slot reserved."""

    def __init__(self, address: Any, start: int, end: int) -> None:
        self.address, self.start, self.end = address, start, end
        self.slot: Any = None

    def __len__(self) -> int:
        return self.end - self.start

    def __reduce__(self) -> Any:
        return Stored, (self.address, self.start, self.end)


class Read(NamedTuple):
    """The body of a lane's task, whose rows are its next steps."""

    lane: int  # An id, which no other lane of this process has had.
    oldest: int  # The source's lanes with a smaller id are no longer wanted.
    route: LaneParts
    offset: ReadOffset
    address: Any  # Of a slot for large items, if the lane has had any.
    most_bytes: int
    stops_after_part: bool  # So that the lane can move to another worker.


class Block(NamedTuple):
    segments: list[Segment]
    stored: list[Stored]  # Those of its items that lie in the slot.
    offset: ReadOffset  # Where the lane goes on.
    largest: int
    has_caught_up: bool  # False while it still reads a part again, up to the offset.
    carried: Carried  # For the next epoch, once the lane has been read.


def items_of(segments: Sequence[Segment]) -> Items:
    counts = np.array([len(each.data) for each in segments], np.int64)
    firsts = [
        (draw + offset[1], NONE if source is None else source, *others, offset[1])
        for (draw, source, *others), offset, _, _ in segments
    ]
    table = np.repeat(np.array(firsts, np.int64).reshape(-1, NUMBER + 1), counts, 0)
    steps = np.arange(len(table)) - np.repeat(counts.cumsum() - counts, counts)
    table[:, DRAW] += steps
    table[:, NUMBER] += steps
    data = itertools.chain.from_iterable([each.data for each in segments])
    return Items(table, np.fromiter(data, object, len(table)))


@functools.lru_cache(maxsize=16)
def _shuffled_parts(seed: int, label: int | None, epoch: int, count: int, block: int) -> list[int]:
    places = np.arange(block * _PARTS_AT_ONCE, min((block + 1) * _PARTS_AT_ONCE, count))
    key = derive_key(seed, "parts", str(label), epoch)
    return permute(key, count, places).tolist()  # type: ignore[no-any-return]
