"""Several batches in one slot, so that they pay for the bookkeeping only once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tfmpload.batching.job import Piece
from tfmpload.batching.pending import Batch, PendingBatch
from tfmpload.batching.seat import SMALL_BYTES
from tfmpload.batching.stream import Stream
from tfmpload.executor.work import Failure
from tfmpload.order.plan import Plan, Position, Step
from tfmpload.samples.arrays import aligned_copy, unpinned
from tfmpload.samples.spec import Spec

_MOST_COPIED_BYTES = 8 << 20
# Batches that are not copied out of their run keep each other's memory alive.
_MOST_SHARED_BYTES = 96 << 20
_MOST_SHARED_BATCHES = 16
_RUNS_PER_BUFFER = 3  # One is being read, one is being loaded, and one waits for a worker.
_RUNS_PER_EPOCH = 8
_QUICK_SECONDS = 0.05


class Room(NamedTuple):
    """What the buffer and its reader allow a run."""

    capacity: int
    unhurried: int  # So many batches will be loaded before anybody asks for them.
    can_share: bool  # See `most_together`.


def can_form_runs(stream: Stream, plan: Plan, spec: Spec) -> bool:
    has_text = any(leaf.dtype.hasobject for leaf in spec.leaves)
    is_long = plan.steps >= _RUNS_PER_EPOCH * 2
    return stream.is_rowwise and plan.order.shard_count == 1 and is_long and not has_text


def most_together(nbytes: int, *, can_share: bool) -> int:
    """How many batches of this size a run or a group may hold.

    `can_share` says that the reader takes groups out of slots, so that large batches need no copy.
    """
    if nbytes <= SMALL_BYTES:
        return _MOST_COPIED_BYTES // nbytes
    return max(1, min(_MOST_SHARED_BATCHES, _MOST_SHARED_BYTES // nbytes)) if can_share else 1


def run_length(stream: Stream, plan: Plan, seconds_per_row: float | None, room: Room) -> int:
    """How many batches are worth loading as one run; 1 for none.

    A run is handed over only when it is whole. So it must be quick to load, or unhurried.
    """
    spec, size = stream.forecast, plan.order.batch_size
    if spec is None or seconds_per_row is None or not can_form_runs(stream, plan, spec):
        return 1
    count = min(
        max(_QUICK_SECONDS / (seconds_per_row * size), room.unhurried),
        most_together(spec.nbytes(size) + 1, can_share=room.can_share),
        room.capacity // _RUNS_PER_BUFFER,
        plan.steps // _RUNS_PER_EPOCH,
    )
    return power_of_two_in(int(count))


def power_of_two_in(count: int) -> int:
    """Such lengths keep the sizes of slots few, so that they are reused."""
    return 1 << max(count, 1).bit_length() - 1


class PendingRun(PendingBatch):
    """It knows no policy: if anything is out of the ordinary, it falls apart into its batches."""

    def __init__(self, stream: Stream, plan: Plan, position: Position, batches: int) -> None:
        epoch, offset = position
        end = offset + batches * plan.order.batch_size
        indices = plan.indices(epoch, offset, end).tolist()
        super().__init__(stream, plan, Step(position, Position(epoch, end), offset, indices))
        self._failures: dict[int, Failure] = {}

    @property
    def is_used_up(self) -> bool:
        return self.step.position == self.step.following

    def fail(self, row: int, failure: Failure) -> None:
        self._failures[row] = failure
        self.waiting = []

    def requeue(self, rows: Iterable[int]) -> None:
        if not self._failures:
            super().requeue(rows)

    def check(self) -> None:
        pass

    def take(self, most: int | None) -> Batch:
        """The next batch of a plain run; with `most`, a group. See `Feed.take`."""
        assert self._seat is not None
        step, size = self.step, self.plan.order.batch_size
        start = step.position.offset - step.first
        stop = min(start + (most or 1) * size, self.size)
        arrays = self._seat.part(start, stop).views()
        if most is None:  # Who keeps one batch must not keep them all.
            arrays = [aligned_copy(array) for array in arrays]
        else:
            arrays = [a.reshape((stop - start) // size, size, *a.shape[1:]) for a in arrays]
            whole = sum(array.nbytes for array in arrays)
            arrays = [unpinned(array, whole) for array in arrays]
        reached = Position(step.position.epoch, step.first + stop)
        self.step = step._replace(position=reached)
        return Batch(step._replace(following=reached), self.stream.nesting, arrays, {})

    def batches(self) -> list[PendingBatch]:
        """What is left of it as single batches, which keep what is loaded, where it lies."""
        batches, position, in_slot = [], self.step.position, set(self._in_slot)
        while position != self.step.following:
            batches.append(batch := PendingBatch(self.stream, self.plan, self.plan.step(position)))
            start, position = position.offset - self.step.first, batch.step.following
            own = range(start, start + batch.size)
            batch.inherit(
                self._seat and self._seat.part(own.start, own.stop),
                [row - start for row in own if row in in_slot],
                [part for piece in self._pieces if (part := _part(piece, own)).rows],
                {row - start: failure for row, failure in self._failures.items() if row in own},
            )
        return batches


def _part(piece: Piece, own: range) -> Piece:
    places = [place for place, row in enumerate(piece.rows) if own.start <= row < own.stop]
    rows = [piece.rows[place] - own.start for place in places]
    return Piece(piece.spec, rows, [array[places] for array in piece.arrays])
