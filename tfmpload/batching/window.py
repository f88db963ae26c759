"""Keeps the buffer filled with the batches that follow the one last asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import cast

import numpy as np

from tfmpload.batching.pending import Batch, PendingBatch
from tfmpload.batching.run import PendingRun, Room, power_of_two_in, run_length
from tfmpload.batching.seat import SMALL_BYTES
from tfmpload.batching.stream import Stream
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.inline import InlineBuffer
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.arrays import stacked

AnyBuffer = Buffer | InlineBuffer
GivesUp = Callable[[], bool]


class Window:
    """The batches in a buffer, for one reader at a time."""

    def __init__(self, buffer: AnyBuffer, stream: Stream) -> None:
        self._buffer, self._stream = buffer, stream
        self._capacity = self._low_mark = 0
        self._can_share = False

    def load_from(self, plan: Plan, position: Position, spare: int = 0) -> None:
        """`spare` batches are about to leave the window."""
        size = self._stream.size_of(plan.order.batch_size)
        self._capacity = capacity = self._buffer.capacity(size)
        # A refill wakes the buffer's thread and the workers just as the model starts its step.
        # So where there are batches to spare, it waits until several are missing.
        self._low_mark = capacity - max(capacity - self._buffer.needed(size), 0) // 3
        self._seek(plan, position, capacity)
        following = self._entries[-1].step.following
        missing = capacity + spare - plan.distance(position, following)
        if self._stream.changes_each_epoch:
            missing = min(missing, plan.remaining(following) * (following.epoch == position.epoch))
        if missing > 0:
            self._refill(plan, following, missing)

    def _refill(self, plan: Plan, position: Position, missing: int) -> None:
        middle = self._entries[len(self._entries) // 2]
        to_spare = self._capacity - self._low_mark if middle.done else 0
        room = Room(self._capacity, to_spare if self._can_share else 0, self._can_share)
        longest = run_length(self._stream, plan, self._buffer.seconds_per_row, room)
        fresh: list[PendingBatch] = []
        while missing >= longest:
            # An epoch's last batch may be short, and is never part of a run.
            count = power_of_two_in(min(longest, plan.remaining(position) - 1))
            fresh.append(self._pending(plan, position, count))
            position, missing = fresh[-1].step.following, missing - count
        if fresh:
            self._buffer.extend(fresh, can_wait=to_spare > 0)

    def take(
        self, plan: Plan, position: Position, gives_up: GivesUp, most: int | None
    ) -> Batch | None:
        """See `Feed.take`."""
        if self._stream.first is None and not plan.step(position).indices:
            self.learn_spec(plan, position, gives_up)
        entries, self._can_share = self._entries, most is not None and self._buffer.has_slots
        if not self._is_at(plan, position) or (
            len(entries) < self._capacity and not entries[0].done
        ):
            self.load_from(plan, position)
        if (pending := self._settled(gives_up)) is None:
            return None
        if len(self._entries) <= self._low_mark:
            self.load_from(plan, position, spare=1)
        if isinstance(pending, PendingRun):
            batch = pending.take(most)
            if pending.is_used_up:
                self._pop()
            return batch
        self._pop()
        batch = pending.finish() if pending.size else self._empty(pending)
        if most is None:
            return batch
        # A group counts as loaded ahead until the next call, so it must leave room to load.
        return self._grouped(batch, min(most, self._capacity // 2, plan.remaining(position) - 1))

    def learn_spec(self, plan: Plan, position: Position, gives_up: GivesUp) -> None:
        """Loads the batch at this position for the stream to learn from, and leaves it there."""
        self._seek(plan, position, len(self._entries))
        kept = list(self._entries)
        if not kept[0].size:  # A shard's part without rows shows nothing, so borrow a sample.
            borrowed = plan.indices(position.epoch, position.offset, position.offset + 1).tolist()
            step = kept[0].step._replace(first=position.offset, indices=borrowed)
            self._buffer.rearrange([PendingBatch(self._stream, plan, step), *kept])
        try:
            if (pending := self._settled(gives_up)) and self._stream.first is None:
                kept = []
                pending.finish()  # No sample has loaded, so this raises.
        finally:
            self._buffer.rearrange(list(kept))

    @property
    def _entries(self) -> deque[PendingBatch]:
        return cast("deque[PendingBatch]", self._buffer.window)

    def _pending(self, plan: Plan, position: Position, batches: int = 1) -> PendingBatch:
        if batches > 1:
            return PendingRun(self._stream, plan, position, batches)
        return PendingBatch(self._stream, plan, plan.step(position))

    def _pop(self) -> None:
        with self._buffer.lock:
            self._entries.popleft()

    def _is_at(self, plan: Plan, position: Position) -> bool:
        entries = self._entries
        return bool(entries) and entries[0].plan is plan and entries[0].step.position == position

    def _seek(self, plan: Plan, position: Position, capacity: int) -> None:
        """Makes the window start here. What it holds of the batches that follow is kept."""
        if self._is_at(plan, position):
            return
        known = {each.step.position: each for each in self._entries if each.plan is plan}
        last = max(known, default=position)
        wanted = [known.get(position) or self._pending(plan, position)]
        while (at := wanted[-1].step.following) <= last and plan.distance(position, at) < capacity:
            wanted.append(known.get(at) or self._pending(plan, at))
        self._buffer.rearrange(list(wanted))

    def _settled(self, gives_up: GivesUp) -> PendingBatch | None:
        """The first entry, once nothing more is to be loaded for it."""
        while (pending := cast("PendingBatch | None", self._buffer.front(gives_up))) is not None:
            with self._buffer.lock:
                if isinstance(pending, PendingRun) and not pending.fits_in_slot:
                    self._buffer.rearrange([*pending.batches(), *list(self._entries)[1:]])
                    continue
                pending.check()
                if pending.done:
                    return pending
        return None

    def _grouped(self, first: Batch, most: int) -> Batch:
        members, step, entries = [first.arrays], first.step, self._entries
        shapes = [array.shape for array in first.arrays]
        if sum(array.nbytes for array in first.arrays) > SMALL_BYTES:
            most = 1
        with self._buffer.lock:
            while len(members) < most and entries and not isinstance(entries[0], PendingRun):
                arrays = entries[0].plain_arrays()
                if arrays is None or [array.shape for array in arrays] != shapes:
                    break
                members.append(arrays)
                step = step._replace(following=entries.popleft().step.following)
        stacks = [stacked(parts) for parts in zip(*members, strict=True)]
        return Batch(step, first.spec, stacks, first.errors)

    def _empty(self, pending: PendingBatch) -> Batch:
        spec = self._stream.first
        assert spec is not None
        arrays = [
            np.zeros(shape and (0, *(size or 0 for size in shape[1:])), dtype)
            for dtype, shape in spec.leaves
        ]
        return Batch(pending.step, spec, arrays, {})
