"""The parent's side of a batch, from its indices until it is handed over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfmpload.batching.job import Loaded, Piece, Request
from tfmpload.batching.seat import Seat
from tfmpload.batching.stream import Stream
from tfmpload.errors import Error, SampleError
from tfmpload.executor.protocol import ALL_ROWS, Task
from tfmpload.executor.work import Allocate, Failure, Work, short_repr, task_ids
from tfmpload.order.plan import Plan, Step
from tfmpload.samples.arrays import Array, aligned_copy
from tfmpload.samples.contract import difference, unlike_the_others
from tfmpload.samples.spec import Spec

_MOST_STAND_INS = 20
_UNDECIDED = (
    "As many samples so far are like this one as like the others, so on_error can't tell which "
    "are the bad ones. Pass output_signature, or raise an exception in load() for a bad sample."
)


class Batch(NamedTuple):
    step: Step
    spec: Spec  # It gives the nesting; the shapes are the arrays'.
    arrays: list[Array]
    errors: dict[int, SampleError]  # Of its replaced or dropped samples, by their offset.

    def nested(self) -> Any:
        return self.spec.build(self.arrays)


class PendingBatch(Work):
    def __init__(self, stream: Stream, plan: Plan, step: Step) -> None:
        super().__init__(len(step.indices))
        self.stream, self.plan, self.step = stream, plan, step
        self._indices = step.indices
        self._seat: Seat | None = None
        self._in_slot: list[int] = []
        self._texts: list[tuple[list[int], dict[int, Array]]] = []
        self._pieces: list[Piece] = []
        self._tolerated: dict[int, SampleError] = {}
        self._tried: dict[int, set[int]] = {}
        self._fatal: tuple[int, Error] | None = None
        self._singly = self._is_counted = False
        self._edition = stream.edition

    @property
    def divisible(self) -> bool:
        return self.stream.is_rowwise

    @property
    def nbytes(self) -> int | None:
        return self.stream.size_of(self.size).nbytes

    @property
    def fits_in_slot(self) -> bool:
        """Whether it is wholly in its slot, and that has a spec which the contract allows."""
        contract = self.stream.contract
        if self._seat is None or len(self._in_slot) < self.size or contract is None:
            return False
        return not contract.objection(self._seat.spec, batched=False)

    def name(self, row: int) -> str:
        if row == ALL_ROWS:
            return f"the batch of samples {short_repr(self._indices)}"
        item = self.stream.item(self._indices[row])
        return f"sample {self._indices[row]}" + (f" ({short_repr(*item)})" if item else "")

    def task_for(self, rows: list[int], allocate: Allocate) -> Task:
        stream, (epoch, _) = self.stream, self.step.position
        if self._seat is None and (spec := stream.forecast) is not None:
            slot = allocate(spec.nbytes(self.size))
            self._seat = slot and Seat(slot, spec, self.size, 0, self.size)
        declared = None
        if stream.contract is not None and stream.contract.declared:
            declared = stream.contract.sample if stream.is_rowwise else stream.contract.batch
        request = Request(
            self.plan.order.seed,
            epoch,
            self.plan.draw_number(epoch, self.step.first),
            self.size,
            self._indices if len(rows) == self.size else [self._indices[row] for row in rows],
            self._seat and self._seat.address,
            declared,
            self._singly,
            self._edition and self._edition[0],
        )
        return Task(next(task_ids), rows, request, in_place=self._seat is not None)

    def accept(self, task: Task, result: Loaded) -> None:
        if result.too_large:
            self._give_up(ALL_ROWS, _no_room(self.size, result.too_large))
            return
        rows, failed = task.rows[: result.done], {row for row, _ in result.failures}
        if result.done < len(task.rows):
            self.requeue(task.rows[result.done :])
        self._pieces += result.pieces
        if self.stream.is_rowwise:
            self._accept_rows(rows, failed, result)
        elif failed:
            self.requeue(row for row in rows if row not in failed)
        else:
            self.stream.row_bytes = sum(a.nbytes for a in result.pieces[0].arrays) / len(rows)
        for row, failure in result.failures:
            self.fail(row, failure)

    def inherit(
        self,
        seat: Seat | None,
        in_slot: list[int],
        pieces: list[Piece],
        failures: dict[int, Failure],
    ) -> None:
        """Starts out with rows that have been tried already."""
        tried = set(failures).union(in_slot, *(piece.rows for piece in pieces))
        self.waiting = [row for row in self.waiting if row not in tried]
        self._seat, self._in_slot, self._pieces = seat, in_slot, pieces
        for row, failure in failures.items():
            self.fail(row, failure)

    def fail(self, row: int, failure: Failure) -> None:
        if row == ALL_ROWS:
            if self.stream.load_batches and not self._singly:
                self._singly = True
                self.pardon(row)
            else:
                self._give_up(row, self._batch_error(failure))
            return
        index, epoch = self._indices[row], self.step.position.epoch
        policy = self.stream.faults.on_error
        error = self._error(row, failure)
        if policy == "raise":
            self._give_up(row, error)
            return
        first_error = self._tolerated.setdefault(row, error)
        self.pardon(row)
        if policy == "drop":
            if len(self._tolerated) == self.size:
                reason = (
                    "Every sample of this batch is bad, so on_error='drop' would leave it empty."
                )
                self._give_up(ALL_ROWS, self._tolerated[0].with_note(reason))
            return
        tried = self._tried.setdefault(row, set())
        tried.add(index)
        stand_in = self.plan.stand_in(epoch, self.step.first + row, self.step.indices[row], tried)
        if stand_in is None or len(tried) > _MOST_STAND_INS:
            reason = (
                f"It can't be replaced: the {len(tried) - 1} others that were tried are bad too."
            )
            self._give_up(ALL_ROWS, first_error.with_note(reason))
        else:
            self._indices = [*self._indices[:row], stand_in, *self._indices[row + 1 :]]
            self.requeue([row])

    def requeue(self, rows: Iterable[int]) -> None:
        if self._fatal is None or (self.divisible and self._fatal[0] != ALL_ROWS):
            super().requeue(rows)

    def check(self) -> None:
        """Fails the samples that don't fit the stream or each other, which may reopen the batch.

        The consumer calls this in batch order, so that timing has no say in who is blamed.
        """
        stream = self.stream
        if stream.is_rowwise:
            self._check_rows()
        elif self._pieces:
            spec, rows, _ = self._pieces[0]
            objection = stream.contract and stream.contract.objection(spec, batched=True)
            if not objection:
                stream.adopt(spec)
                self._reject({}, len(rows))
                return
            self._pieces.clear()
            if len(rows) == 1:
                self._reject({rows[0]: objection}, 0)
            else:
                self._give_up(ALL_ROWS, self._batch_error(Failure(objection)))

    def finish(self) -> Batch:
        """For a batch that is still done after `check`."""
        if self._fatal is not None:
            raise self._fatal[1]
        errors = {self.step.first + row: error for row, error in sorted(self._tolerated.items())}
        if not self.stream.is_rowwise or (len(self._pieces) == 1 and not self._in_slot):
            _, rows, arrays = self._pieces[0]
            if rows == sorted(rows):
                return Batch(self.step, self.stream.nesting, arrays, errors)
        if self._seat is not None and self._in_slot:
            arrays = self._seat.arrays()
        else:
            arrays = self._pieces[0].spec.empty(self.size)
        for rows, texts in self._texts if self._in_slot else ():
            for leaf, text in texts.items():
                arrays[leaf][rows] = text[rows]
        for _, rows, parts in self._pieces:
            for array, part in zip(arrays, parts, strict=True):
                array[rows] = part
        if errors and self.stream.faults.on_error == "drop":
            kept = [row for row in range(self.size) if row not in self._tolerated]
            arrays = [aligned_copy(array[kept]) for array in arrays]
        return Batch(self.step, self.stream.nesting, arrays, errors)

    def plain_arrays(self) -> list[Array] | None:
        """Its arrays, to be copied, if it is done and there is nothing to report or put right."""
        if not self.done or self._fatal or self._tolerated or self.stream.contract is None:
            return None
        if self._seat is not None and not self._pieces and not self._texts:
            return self._seat.views() if self.fits_in_slot else None
        self.check()
        is_plain = self.size and self.done and not self._fatal and not self._tolerated
        return self.finish().arrays if is_plain else None

    def _accept_rows(self, rows: list[int], failed: set[int], result: Loaded) -> None:
        if failed or result.pieces:
            elsewhere = failed.union(*(piece.rows for piece in result.pieces))
            rows = [row for row in rows if row not in elsewhere]
        self._in_slot += rows
        if result.texts and rows:
            self._texts.append((rows, result.texts))
        commonest = max(result.pieces, key=lambda piece: len(piece.rows), default=None)
        if commonest is not None and len(commonest.rows) > len(rows):
            self.stream.observe(commonest.spec)
        elif rows and self._seat is not None:
            self.stream.observe(self._seat.spec)

    def _check_rows(self) -> None:
        stream, contract = self.stream, self.stream.contract
        if stream.first is not None and self.fits_in_slot:
            self._reject({}, self.size)
            return
        groups = [(piece.spec, piece.rows) for piece in self._pieces]
        if self._seat is not None and self._in_slot:
            groups.append((self._seat.spec, self._in_slot))
        objections = {
            spec: contract and contract.objection(spec, batched=False) for spec, _ in groups
        }
        fitting = [group for group in groups if not objections[group[0]]]
        if fitting:
            winner = fitting[0][0] if len(objections) == 1 else self._commonest(fitting)
            if stream.first is None:
                stream.adopt(winner.batched(self.size))
            for spec, _ in fitting:
                if spec != winner and (found := difference(spec.tree, winner.tree)):
                    objections[spec] = unlike_the_others(found)
        misfits = {row: why for spec, rows in groups if (why := objections[spec]) for row in rows}
        fitting_rows = sum(len(rows) for _, rows in groups) - len(misfits)
        if misfits:
            self._pieces = [piece for piece in self._pieces if not objections[piece.spec]]
            if self._seat is not None and objections.get(self._seat.spec):
                self._in_slot, self._texts = [], []
        self._reject(misfits, fitting_rows)

    def _reject(self, misfits: dict[int, str], fitting_rows: int) -> None:
        # Stand-ins don't count: they are picked until one fits.
        is_settled = self._is_counted or self.stream.is_settled(fitting_rows, len(misfits))
        self._is_counted = True
        for row, objection in sorted(misfits.items()):
            if is_settled or self.stream.faults.on_error == "raise":
                self.fail(row, Failure(objection))
            else:
                self._give_up(row, self._error(row, Failure(objection)).with_note(_UNDECIDED))

    def _commonest(self, groups: list[tuple[Spec, list[int]]]) -> Spec:
        """A tie goes to the spec of the stream's first batch, or else to the earliest row."""
        # Which rows after a fatal one have been loaded is a matter of timing.
        end = self._fatal[0] if self._fatal else self.size
        votes: Counter[Spec] = Counter()
        for spec, rows in sorted(groups, key=lambda group: min(group[1])):
            votes[spec] += sum(row < end for row in rows)
        first = self.stream.first
        usual = first and first.with_shapes([leaf.shape[1:] for leaf in first.leaves])
        if self._fatal and usual and votes[usual]:
            return usual
        return max(votes, key=lambda spec: (votes[spec], spec == usual))

    def _error(self, row: int, failure: Failure) -> SampleError:
        index, epoch = self._indices[row], self.step.position.epoch
        return failure.to_error(f"sample {index}", index, epoch, *self.stream.item(index))

    def _give_up(self, row: int, error: Error) -> None:
        """Of several bad rows the first is reported, whichever failed first."""
        if self._fatal is None or row < self._fatal[0]:
            self._fatal = row, error
        # While no sample has loaded, the other rows may still show what the batches are like.
        explores = self.stream.row_bytes is None and not self.suspects
        if not self.divisible or row == ALL_ROWS:
            self.waiting = []
        elif not explores:
            self.waiting = [other for other in self.waiting if other < row]

    def _batch_error(self, failure: Failure) -> SampleError:
        return failure.to_error(self.name(ALL_ROWS), self._indices, self.step.position.epoch)


def _no_room(rows: int, nbytes: int) -> Error:
    return Error(
        f"A batch of {rows} takes {nbytes / 1e9:.2f} GB, and there is not enough memory available "
        "to load one while another is in use. Use a smaller batch_size, or smaller samples: "
        "for example uint8, converted in the model."
    )
