"""The plan for a sampler of the user's own, which is asked for each epoch's order in turn."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from tfmpload.errors import Error
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.plans.plan import Plan, Span, rows_of_shard
from tfmpload.plans.sampler import Order, with_every_sample
from tfmpload.plans.sized import stand_in_among
from tfmpload.samples.hashing import Indices

MOST_SAMPLES = 2**32  # In an epoch.

_KEPT_BATCHES = 4096  # So far may the consumer lag behind the loader's reader, beyond an epoch.


class Drawn(NamedTuple):
    """What a sampler has given for an epoch."""

    ids: Indices
    sizes: Indices | None = None  # Of its batches, if it has formed those itself.


class _Epoch(NamedTuple):
    drawn: Drawn
    bounds: Indices  # Where each global batch starts, and where the last one ends.


class _At(NamedTuple):
    epoch: int
    batch: int


Draw = Callable[[int, int], Drawn]  # From the seed and the epoch.


class SteeredPlan(Plan):
    """One history of orders, from `epoch` on. The consumer adds to it, and any thread may look.

    `step` is the batches before that epoch. `given` is its order, and the samples that are done.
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
    ) -> None:
        self.length, self.order, self.draw, self.given = length, order, draw, given
        self.seed, self.batch_size = order.seed, order.batch_size
        self.is_sharded = order.shard_count > 1
        self.has_only_full_batches = order.drop_remainder
        self._first, self._starts = epoch, [step]  # The step at which each epoch starts.
        self._epochs: dict[int, _Epoch] = {}
        self.start = _At(epoch, 0)
        if given is not None:
            done = int(np.searchsorted(self._add(*given).bounds, given[1]))
            self.start = self._at(min(step + done, self._starts[-1]))

    def expected_steps(self) -> int | None:
        order = self.order
        steps = order.sampler.steps(order.global_batch_size, drop_remainder=order.drop_remainder)
        return steps  # type: ignore[no-any-return]

    def is_known(self, position: _At) -> bool:
        return position.epoch - self._first + 1 < len(self._starts)

    def prepare(self, position: _At) -> None:
        if not self.is_known(position):
            self._add(self.draw(self.seed, self._random_epoch(position.epoch)), 0)

    def unasked(self, position: _At) -> tuple[Plan, _At]:
        if position.batch or (self.given and position.epoch == self._first):
            return self, position
        plan = SteeredPlan(
            self.length, self.order, self.draw, position.epoch, self.global_step(position)
        )
        return plan, plan.start

    def lasting(self, position: _At) -> None:
        return None

    def towards(self, position: _At, step: int, now: int) -> tuple[Plan, _At]:
        """As for `data_ids`, the sampler is asked for the loader's current epoch, and no other."""
        if step >= now:
            self.prepare(position)
        if step >= self._starts[-1]:
            raise Error(
                f"Step {step} lies in a later epoch, whose order your sampler has not given yet. "
                f"The steps up to {self._starts[-1] - 1} are known."
            )
        if step < self._starts[0] or (found := self._at(step)).epoch not in self._epochs:
            raise Error(
                f"The order that your sampler gave for step {step} has not been kept. Restore a "
                "status from that epoch, and ask again."
            )
        return self, found

    def whole_epoch(self, position: _At, policy: ErrorPolicy) -> tuple[Plan, _At]:
        self.prepare(position)
        order = with_every_sample(self.order)
        given = self._epoch(position).drawn, 0
        plan = SteeredPlan(self.length, order, self.draw, position.epoch, 0, given)
        return plan, plan.start

    def under_way(self, position: _At) -> tuple[Drawn, int] | None:
        """The order of the position's epoch if it has one yet, and the samples that are done."""
        if not self.is_known(position):
            return None
        drawn, bounds = self._epoch(position)
        return drawn, int(bounds[position.batch])

    def span(self, position: _At, most: int) -> Span:
        (drawn, bounds), order = self._epoch(position), self.order
        remaining = len(bounds) - 1 - position.batch
        bounds = bounds[position.batch :][: max(1, min(most, remaining - 1)) + 1]
        sizes = np.diff(bounds)
        stride, batches = int(sizes[0]), int(np.append(sizes != sizes[0], True).argmax())
        first, size = rows_of_shard(stride, order.shard_index, order.shard_count)
        indices = drawn.ids[np.add.outer(bounds[:batches] + first, np.arange(size)).ravel()]
        number = self._random_epoch(position.epoch) * MOST_SAMPLES + int(bounds[0]) + first
        epoch, is_last = position.epoch, remaining == 1
        return Span(position, epoch, batches, size, indices, number, stride, is_last, [drawn.ids])

    def example(self, position: _At) -> Span:
        """The source's first items, for as long as the sampler is not to be asked."""
        if found := self.under_way(position):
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
        if not self.is_known(position):
            return None
        return self._starts[position.epoch - self._first + 1] - self.global_step(position)

    def distance(self, start: _At, end: _At) -> int | None:
        return self.global_step(end) - self.global_step(start) if start <= end else None

    def next_epoch(self, position: _At) -> _At:
        if not self.is_known(position):  # The sampler is not asked for it.
            self._starts.append(self._starts[-1])
        return _At(position.epoch + 1, 0)

    def stand_in(self, span: Span, row: int, bad: Collection[int]) -> int | None:
        """Only what the sampler has chosen: it may have left the others out for a reason."""
        return stand_in_among(span.peers[0], self.seed, span.draw_number(row), bad)

    def _at(self, step: int) -> _At:
        place = bisect_right(self._starts, step) - 1
        return _At(self._first + place, step - self._starts[place])

    def _epoch(self, position: _At) -> _Epoch:
        if (found := self._epochs.get(position.epoch)) is None:
            raise Error(
                f"The order of epoch {position.epoch} is no longer known: it lies over "
                f"{_KEPT_BATCHES} batches behind the loader. Use a shorter prefetch()."
            )
        return found

    def _add(self, drawn: Drawn, done: int) -> _Epoch:
        epoch, bounds = self._first + len(self._starts) - 1, self._bounds(drawn, done)
        if len(bounds) == 1 and not done:
            raise ValueError(
                f"drop_remainder=True leaves no batch: epoch {epoch} has {len(drawn.ids)} samples, "
                f"and a global batch {self.order.global_batch_size}. Use a smaller batch_size."
            )
        oldest = self._at(max(self._starts[-1] - _KEPT_BATCHES, self._starts[0])).epoch
        kept = {number: each for number, each in self._epochs.items() if number >= oldest}
        self._epochs = {**kept, epoch: _Epoch(drawn, bounds)}
        self._starts.append(self._starts[-1] + len(bounds) - 1)
        return self._epochs[epoch]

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

    def _random_epoch(self, epoch: int) -> int:
        return 0 if self.order.same_each_epoch else epoch
