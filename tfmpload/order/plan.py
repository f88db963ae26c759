"""From a seed and a position to the indices of a batch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfmpload.order.permutation import Indices, derive_key
from tfmpload.order.sampler import EpochOrder, Sampler

_CHUNK = 8192  # Positions worked out at once: NumPy's cost per call would dominate one batch.


class Position(NamedTuple):
    epoch: int
    offset: int  # Samples of the epoch that lie before it, over all shards.


class Step(NamedTuple):
    """One shard's part of one global batch."""

    position: Position
    following: Position
    first: int  # The offset of its first row.
    indices: list[int]


@dataclass(frozen=True)
class Order:
    """The arguments that decide which sample comes when."""

    length: int
    batch_size: int
    sampler: Sampler
    seed: int
    same_each_epoch: bool = False
    drop_remainder: bool = False
    shard_index: int = 0
    shard_count: int = 1

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.shard_count


class Plan:
    """The whole stream as a function of the position. `given` replaces one epoch's order."""

    def __init__(self, order: Order, given: tuple[int, Indices] | None = None) -> None:
        self.order = order
        self.given = given
        self._stride = order.global_batch_size
        self.epoch_length = order.sampler.epoch_length(order.length, self._stride)
        self.steps = self._steps_for(self.epoch_length)
        self._epoch_orders: dict[int, EpochOrder] = {}
        self._chunk: tuple[int, int, Indices] = (-1, 0, np.empty(0, np.int64))

    def is_given(self, epoch: int) -> bool:
        return self.given is not None and self.given[0] == epoch

    def total(self, epoch: int) -> int:
        """Samples in this epoch, over all shards."""
        return len(self.given[1]) if self.given and self.is_given(epoch) else self.epoch_length

    def remaining(self, position: Position) -> int:
        """Batches from here to the end of the epoch."""
        return self._steps_for(self.total(position.epoch) - position.offset)

    def batch_idx(self, position: Position) -> int:
        return self._steps_for(self.total(position.epoch)) - self.remaining(position)

    def advance(self, position: Position, batches: int) -> Position:
        """The position after that many more batches; an epoch's end is the next one's start."""
        while batches >= (remaining := self.remaining(position)):
            batches -= remaining
            position = Position(position.epoch + 1, 0)
        return Position(position.epoch, position.offset + batches * self._stride)

    def distance(self, start: Position, end: Position) -> int:
        """Batches from one position to a later one."""
        if start.epoch == end.epoch:
            return self.remaining(start) - self.remaining(end)
        between = (end.epoch - start.epoch - 1) * self.steps
        return self.remaining(start) + between + self.batch_idx(end)

    def step(self, position: Position) -> Step:
        epoch, offset = position
        total = self.total(epoch)
        share, extra = divmod(min(self._stride, total - offset), self.order.shard_count)
        shard = self.order.shard_index
        first = offset + shard * share + min(shard, extra)
        indices = self.indices(epoch, first, first + share + (shard < extra))
        return Step(position, self.advance(position, 1), first, indices.tolist())

    def indices(self, epoch: int, start: int, stop: int) -> Indices:
        """The source's indices at these offsets of an epoch."""
        if self.given and self.is_given(epoch):
            return self.given[1][start:stop]
        chunk_epoch, chunk_start, chunk = self._chunk
        if chunk_epoch != epoch or start < chunk_start or stop > chunk_start + len(chunk):
            end = min(max(stop, start + _CHUNK), self.epoch_length)
            chunk_start, chunk = start, self._epoch_order(epoch)(np.arange(start, end))
            if len(chunk) <= _CHUNK:
                self._chunk = (epoch, start, chunk)
        return chunk[start - chunk_start : stop - chunk_start]

    def draw_number(self, epoch: int, offset: int) -> int:
        """Numbers the samples on through the epochs; their random draws follow from it."""
        return self._random_epoch(epoch) * self.epoch_length + offset

    def stand_in(self, epoch: int, offset: int, index: int, bad: Collection[int]) -> int | None:
        """A peer of `index` for this offset, other than the `bad` ones that were tried there."""
        peers = self.order.sampler.peers(index, self.order.length)
        key = derive_key(self.order.seed, "replace", self.draw_number(epoch, offset), len(bad))
        for shift in range(min(len(peers), len(bad) + 1)):
            if (peer := int(peers[(key + shift) % len(peers)])) not in bad:
                return peer
        return None

    def _steps_for(self, samples: int) -> int:
        whole, rest = divmod(samples, self._stride)
        return whole + (rest > 0 and not self.order.drop_remainder)

    def _random_epoch(self, epoch: int) -> int:
        return 0 if self.order.same_each_epoch else epoch

    def _epoch_order(self, epoch: int) -> EpochOrder:
        epoch = self._random_epoch(epoch)
        known = self._epoch_orders
        if epoch not in known:
            key = derive_key(self.order.seed, "order", epoch)
            # The consumer may be in one epoch while the next is being loaded.
            known = {near: known[near] for near in (epoch - 1, epoch + 1) if near in known}
            known[epoch] = self.order.sampler.epoch_order(key, self.order.length, self._stride)
            self._epoch_orders = known
        return known[epoch]
