"""The plan for a source with a length: from a seed and a position to the indices of a batch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from tfmpload.errors import Error
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.plans.plan import Plan, Position, Span, rows_of_shard
from tfmpload.plans.sampler import EpochOrder, Order, Sampler, with_every_sample
from tfmpload.samples.hashing import Indices, derive_key
from tfmpload.sources.pydataset import ENDLESS

_BLOCK = 8192  # Positions worked out at once: NumPy's cost per call would dominate one batch.


class _At(NamedTuple):
    epoch: int
    offset: int  # Samples of the epoch that lie before it, over all shards.


class SizedPlan(Plan):
    """`given` replaces the order of one epoch."""

    steps: int

    def __init__(self, length: int, order: Order, given: tuple[int, Indices] | None = None) -> None:
        self.length, self.order, self.given = length, order, given
        self._sampler: Sampler = order.sampler
        self.seed, self.batch_size, self.start = order.seed, order.batch_size, _At(0, 0)
        self.has_only_full_batches, self.is_sharded = order.drop_remainder, order.shard_count > 1
        self.is_endless = self.length == ENDLESS
        self._stride = order.global_batch_size
        self.epoch_length: int = self._sampler.epoch_length(self.length, self._stride)
        self.steps = self._steps_for(self.epoch_length)
        self._epoch_orders: dict[int, EpochOrder] = {}
        self._ahead = _Ahead()
        self._block: tuple[int, int, Indices] = (-1, 0, np.empty(0, np.int64))

    def is_given(self, epoch: int) -> bool:
        return self.given is not None and self.given[0] == epoch

    def total(self, epoch: int) -> int:
        """Samples in this epoch, over all shards."""
        return len(self.given[1]) if self.given and self.is_given(epoch) else self.epoch_length

    def position_at(self, epoch: int, samples: int) -> Position:
        """The position after so many samples of the epoch, over all shards."""
        return self.advance(_At(epoch, samples), 0)

    def samples_before(self, position: _At) -> int:
        return position.offset

    def epoch_of(self, position: _At) -> int:
        return position.epoch

    def next_epoch(self, position: _At) -> Position:
        return _At(position.epoch + 1, 0)

    def steps_in(self, epoch: int) -> int:
        return self._steps_for(self.total(epoch))

    def remaining(self, position: _At) -> int:
        return self._steps_for(self.total(position.epoch) - position.offset)

    def batch_idx(self, position: _At) -> int:
        return self.steps_in(position.epoch) - self.remaining(position)

    def is_midway(self, position: _At) -> bool:
        return position.offset > 0

    def advance(self, position: _At, batches: int) -> Position:
        while batches >= (remaining := self.remaining(position)):
            epoch, batches = position.epoch + 1, batches - remaining
            if self.given is None or self.given[0] < epoch:  # All later epochs are equally long.
                epochs, batches = divmod(batches, self.steps)
                epoch += epochs
            position = _At(epoch, 0)
        return _At(position.epoch, position.offset + batches * self._stride)

    def distance(self, start: _At, end: _At) -> int | None:
        batches = self.remaining(start) - self.remaining(end)
        if end.epoch != start.epoch:
            batches += (end.epoch - start.epoch - 1) * self.steps + self.steps_in(end.epoch)
        return batches if batches >= 0 and self.advance(start, batches) == end else None

    def towards(self, position: _At, step: int, now: int) -> tuple[Plan, Position]:
        epoch, batch_idx = divmod(step, self.steps)
        if epoch != position.epoch or batch_idx < self.batch_idx(position):
            position = _At(epoch, 0)
        if batch_idx >= self.steps_in(epoch):
            raise Error(
                f"There is no step {step}: the data_ids of epoch {epoch} make only "
                f"{self.steps_in(epoch)} batches."
            )
        position = self.advance(position, batch_idx - self.batch_idx(position))
        return SizedPlan(self.length, self.order, self.given), position

    def whole_epoch(self, position: _At, policy: ErrorPolicy) -> tuple[Plan, Position]:
        order = with_every_sample(self.order)
        return SizedPlan(self.length, order, self.given), _At(position.epoch, 0)

    def span(self, position: _At, most: int) -> Span:
        (epoch, offset), stride, order = position, self._stride, self.order
        remaining = self.remaining(position)
        batches = max(1, min(most, remaining - 1))
        rows = min(stride, self.total(epoch) - offset)
        start, size = rows_of_shard(rows, order.shard_index, order.shard_count)
        first = offset + start
        if batches == 1 or order.shard_count == 1:
            indices = self.indices(epoch, first, first + batches * size)
        else:
            starts = first + stride * np.arange(batches, dtype=np.int64)
            indices = self._indices_at(epoch, np.add.outer(starts, np.arange(size)).ravel())
        number = self.draw_number(epoch, first)
        return Span(position, epoch, batches, size, indices, number, stride, remaining == 1)

    def example(self, position: _At) -> Span:
        epoch, offset = position
        indices, number = self.indices(epoch, offset, offset + 1), self.draw_number(epoch, offset)
        return Span(position, epoch, 1, 1, indices, number, self._stride, False)

    def rows_of_every_batch(self) -> int | None:
        first, last = (self.span(self.advance(self.start, n), 1).size for n in (0, self.steps - 1))
        return first if first == last else None

    def indices(self, epoch: int, start: int, stop: int) -> Indices:
        """The source's indices at these offsets of an epoch."""
        if self.given and self.is_given(epoch):
            return self.given[1][start:stop]
        block_epoch, block_start, block = self._block
        if block_epoch != epoch or start < block_start or stop > block_start + len(block):
            end = min(max(stop, start + _BLOCK), self.epoch_length)
            block_start, block = (
                start,
                self._epoch_order(epoch)(np.arange(start, end, dtype=np.int64)),
            )
            if len(block) <= _BLOCK:
                self._block = (epoch, start, block)
        return block[start - block_start : stop - block_start]

    def draw_number(self, epoch: int, offset: int) -> int:
        """Numbers the samples on through the epochs."""
        return self._random_epoch(epoch) * self.epoch_length + offset

    def stand_in(self, span: Span, row: int, bad: Collection[int]) -> int | None:
        peers = self._sampler.peers(int(span.indices[row]), self.length)
        return stand_in_among(peers, self.order.seed, span.draw_number(row), bad)

    def _indices_at(self, epoch: int, offsets: Indices) -> Indices:
        if self.given and self.is_given(epoch):
            return self.given[1][offsets]
        return self._epoch_order(epoch)(offsets)

    def _steps_for(self, samples: int) -> int:
        whole, rest = divmod(samples, self._stride)
        return whole + (rest > 0 and not self.order.drop_remainder)

    def _random_epoch(self, epoch: int) -> int:
        return 0 if self.order.same_each_epoch else epoch

    def _epoch_order(self, epoch: int) -> EpochOrder:
        epoch = self._random_epoch(epoch)
        known = self._epoch_orders
        if epoch not in known:
            # The consumer may be in one epoch while the next is being loaded.
            known = {near: known[near] for near in (epoch - 1, epoch + 1) if near in known}
            known[epoch] = self._ahead.take(epoch) or self._worked_out(epoch)
            self._epoch_orders = known
            if self._sampler.is_slow and not self.order.same_each_epoch and epoch + 1 not in known:
                self._ahead.begin(epoch + 1, self._worked_out)
        return known[epoch]

    def _worked_out(self, epoch: int) -> EpochOrder:
        key = derive_key(self.order.seed, "order", epoch)
        return self._sampler.epoch_order(key, self.length, self._stride)


class _Ahead:
    """One epoch's order, worked out on a thread. NumPy lets the others run meanwhile."""

    def __init__(self) -> None:
        self._running: tuple[int, threading.Thread, list[EpochOrder]] | None = None

    def begin(self, epoch: int, work: Callable[[int], EpochOrder]) -> None:
        result: list[EpochOrder] = []
        thread = threading.Thread(
            None, lambda: result.append(work(epoch)), "tfmpload-order", daemon=True
        )
        thread.start()
        self._running = epoch, thread, result

    def take(self, epoch: int) -> EpochOrder | None:
        """None if it is not the one, or in a forked child, which has no such thread."""
        if (running := self._running) is None or running[0] != epoch:
            return None
        running[1].join()
        return running[2].pop() if running[2] else None


def stand_in_among(
    peers: Sequence[int] | Indices, seed: int, draw_number: int, bad: Collection[int]
) -> int | None:
    key = derive_key(seed, "replace", draw_number, len(bad))
    for shift in range(len(peers)):
        if (peer := int(peers[(key + shift) % len(peers)])) not in bad:
            return peer
    return None
