"""The arguments that decide which item of a stream or a `Mix` comes when, and places among them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfmpload.executor.failure import short_repr
from tfmpload.plans.sampler import InOrder, Order
from tfmpload.plans.streams.block import LaneParts, ReadOffset
from tfmpload.plans.streams.replica import Carried
from tfmpload.plans.streams.stream import MOST_LANES, Stream
from tfmpload.samples.hashing import Indices
from tfmpload.samples.items import DRAW, EPOCH, LANE, NUMBER, PART, SOURCE, Item

BLANK = b""  # In place of an item's data, where `Pack` is not to load it.
NOTHING: Any = object()  # The item that a worker gets for that.

_MANY_LANES = 16  # For each host. One more or less then makes little difference.


class Share(NamedTuple):
    """A lane's items in the window under way. They leave it in the order of their keys."""

    size: int
    last: tuple[int, int]  # The last one's offset, without its seek point.
    next_key: int  # Those with a smaller key have left.


class LanePlace(NamedTuple):
    epoch: int
    offset: ReadOffset  # Of its next item, or of its first in the window.
    share: Share | None = None
    carried: Carried = Carried()


# A source's lanes by number: each a `LanePlace`, or for a sized source the count of its items, over
# all epochs, that lie before the lane's next one.
Lanes = dict[int, Any]


class Places(NamedTuple):
    """Where all sources are."""

    sources: tuple[Lanes, ...]
    turn: int = 0  # Of the `Mix`, since its weights were set.


# The place before an item. Few are ever asked for, so it is a function and its argument. In front
# of those stands the epoch.
LazyPlace = tuple[int, Callable[[Any], Any], Any]


class Progress(NamedTuple):
    """The inside of a position."""

    place: LazyPlace
    samples: int = 0  # Those of the epoch that lie before it; of an endless source, all so far.
    skip: int = 0  # Items at the place that `skip_epoch` has passed over.
    done: Collection[int] = ()  # The keys of later items that need no loading.


def keys_of(table: Indices) -> list[int]:
    """Each tells an item from all others nearby. The bits from 44 on are its source and lane."""
    own = (table[:, DRAW] + table[:, EPOCH] * 0x9E3779B97F5) & (1 << 44) - 1
    lanes = np.maximum(table[:, SOURCE], 0) << 12 | table[:, LANE]
    return (lanes.astype(object) << 44 | own.astype(object)).tolist()  # type: ignore[no-any-return]


def known(value: Any, epoch: int = 0) -> LazyPlace:
    return epoch, _same, value


def worked_out(later: LazyPlace) -> Any:
    return later[1](later[2])


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamConfig(Order):
    """An `Order`, together with the sources that it applies to."""

    sources: tuple[Any, ...]  # Each a `Stream`, or sized.
    weights: tuple[int, ...] | None  # None without a `Mix`.
    length: int | None  # Of a `Mix`.
    least_factor: int = 1  # The `lane_factor` of a restored status. Lanes never join again.
    labels: tuple[int, ...] = ()  # Those of a restored status, unless they are 0, 1, 2 and so on.

    @property
    def is_mix(self) -> bool:
        return self.weights is not None

    @property
    def is_shuffled(self) -> bool:
        return not isinstance(self.sampler, InOrder)

    @functools.cached_property
    def streams(self) -> list[Stream]:
        return [each for each in self.sources if isinstance(each, Stream)]

    @functools.cached_property
    def is_endless(self) -> bool:
        return self.length is None if self.is_mix else any(each.endless for each in self.streams)

    @property
    def carries_on(self) -> bool:
        """Whether an epoch begins where the one before has ended, and not afresh."""
        return self.length is not None and not self.same_each_epoch

    @property
    def hosts_of_a_batch(self) -> int:
        """The hosts of an endless source split its lanes, and those of any other its batches."""
        return 1 if self.is_endless else self.shard_count

    def lanes(self, source: Any) -> int:
        """A stream's parts that are open at once. Each lane reads every so-manyth part."""
        if isinstance(source, Stream):
            return min(source.interleave * self.lane_factor, len(source.parts))
        return self.common_lanes if self.is_endless else 1

    @functools.cached_property
    def common_lanes(self) -> int:
        """Of an endless source: a count that divides every stream's, if it has enough parts."""
        return math.gcd(*(each.interleave for each in self.streams)) * self.lane_factor

    @functools.cached_property
    def lane_factor(self) -> int:
        """Each lane is split into so many, so that the hosts of an endless source share them."""
        if not self.is_endless:
            return 1
        least, interleaves = self.least_factor, [each.interleave for each in self.streams]
        if (lanes := math.gcd(*interleaves) * least) >= _MANY_LANES * self.shard_count:
            return least
        wanted = self.shard_count // math.gcd(lanes, self.shard_count)
        return least * min(wanted, MOST_LANES // (max(interleaves) * least))

    def own_lanes(self, source: Any) -> range:
        if not self.is_endless:
            return range(self.lanes(source))
        return range(self.shard_index, self.lanes(source), self.shard_count)

    def random_epoch(self, epoch: int) -> int:
        """The pass over a source whose order and draws this one has."""
        return 0 if self.same_each_epoch and self.length is None else epoch

    def label(self, source: int) -> int:
        """It decides the order and the draws of a `Mix`'s source, and stays if others go."""
        return self.labels[source] if self.labels else source

    def route(self, source: int, place: LanePlace) -> LaneParts:
        lanes = self.lanes(stream := self.sources[source])
        number, label = (source, self.label(source)) if self.is_mix else (None, None)
        order = self.random_epoch(place.epoch), len(stream.parts), lanes, self.is_shuffled
        return LaneParts(self.seed, number, label, place.epoch, *order, place.carried)

    def start_of(self, epoch: int) -> Places:
        """Where an epoch starts, unless it `carries_on`."""
        epoch *= not self.is_mix
        return Places(tuple(self.start_of_source(source, epoch) for source in self.sources))

    def name(self, item: Item) -> str:
        source, index = item[SOURCE], item[PART]
        if index is None:
            name = f"sample {item[NUMBER]}"
        elif (parts := self.sources[source or 0].parts)[index] is None or (
            type(parts) is range and parts[index] == index
        ):
            name = f"item {item[NUMBER]} of part {index}"
        else:
            name = f"item {item[NUMBER]} of part {index} ({short_repr(parts[index])})"
        return name if source is None else f"{name} of source {source}"

    def start_of_source(self, source: Any, epoch: int) -> Lanes:
        if isinstance(source, Stream):
            return {lane: LanePlace(epoch, (lane, 0, None)) for lane in self.own_lanes(source)}
        length = self.sampler.epoch_length(len(source), self.batch_size)
        return {lane: epoch * length + lane for lane in self.own_lanes(source)}
