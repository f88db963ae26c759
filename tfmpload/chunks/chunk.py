"""The parent's side of some batches, from their indices until they are handed over."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfmpload.chunks.bad_samples import BadSamples
from tfmpload.chunks.checker import Checker, Rows
from tfmpload.chunks.layout import Forecast, Group, SlotLayout
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.probe import Probes
from tfmpload.chunks.profile import Profile
from tfmpload.chunks.request import Loaded, Overflow, Request
from tfmpload.errors import Error
from tfmpload.executor.buffer import Allocate, Work, task_ids
from tfmpload.executor.failure import ErrorPolicy, Failure
from tfmpload.executor.protocol import ALL_ROWS, Slot, Task
from tfmpload.plans.exclusions import Excluded
from tfmpload.plans.plan import Plan, Span
from tfmpload.samples.arrays import Array, Inference, aligned_copy, unpinned
from tfmpload.samples.draws import NO_PARAMS
from tfmpload.samples.hints import needs_coercion
from tfmpload.samples.spec import Shapes

# The states of a row. A pending one is waiting or running, and a left-out one is not needed.
_PENDING, _IN_SLOT, _IN_PIECE, _LEFT_OUT = range(4)


class Shared(NamedTuple):
    """What all chunks of one loader have in common."""

    options: LoadOptions
    policy: ErrorPolicy
    checker: Checker
    forecast: Forecast
    probes: Probes
    profile: Profile
    params: str = NO_PARAMS
    keeps_empty: bool = False  # A shard's batch that has lost all its samples comes without rows.
    excluded: Excluded | None = None


class Chunk(Work):
    """The batches of one span, in one slot. It hands them out in order, as they are finished.

    What doesn't fit the slot arrives in pieces, and a bad row is mended where it lies.

    The dispatcher calls the methods of `Work`, and the consumer `check` and `skip`, all under the
    buffer's lock. `take` needs no lock, because nothing changes a batch that has passed `check`.
    """

    def __init__(self, shared: Shared, plan: Plan, span: Span) -> None:
        super().__init__(len(span.indices), max(span.size, 1), shared.options.is_rowwise)
        self.plan, self.span = plan, span
        self.position = span.position  # Of the next batch to be taken.
        self._next = 0  # That batch's number.
        self._counted = 0  # The batches whose samples the checker has counted.
        self._options, _, self._checker, self._forecast, self._probes = shared[:5]
        self._profile, self._params = shared.profile, shared.params
        self._keeps_empty = shared.keeps_empty and plan.is_sharded
        self._states = bytearray(self.size)
        source, on_error = shared.options.source, shared.policy.on_error
        self._allows_none = shared.policy.allows_none
        self._bad = BadSamples(source, on_error, plan, span, shared.excluded)
        self._bad.must_keep_one &= not self._keeps_empty
        self._slot: Slot | None = None
        self._layout: SlotLayout | None = None
        self._tables: list[Array] = []
        self._shapes: list[Shapes] = []  # Of each batch's arrays in the slot.
        self._pieces: dict[int, list[Overflow]] = {}  # By batch.
        self._settled = -1  # The latest batch whose rows have been held to the hints.
        self._singly: frozenset[int] = frozenset()
        if shared.excluded is not None:
            for row in self._bad.exclude():
                self._leave_out(range(row, row + 1))
            for batch in self._bad.fatal:
                self._stop_loading(batch)

    @property
    def left(self) -> int:
        """The batches that have not been taken."""
        return self.span.batches - self._next

    @property
    def is_ready(self) -> bool:
        start = self._next * self.stride
        return self._states.find(_PENDING, start, start + self.stride) < 0

    @property
    def is_dropped(self) -> bool:
        """Whether `on_error` and the exclusions have left no sample of the next batch."""
        return self._bad.has_dropped_all(self._next)

    @property
    def nbytes(self) -> int | None:
        nbytes = self._forecast.batch_bytes(self.span.size)
        return nbytes and nbytes * self.left

    @property
    def loaded_shapes(self) -> Shapes | None:
        """Of the next batch, which is made whole and is ready. None if it has failed."""
        if pieces := self._pieces.get(self._next):
            return tuple([array.shape for array in pieces[0].arrays])
        return self._shapes[self._next] if self._rows_in(self._next, _IN_SLOT) else None

    def ready_batches(self) -> int:
        starts = range(self._next * self.stride, self.span.batches * self.stride, self.stride)
        return sum(self._states.find(_PENDING, start, start + self.stride) < 0 for start in starts)

    # Loading.

    def name(self, row: int) -> str:
        return self._bad.name(row)

    def task_for(self, rows: list[int], allocate: Allocate) -> Task:
        span = self.span
        # Only a piece shows which axes `Pad` has padded, so the first whole batch must be one.
        if self._slot is None and (self.divisible or self._checker.first is not None):
            self._reserve_slot(allocate)
        is_unbroken = rows[-1] - rows[0] < len(rows)
        request = Request(
            self.plan.seed,
            span.epoch,
            span.size,
            span.first_draw,
            span.draw_stride,
            self._bad.indices[slice(rows[0], rows[-1] + 1) if is_unbroken else rows],
            self._slot and self._slot.address,
            self._layout,
            self._checker.declared,
            self._checker.hints,
            self._params,
            self._singly,
            self._checker.expected if self._singly and self._options.collate else None,
            self._probes.offer(len(rows)),
            self._profile.is_wanted,
            self._allows_none,
        )
        in_place = self._slot is not None and self._forecast.has_little_text(span.size)
        return Task(next(task_ids), rows, request, in_place)

    def accept(self, rows: list[int], result: Loaded | None) -> None:
        batch = rows[0] // self.stride
        if result is None:
            self._set_state(rows, _IN_SLOT)
        elif result.too_large:
            self._bad.give_up(batch, no_room(self.span.size, result.too_large))
            self._stop_loading(batch)
        else:
            if result.profile is not None:
                self._profile.add(result.profile)
            failed = {row for row, _ in result.failures}
            if self.divisible:
                self._accept_rows(batch, rows, result)
            elif failed:
                self.requeue(row for row in rows if row not in failed)
            else:
                self._accept_batch(batch, rows, result)
            for row, failure in result.failures:
                self.fail(row, failure)

    def fail(self, row: int, failure: Failure, *, is_undecided: bool = False) -> None:
        batch = self.batch_of(row)
        self.reset_crashes(row)
        if row < 0 and self._options.load_batches and batch not in self._singly:
            self._singly |= {batch}
        elif self._bad.add(row, failure, is_undecided=is_undecided):
            self._states[row] = _PENDING
            self.requeue([row])
        elif row >= 0:
            self._states[row] = _LEFT_OUT
        if batch in self._bad.fatal:
            self._stop_loading(batch)

    def requeue(self, rows: Iterable[int]) -> None:
        super().requeue(row for row in rows if self._states[row] == _PENDING)

    # Handing over.

    def check(self, most: int) -> int:
        """How many batches, up to `most`, can be taken as a group. The next one must be ready.

        Samples that don't fit are found here. Returns 0 if some rows must be loaded first.
        """
        if not (count := self._count_regular(most)):
            if not self._reload_unsettled():
                self._reject_misfits()
            return int(self.is_ready)
        uncounted = self._next + count - max(self._counted, self._next)
        self._count(self._next + count, uncounted * self.span.size)
        return count

    def take(self, count: int, *, can_share: bool) -> Group:
        """Takes what `check` has allowed. Unless `can_share`, it keeps no other batch alive."""
        batch, expected = self._next, self._checker.expected
        if batch in self._bad.fatal:
            raise self._bad.fatal[batch].error
        has_no_rows = self.is_dropped or not self.span.size
        if (has_no_rows and self._checker.first is None) or (
            self.is_dropped and not self._keeps_empty
        ):
            self._move_on(1)
            return Group.dropped(self.span.ends_epoch, self._bad.pop_tolerated(batch))
        assert expected is not None
        if self._is_in_slot(batch):
            tables, shapes = self._from_slot(count, can_share), self._shapes[batch : batch + count]
        else:
            arrays = self._assembled(can_share)
            tables = [array.reshape(1, array.size) for array in arrays]
            shapes = [tuple([array.shape for array in arrays])]
        bad = self._bad.pop_tolerated(batch)
        if self._probes.needs_one and self.span.size and not bad and self._bad.is_as_planned(batch):
            row, rows = batch * self.stride, 1 if self.divisible else self.stride
            self._probes.choose(self.plan, self.span, slice(row, row + rows))
        self._pieces.pop(batch, None)
        self._move_on(count)
        indices, numbers = self._bad.indices_in, range(batch, batch + count)
        return Group(expected, tables, shapes, self.span.ends_epoch, bad, indices, numbers)

    def skip(self, count: int) -> None:
        self._leave_out(range(self._next * self.stride, (self._next + count) * self.stride))
        self._move_on(count)

    def _move_on(self, count: int) -> None:
        self._next += count
        self.position = self.plan.advance(self.position, count)

    def _reserve_slot(self, allocate: Allocate) -> None:
        span = self.span
        layout = self._forecast.layout(span.batches, span.size)
        if layout is not None and (slot := allocate(layout.nbytes)) is not None:
            self._slot, self._layout, self._tables = slot, layout, layout.tables(slot.memory)
            shapes = tuple([(span.size, *shape) for shape in layout.spec.shapes])
            self._shapes = [shapes] * span.batches  # A batch that is made whole brings its own.

    def _accept_rows(self, batch: int, rows: list[int], result: Loaded) -> None:
        self._set_state(rows, _IN_SLOT)
        in_slot = len(rows) - len(result.failures)
        for piece in result.pieces:
            self._set_state(piece.rows, _IN_PIECE)
            self._pieces.setdefault(batch, []).append(piece)
            in_slot -= len(piece.rows)
        for leaf, text in result.texts:
            self._tables[leaf].reshape(self.size, *text.shape[1:])[rows] = text
        commonest = max(result.pieces, key=lambda piece: len(piece.rows), default=None)
        if commonest is not None and len(commonest.rows) > in_slot:
            self._forecast.observe(commonest.spec, commonest.spec.shapes)
            self._forecast.observe_text(commonest.arrays, len(commonest.rows))
        elif result.texts:
            self._forecast.observe_text([text for _, text in result.texts], len(rows))

    def _accept_batch(self, batch: int, rows: list[int], result: Loaded) -> None:
        if result.shapes is not None:
            assert self._layout is not None
            spec, shapes = self._layout.spec, result.shapes
            self._shapes[batch], arrays = shapes, [text for _, text in result.texts]
            for leaf, text in result.texts:
                self._tables[leaf][batch, : text.size] = text
        else:
            self._pieces[batch] = [piece] = list(result.pieces)
            spec, arrays = piece.spec.without_sizes, piece.arrays
            shapes = tuple([array.shape for array in arrays])
        self._set_state(rows, _IN_PIECE if result.pieces else _IN_SLOT)
        if not self.span.ends_epoch or self.nbytes is None:  # The last one may be short.
            self._forecast.observe(spec, shapes)
            self._forecast.observe_text(arrays, len(rows))

    def _set_state(self, rows: list[int], state: int) -> None:
        if rows[-1] - rows[0] < len(rows):
            self._states[rows[0] : rows[-1] + 1] = bytes([state]) * len(rows)
        else:
            for row in rows:
                self._states[row] = state

    def _rows_in(self, batch: int, state: int) -> list[int]:
        start = batch * self.stride
        states = self._states[start : start + self.stride]
        return [row for row, own in enumerate(states, start) if own == state]

    def _stop_loading(self, batch: int) -> None:
        """The batch will raise. Only rows before the fatal one can still change with what."""
        row, rows = self._bad.fatal[batch].row, self.companions(ALL_ROWS - batch)
        if row < 0 or not self.divisible:
            self._leave_out(rows)
        # Before the first batch, the other rows still have to show what the batches are like.
        elif self._checker.first is not None or self.crashed or self._crash_counts:
            self._leave_out(range(row + 1, rows.stop))

    def _leave_out(self, rows: range) -> None:
        self._states[rows.start : rows.stop] = bytes([_LEFT_OUT]) * len(rows)
        del self.waiting[self.waiting_places(rows)]

    def _is_in_slot(self, batch: int) -> bool:
        start = batch * self.stride
        return self._states.count(_IN_SLOT, start, start + self.stride) == self.stride

    def _count_regular(self, most: int) -> int:
        """The next batches that lie wholly in the slot, fit, and have had no bad sample."""
        layout, checker, first = self._layout, self._checker, self._next
        if layout is None or checker.first is None or needs_coercion(layout.spec, checker.hints):
            return 0
        states = self._states[first * self.stride : (first + most) * self.stride]
        count = (len(states) - len(states.lstrip(bytes([_IN_SLOT])))) // self.stride
        for batch in (*self._bad.tolerated, *self._bad.fatal):
            count = min(count, batch - first) if batch >= first else count
        if self.divisible:
            return 0 if checker.objection(layout.spec) else count
        for place, shapes in enumerate(self._shapes[first : first + count]):
            if checker.objection(layout.spec, shapes):
                return place
        return count

    def _count(self, batches: int, fitting: int, misfits: int = 0) -> bool:
        """Each batch counts once. Its stand-ins don't, as they are picked until one fits."""
        is_counted, self._counted = batches <= self._counted, batches
        if is_counted:
            return True
        return self._checker.count(fitting, misfits)

    def _reload_unsettled(self) -> bool:
        """Rows that were loaded before the hints were known may have another form now."""
        batch = self._next
        unsettled = self._checker.unsettled(self._groups()) if self._settled < batch else []
        self._settled, specs = batch, [spec for spec, _ in unsettled]
        self._pieces[batch] = [p for p in self._pieces.get(batch, []) if p.spec not in specs]
        for _, rows in unsettled:
            self._load_again(rows)
        return bool(unsettled)

    def _load_again(self, rows: list[int]) -> None:
        self._set_state(sorted(rows), _PENDING)
        self.requeue(rows)

    def _groups(self) -> list[Rows]:
        """The loaded rows of the next batch, by spec."""
        batch, fatal = self._next, self._bad.fatal.get(self._next)
        groups: list[Rows] = [(piece.spec, piece.rows) for piece in self._pieces.get(batch, [])]
        if self._layout is not None:
            groups.append((self._layout.spec, self._rows_in(batch, _IN_SLOT)))
        # Which rows after a fatal one have been loaded is a matter of timing.
        end = fatal.row if fatal and self._checker.first is not None else self.size
        return [(spec, own) for spec, rows in groups if (own := [r for r in rows if r < end])]

    def _reject_misfits(self) -> None:
        batch = self._next
        fitting, misfits = self._check_rows() if self.divisible else self._check_batch()
        is_decided = self._count(batch + 1, fitting, len(misfits))
        for row, objection in sorted(misfits.items()):
            self.fail(row, Failure(objection), is_undecided=not is_decided)

    def _check_rows(self) -> tuple[int, dict[int, str]]:
        """How many rows of the next batch fit, and the objections to the others."""
        batch, groups = self._next, self._groups()
        has_failed, pieces = batch in self._bad.fatal, self._pieces.get(batch, [])
        objections = self._checker.misfits(groups, self.span.size, has_failed=has_failed)
        self._pieces[batch] = [piece for piece in pieces if piece.spec not in objections]
        misfits = {row: objections[s] for s, rows in groups if s in objections for row in rows}
        return sum(len(rows) for _, rows in groups) - len(misfits), misfits

    def _check_batch(self) -> tuple[int, dict[int, str]]:
        """The same for a batch that is made whole. Unless it has one row, none can be blamed."""
        batch = self._next
        if batch in self._bad.fatal or not self.size or self.is_dropped:
            return 0, {}
        if self._pieces.get(batch):
            [(spec, rows, _)] = self._pieces[batch]
        else:
            assert self._layout is not None
            spec, rows = self._layout.spec, self._rows_in(batch, _IN_SLOT)
        if (objection := self._checker.objection(spec, self.loaded_shapes)) is None:
            self._checker.adopt(spec)
            return len(rows), {}
        self._pieces.pop(batch, None)
        if len(rows) == 1:
            return 0, {rows[0]: objection}
        is_from_python = any(leaf.origin is Inference.PYTHON for leaf in spec.leaves)
        # `Pad` makes floats of all whole numbers beside one float, which may be the odd one.
        if self._options.collate and batch not in self._singly and is_from_python:
            self._singly |= {batch}
            self._load_again(rows)
        else:
            self._bad.add(ALL_ROWS - batch, Failure(objection))
        return 0, {}

    def _from_slot(self, count: int, can_share: bool) -> list[Array]:
        tables = [table[self._next : self._next + count] for table in self._tables]
        if count == 1:
            pairs = zip(tables, self._shapes[self._next], strict=True)
            tables = [table[:, : math.prod(shape)] for table, shape in pairs]
        if self.span.batches > 1 and not can_share:
            return [aligned_copy(table) for table in tables]
        nbytes = sum([table.nbytes for table in tables])
        return [unpinned(table, nbytes) for table in tables]

    def _assembled(self, can_share: bool) -> list[Array]:
        """The arrays of the next batch, which is not simply in the slot."""
        batch, size, first = self._next, self.span.size, self._checker.first
        assert first is not None
        if not size or self.is_dropped:
            return [
                np.zeros(shape and (0, *(each or 0 for each in shape[1:])), dtype)
                for dtype, shape, _ in first.leaves
            ]
        pieces = self._pieces.get(batch, [])
        if self._rows_in(batch, _IN_SLOT):
            pairs = zip(self._from_slot(1, can_share), self._shapes[batch], strict=True)
            arrays = [table.reshape(shape) for table, shape in pairs]
        elif len(pieces) == 1:
            return pieces[0].arrays
        else:
            arrays = pieces[0].spec.empty(size)
        for _, rows, parts in pieces:
            for array, part in zip(arrays, parts, strict=True):
                array[np.subtract(rows, batch * size)] = part
        if self.divisible and (dropped := self._rows_in(batch, _LEFT_OUT)):
            arrays = [
                aligned_copy(np.delete(a, np.subtract(dropped, batch * size), 0)) for a in arrays
            ]
        return arrays


def no_room(rows: int, nbytes: int) -> Error:
    return Error(
        f"A batch of {rows} takes {nbytes / 1e9:.2f} GB, and there is not enough memory available "
        "to load one while another is in use. Use a smaller batch_size, or smaller samples: "
        "for example uint8, converted in the model."
    )
