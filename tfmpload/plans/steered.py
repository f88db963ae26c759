"""The plan for a sampler of the user's own, which is asked for each epoch's order in turn."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from tfmpload.errors import Error
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.plans.long_order import Drawn, LongOrder
from tfmpload.plans.plan import Plan, Positions, Span, rows_of_shard
from tfmpload.plans.sampler import Order, with_every_sample
from tfmpload.plans.sized import stand_in_among
from tfmpload.samples.hashing import Indices

MOST_SAMPLES = 2**32  # In an epoch.

_KEPT_BATCHES = 4096  # So far may the consumer lag behind the loader's reader, beyond an epoch.


class _Block(NamedTuple):
    """All of an epoch, unless its order is a `LongOrder`."""

    drawn: Drawn
    bounds: Indices  # Where each global batch starts, and where the last one ends.
    first_batch: int

    @property
    def end(self) -> int:
        return self.first_batch + len(self.bounds) - 1


class _At(NamedTuple):
    epoch: int
    batch: int


Draw = Callable[[int, int], Drawn | LongOrder]  # From the seed and the epoch.


class SteeredPlan(Plan):
    """One history of orders, from `epoch` on. The consumer adds to it, and any thread may look.

    `step` is the batches before that epoch. `given` is its order, and the samples that are done.
    If that is a block, `first_batch` is the epoch's batches before it.
    """

    is_steered = True

    def __init__(
        self,
        length: int,
        order: Order,
        draw: Draw,
        epoch: int = 0,
        step: int = 0,
        given: tuple[Drawn, int] | None = None,
        first_batch: int = 0,
    ) -> None:
        self.length, self.order, self.draw, self.given = length, order, draw, given
        self.seed, self.batch_size = order.seed, order.batch_size
        self.is_sharded = order.shard_count > 1
        self.has_only_full_batches = order.drop_remainder
        self._first, self._starts = epoch, [step]  # The step at which each epoch starts.
        self._epochs: dict[int, list[_Block]] = {}
        self._end = step  # The first step that is not known.
        self.start = _At(epoch, 0)
        if given is not None:
            done = int(np.searchsorted(self._add(*given, first_batch).bounds, given[1]))
            self.start = self._at(min(step + first_batch + done, self._end))

    def expected_steps(self) -> int | None:
        order = self.order
        steps = order.sampler.steps(order.global_batch_size, drop_remainder=order.drop_remainder)
        return steps  # type: ignore[no-any-return]

    def is_known(self, position: _At) -> bool:
        return self._has_ended(position.epoch) or self.global_step(position) < self._end

    def is_open_ended(self, position: _At) -> bool:
        return position.epoch in self._epochs and not self._has_ended(position.epoch)

    def prepare(self, position: _At) -> None:
        if self.is_known(position):
            return
        stride = self.order.global_batch_size
        if self.is_open_ended(position):
            last, count = (block := self._epochs[position.epoch][-1]).drawn, int(block.bounds[-1])
            assert last.order is not None
            self._add(
                last.order.block(last.first + count, last.digest_at(count), stride), 0, block.end
            )
        else:
            drawn = self.draw(self.seed, self.random_epoch(position.epoch))
            self._add(drawn.block(0, 0, stride) if isinstance(drawn, LongOrder) else drawn, 0, 0)

    def unasked(self, position: _At) -> tuple[Plan, _At]:
        if position.batch or (self.given and position.epoch == self._first):
            return self, position
        return self._anew(position.epoch, self.global_step(position))

    def lasting(self, position: _At) -> None:
        return None

    def towards(self, position: _At, step: int, now: int) -> tuple[Plan, _At]:
        """As for `data_ids`, the sampler is asked for the loader's current epoch, and no other."""
        if step >= now:
            self.prepare(position)
        if step >= self._end:
            raise Error(
                f"Step {step} lies in a later epoch, whose order your sampler has not given yet. "
                f"The steps up to {self._end - 1} are known."
            )
        if step < self._starts[0] or self._kept(found := self._at(step)) is None:
            raise Error(
                f"The order that your sampler gave for step {step} has not been kept. Restore a "
                "status from that epoch, and ask again."
            )
        return self, found

    def whole_epoch(self, position: _At, policy: ErrorPolicy) -> tuple[Plan, _At]:
        self.prepare(position)
        order = with_every_sample(self.order)
        if (drawn := self._block(position).drawn).order is not None:
            drawn = drawn.order.block(0, 0, order.global_batch_size)
        plan = SteeredPlan(self.length, order, self.draw, position.epoch, 0, (drawn, 0))
        return plan, plan.start

    def under_way(self, position: _At) -> tuple[Drawn, int] | None:
        """The order there if its epoch has one yet, and the samples of it that are done."""
        if not self.is_known(position) and not self.is_open_ended(position):
            return None
        drawn, bounds, first_batch = self._block(position)
        return drawn, int(bounds[position.batch - first_batch])

    def span(self, position: _At, most: int) -> Span:
        block, order = self._block(position), self.order
        drawn, remaining = block.drawn, block.end - position.batch
        bounds = block.bounds[-remaining - 1 :][: max(1, min(most, remaining - 1)) + 1]
        sizes = np.diff(bounds)
        stride, batches = int(sizes[0]), int(np.append(sizes != sizes[0], True).argmax())
        first, size = rows_of_shard(stride, order.shard_index, order.shard_count)
        indices = drawn.ids[np.add.outer(bounds[:batches] + first, np.arange(size)).ravel()]
        epoch, is_last = position.epoch, remaining == 1 and not drawn.goes_on
        number = self.random_epoch(epoch) * MOST_SAMPLES + drawn.first + int(bounds[0]) + first
        return Span(position, epoch, batches, size, indices, number, stride, is_last, [drawn.ids])

    def example(self, position: _At) -> Span:
        """The source's first items, for as long as the sampler is not to be asked."""
        if self.is_known(position) and (found := self.under_way(position)):
            indices = found[0].ids[found[1] :][: self.batch_size]
        else:
            indices = np.arange(self.batch_size, dtype=np.int64) % self.length
        size = len(indices)
        return Span(position, position.epoch, 1, size, indices, 0, size, False, [indices])

    def advance(self, position: _At, batches: int) -> _At:
        return self._at(self.global_step(position) + batches) if batches else position

    def epoch_of(self, position: _At) -> int:
        return position.epoch

    def batch_idx(self, position: _At) -> int:
        return position.batch

    def global_step(self, position: _At) -> int:
        return self._starts[position.epoch - self._first] + position.batch

    def remaining(self, position: _At) -> int | None:
        if not self._has_ended(position.epoch):
            return None
        return self._starts[position.epoch - self._first + 1] - self.global_step(position)

    def distance(self, start: _At, end: _At) -> int | None:
        return self.global_step(end) - self.global_step(start) if start <= end else None

    def next_epoch(self, position: _At) -> _At:
        if not self.is_known(position):  # The sampler is not asked for it.
            self._starts.append(self._starts[-1])
        return _At(position.epoch + 1, 0)

    def after_epoch(self, position: _At) -> tuple[Positions, _At]:
        """An epoch without a known end stays open in this plan, where a pass may still read it."""
        if self.is_open_ended(position):
            return self._anew(position.epoch + 1, self.global_step(position))
        return super().after_epoch(position)

    def random_epoch(self, epoch: int) -> int:
        return 0 if self.order.same_each_epoch else epoch

    def stand_in(self, span: Span, row: int, bad: Collection[int]) -> int | None:
        """Only what the sampler has chosen: it may have left the others out for a reason."""
        return stand_in_among(span.peers[0], self.seed, span.draw_number(row), bad)

    def _at(self, step: int) -> _At:
        place = bisect_right(self._starts, step) - 1
        return _At(self._first + place, step - self._starts[place])

    def _has_ended(self, epoch: int) -> bool:
        """Whether the step at which it ends is known."""
        return epoch - self._first + 1 < len(self._starts)

    def _anew(self, epoch: int, step: int) -> tuple[Plan, _At]:
        plan = SteeredPlan(self.length, self.order, self.draw, epoch, step)
        return plan, plan.start

    def _kept(self, position: _At) -> _Block | None:
        blocks = reversed(self._epochs.get(position.epoch, ()))
        return next((each for each in blocks if each.first_batch <= position.batch), None)

    def _block(self, position: _At) -> _Block:
        if (found := self._kept(position)) is None:
            raise Error(
                f"The order of epoch {position.epoch} is no longer known: it lies over "
                f"{_KEPT_BATCHES} batches behind the loader. Use a shorter prefetch()."
            )
        return found

    def _add(self, drawn: Drawn, done: int, first_batch: int) -> _Block:
        epoch = self._first + len(self._starts) - 1
        block = _Block(drawn, self._bounds(drawn, done), first_batch)
        if not block.end and not done:
            raise ValueError(
                f"drop_remainder=True leaves no batch: epoch {epoch} has {len(drawn.ids)} samples, "
                f"and a global batch {self.order.global_batch_size}. Use a smaller batch_size."
            )
        oldest = self._at(max(self._end - _KEPT_BATCHES, self._starts[0]))
        kept = {number: each for number, each in self._epochs.items() if number >= oldest.epoch}
        earlier = [each for each in kept.get(epoch, ()) if (epoch, each.end) > oldest]
        self._epochs = {**kept, epoch: [*earlier, block]}
        end = self._starts[-1] + block.end
        if not drawn.goes_on:
            self._starts.append(end)
        self._end = end
        return block

    def _bounds(self, drawn: Drawn, done: int) -> Indices:
        stride, total = self.order.global_batch_size, len(drawn.ids)
        if drawn.sizes is not None:
            bounds = np.append(0, np.cumsum(drawn.sizes))
        else:  # A status may be from another batch size, so a batch starts where it stands.
            starts = np.arange(0, done, stride), np.arange(done, total, stride)
            bounds = np.concatenate([*starts, [total]])
        if self.order.drop_remainder and bounds[-1] - bounds[-2] < stride and done < total:
            bounds = bounds[:-1]
        is_fixed = self.order.drop_remainder and drawn.sizes is not None
        if is_fixed and (odd := np.setdiff1d(np.diff(bounds), [stride])).size:
            raise ValueError(
                f"drop_remainder=True promises global batches of {stride}, and the sampler has "
                f"given one of {odd[0]}. Leave out drop_remainder."
            )
        return bounds.astype(np.int64)
