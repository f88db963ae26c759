"""The plan for a flow. Its batches are cut from the items as those are read."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tfmpload.order.items import DRAW, EPOCH, LANE, OWN_EPOCH, SOURCE, Item, index_of
from tfmpload.order.permutation import derive_key
from tfmpload.order.plan import Identity, Span
from tfmpload.order.shares import rows_of_shard
from tfmpload.streams.flow import Flow, LanePlace, Later, Places, known, worked_out
from tfmpload.streams.trail import At, TrailPlan

MOST_PLANNED = 1024

BLANK = b""  # In place of an item's data, where `Pack` is not to load it.


class Progress(NamedTuple):
    """The inside of a position."""

    place: Later
    samples: int = 0  # Those of the epoch that lie before it; of an endless flow, all so far.
    skip: int = 0  # Items at the place that `skip_epoch` has passed over.
    done: Collection[int] = ()  # The `item_key`s of later items that need no loading.


class Batch(NamedTuple):
    """A global batch."""

    position: At
    items: list[Item]
    peers: list[Item]  # What may stand in for a bad item.
    failures: list[Item]  # Of reading, which `on_error` has passed over.
    ends_epoch: bool


class FlowPlan(TrailPlan):
    """`planned` has the batches that have been cut, by step. Only the consumer uses it.

    With `leaves_blanks`, a bad item's stand-in is no other item, but `BLANK`.
    """

    kept = 4 * MOST_PLANNED

    def __init__(self, flow: Flow, *, leaves_blanks: bool = False) -> None:
        self.flow, self.leaves_blanks = flow, leaves_blanks
        self.planned: dict[int, Batch] = {}
        self.seed, self.batch_size = flow.seed, flow.batch_size
        self.is_endless, self.is_sharded = flow.is_endless, flow.shard_count > 1
        self.has_only_full_batches = flow.drop_remainder
        self.stride = flow.batch_size * flow.hosts_of_a_batch
        self.length = flow.length  # The items that an epoch delivers.
        if flow.length is not None:
            self.length = flow.length - flow.length % self.stride * flow.drop_remainder
            self.steps = -(-self.length // self.stride)
        self.start = self.begin(0, 0, 0, self.afresh(0))

    def afresh(self, epoch: int, earlier: Later | None = None) -> Progress:
        """An iterable is then as it was at the `earlier` place."""
        start = self.flow.start_of(epoch)
        before = self.places(Progress(earlier)) if earlier else start
        for lanes, old in zip(start.sources, before.sources, strict=True):
            if isinstance(old.get(0), LanePlace):
                lanes[0] = lanes[0]._replace(carried=old[0].carried)
        return Progress(known(start))

    def places(self, progress: Progress) -> Places:
        place = worked_out(progress.place)
        return place if isinstance(place, Places) else Places((place,))

    def left(self, progress: Progress) -> float:
        """The items that the epoch has still to deliver, where a `Mix` has a length."""
        if self.length is None:
            return float("inf")
        left = max(self.length - progress.samples, 0)
        return left - left % self.stride * self.flow.drop_remainder

    def remaining(self, position: At) -> int | None:
        if self.length is None:
            return super().remaining(position)
        return -(-int(self.left(position.inner)) // self.stride)

    def next_epoch(self, position: At) -> At:
        flow, progress, epoch = self.flow, position.inner, position.epoch + 1
        if flow.is_mix and flow.is_endless:
            raise TypeError("A Mix without a length has no epoch to skip. Give it a length.")
        if flow.carries_on:
            inner = progress._replace(samples=0, skip=progress.skip + int(self.left(progress)))
        else:
            inner = self.afresh(epoch, progress.place)
        return self.begin(position.step, epoch, 0, inner)

    def span(self, position: At, most: int) -> Span:
        """Only for batches that are `planned`. One with failures comes alone."""
        batches = [self.planned[position.step]]
        while len(batches) < most and not _comes_alone(batches[0]):
            following = self.planned.get(position.step + len(batches))
            if following is None or _comes_alone(following):
                break
            batches.append(following)
        del batches[1 << len(batches).bit_length() - 1 :]  # So that slots have few sizes.
        hosts = self.flow.hosts_of_a_batch
        own = rows_of_shard(len(batches[0].items), self.flow.shard_index % hosts, hosts)
        return self._span(batches, *own)

    def example(self, position: At) -> Span:
        return self._span([self.planned[position.step]], 0, 1)._replace(ends_epoch=False)

    def rows_of_every_batch(self) -> int | None:
        is_full = self.is_endless or (self.length is not None and self.length % self.stride == 0)
        return self.batch_size if is_full else super().rows_of_every_batch()

    def stand_in(self, span: Span, row: int, bad: Collection[Item]) -> Item | None:
        """A later item, or one of the same batch. It is from the same source if that has any."""
        own = span.indices[row]
        if self.leaves_blanks:
            return (*own[:-1], BLANK)
        tried = {(item[SOURCE], index_of(item)) for item in bad}
        peers = [p for p in span.peers[row // span.size] if (p[SOURCE], index_of(p)) not in tried]
        peers = [peer for peer in peers if peer[SOURCE] == own[SOURCE]] or peers
        key = derive_key(self.seed, "replace", own[DRAW], len(bad))
        return (own[DRAW], *peers[key % len(peers)][1:]) if peers else None

    def identify(self, index: Item, epoch: int) -> Identity:
        epoch = index[EPOCH] if epoch == OWN_EPOCH else epoch
        return Identity(self.flow.name(index), index_of(index), epoch)

    def _span(self, batches: list[Batch], first: int, size: int) -> Span:
        position, flow = batches[0].position, self.flow
        items = itertools.chain.from_iterable(each.items[first : first + size] for each in batches)
        indices = np.fromiter(items, object, len(batches) * size)
        # The items bring their own draws. These are for `collate`.
        if flow.is_endless:
            epoch, key = OWN_EPOCH, derive_key(self.seed, "host", flow.shard_index)
        else:
            epoch = position.epoch
            key = derive_key(self.seed, "epoch", 0 if flow.same_each_epoch else epoch)
        number = (key >> 2) + position.inner.samples + first
        ends_epoch, peers = batches[0].ends_epoch, [each.peers for each in batches]
        return Span(
            position, epoch, len(batches), size, indices, number, self.stride, ends_epoch, peers
        )


def item_key(item: Item) -> int:
    """Tells an item from all others nearby. The bits from 44 on are its source and lane."""
    own = (item[DRAW] + item[EPOCH] * 0x9E3779B97F5) & (1 << 44) - 1
    return ((item[SOURCE] or 0) << 12 | item[LANE]) << 44 | own  # type: ignore[no-any-return]


def _comes_alone(batch: Batch) -> bool:
    return batch.ends_epoch or bool(batch.failures)
