"""The worker's side of `check`. It loads a task's rows as ever, and answers with a record of each.

To the chunk, a record is a sample like any other. So crashes, timeouts and retries are handled as
they are in training.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfmpload.chunks import profile
from tfmpload.chunks.attempts import Attempts, Outcome, flattened
from tfmpload.chunks.by_batch import load_batches
from tfmpload.chunks.checker import Checker
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.request import BatchRows, Loaded, Overflow
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext
from tfmpload.inspection import digests
from tfmpload.inspection.leaves import MOST_LEAVES, LeafTally, all_finite, with_sparse_entries
from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.items import DRAW
from tfmpload.samples.mismatch import difference, unlike_the_others
from tfmpload.samples.spec import Shapes, Spec, flatten

# The columns of a record. `FORM` stands for the nesting, dtypes and ranks.
DIGEST, ITEM_DIGEST, FORM, SHAPES, NANOSECONDS, IS_FINITE = range(6)

_RECORD = flatten((np.zeros(6, np.uint64), b""))[0]  # The text is the pickled `Notes`, or empty.
_SMALL_LEAF = 4096  # Elements. NumPy's cost for each call would outweigh its work.


class Notes(NamedTuple):
    """About several samples. They travel with the first one's record."""

    leaves: dict[str, LeafTally]
    forms: dict[int, Spec]
    shapes: dict[int, Shapes]


class Examiner:
    """Takes the place of a `BatchJob`'s loading. Any of a worker's threads may call it.

    `signature` is the spec of a batch by `output_signature`. `as_sample` is the batcher's.
    """

    def __init__(
        self,
        options: LoadOptions,
        signature: Spec | None,
        as_sample: Callable[[Any], Any] | None,
        *,
        digests_items: bool,
    ) -> None:
        self.is_rowwise, self.loads_batches = options.is_rowwise, options.load_batches
        self.as_sample, self.digests_items = as_sample, digests_items
        self.checker = Checker(is_rowwise=self.is_rowwise)
        if signature is not None:
            self.checker.expect(signature, is_declared=True)
        self.is_warm = False
        self.many_valued: set[str] = set()  # The leaves whose values it no longer counts.

    def __call__(
        self, attempts: Attempts, task: Task, context: WorkerContext, memory: int
    ) -> Iterator[tuple[int, Loaded]]:
        # One seed for all loaders, so that their samples can be compared.
        request = task.body._replace(seed=0, layout=None, declared=self.checker.declared, hints={})
        task = task._replace(body=request._replace(expected=None))
        for part in request.parts(task.rows):
            own, rows = _Examination(self, attempts), task._replace(rows=part.rows)
            if self.is_rowwise:
                done, loaded = own.of_rows(task, context, part)
            else:
                rows = rows._replace(body=task.body._replace(indices=_Listed(part.indices)))
                done, loaded = own.of_batch(rows, context, part, memory)
            if done:
                yield done, loaded
            if done < len(part.rows):
                return


class _Listed(list[Any]):
    """Indices for a `Request`."""

    def tolist(self) -> list[Any]:
        return self


class _Examination:
    """Of the rows of one batch. To `load_batches` it stands for the `Attempts`."""

    def __init__(self, examiner: Examiner, attempts: Attempts) -> None:
        self.policy, self.combine = attempts.policy, attempts.combine
        self._examiner, self._attempts = examiner, attempts
        self._records: dict[int, list[int]] = {}  # By row, as are the next two.
        self._specs: dict[int, Spec] = {}
        self._unfit: dict[int, Failure] = {}
        self._large: list[tuple[str, LeafTally]] = []
        self._small: dict[tuple[str, Any], list[tuple[int, Array, Any]]] = {}
        self._seconds_combining = 0.0

    def of_rows(self, task: Task, context: WorkerContext, part: BatchRows) -> tuple[int, Loaded]:
        failures, done, objection = [], 0, self._examiner.checker.objection
        for row, item, sample in self.samples(task, context, part):
            done += 1
            failure = sample if type(sample) is Failure else self._unfit.get(row)
            if failure is None and row in self._specs and (text := objection(self._specs[row])):
                failure = Failure(text).about(item)
            if failure is not None:
                failures.append((row, failure))
                del self._records[row]
        return done, Loaded([self._piece(None)] if self._records else [], failures)

    def of_batch(
        self, task: Task, context: WorkerContext, part: BatchRows, memory: int
    ) -> tuple[int, Loaded]:
        done, loaded = next(load_batches(self, task, context, [], memory), (0, Loaded()))  # type: ignore[arg-type]
        if not loaded.pieces:
            is_unexplained = any(row < 0 for row, _ in loaded.failures)
            odd = self._odd_ones() if is_unexplained else []
            return done, loaded._replace(failures=odd or loaded.failures)
        [(spec, rows, arrays)] = loaded.pieces
        whole = spec.with_shapes([array.shape for array in arrays])
        if objection := self._examiner.checker.objection(whole):
            row = rows[0] if len(rows) == 1 else ALL_ROWS - part.batch
            return done, Loaded(failures=[(row, Failure(objection))])
        if len(self._specs) < len(rows):  # Only the batch has arrays.
            self._note_rows_of(whole, rows, arrays)
        for row in rows:
            self._records[row][NANOSECONDS] += int(1e9 * self._seconds_combining / len(rows))
        return done, Loaded([self._piece(whole.without_sizes)])

    def samples(
        self, task: Task, context: WorkerContext, part: BatchRows, *, to_the_end: bool = False
    ) -> Iterator[Outcome]:
        """As `Attempts.samples`, with the same draws for each. It takes note of them."""
        examiner, attempts, item_digests = self._examiner, self._attempts, [0]
        if examiner.digests_items and attempts.load is not None:
            attempts = attempts._replace(
                load=functools.partial(_noting, attempts.load, item_digests)
            )
        for row, index in zip(part.rows, part.indices, strict=True):
            index = (0, *index[DRAW + 1 :]) if type(index) is tuple else index
            own, modules = BatchRows(part.batch, [row], [index], -row), len(sys.modules)
            began = profile.clock()
            outcome = next(attempts.samples(task, context, own, to_the_end=to_the_end), None)
            if outcome is None:
                return
            seconds = profile.clock() - began
            _, item, sample = outcome
            context.rest()
            self._records[row] = record = [0, item_digests[0], 0, 0, 0, 1]
            if type(sample) is not Failure:
                if examiner.digests_items and attempts.load is None:
                    record[ITEM_DIGEST] = digests.digest_of_item(item)
                if not examiner.loads_batches:
                    self._note(task, context, outcome)
                if examiner.is_rowwise and (not examiner.is_warm or len(sys.modules) != modules):
                    # Imports and a first call's set-up are not this item's time.
                    examiner.is_warm, began = True, profile.clock()
                    attempts.once(task, context, own)
                    seconds = profile.clock() - began
            record[NANOSECONDS] = int(1e9 * max(seconds, 0))
            yield outcome

    def combined(self, task: Task, context: WorkerContext, part: BatchRows, *arguments: Any) -> Any:
        began, own = profile.clock(), part._replace(draw_offset=-part.batch * task.body.size)
        batch = self._attempts.combined(task, context, own, *arguments)
        self._seconds_combining = profile.clock() - began
        return batch

    def _note(self, task: Task, context: WorkerContext, outcome: Outcome) -> None:
        (row, item, sample), examiner, request = outcome, self._examiner, task.body
        if examiner.as_sample is not None and (sample := examiner.as_sample(sample)) is None:
            return
        is_batch = not examiner.is_rowwise and self.combine is None
        request = request if self.combine is None else request._replace(declared=None)
        flat = flattened(sample, request, context, item, is_batch=is_batch)
        if isinstance(flat, Failure):
            self._unfit[row] = flat
        else:
            spec, arrays = flat
            spec = spec.with_shapes([array.shape for array in arrays]) if is_batch else spec
            self._note_arrays(row, spec, arrays)

    def _note_arrays(self, row: int, spec: Spec, arrays: list[Array]) -> None:
        record, contents = self._records[row], []
        for name, array in zip(spec.names, with_sparse_entries(spec, arrays), strict=True):
            if array.size <= _SMALL_LEAF:
                values = array.flatten()  # A copy: `load` may reuse its buffer.
                self._small.setdefault((name, array.dtype), []).append((row, values, array.shape))
            else:
                values, tally = array.ravel(), self._tally(name)
                record[IS_FINITE] &= tally.add(values, [array.shape])
                self._large.append((name, tally))
                if tally.counts is None:
                    self._examiner.many_valued.add(name)
            contents.append(digests.bytes_of(values))
        record[DIGEST], self._specs[row] = digests.digest_of_sample(spec, contents), spec

    def _note_rows_of(self, spec: Spec, rows: list[int], arrays: list[Array]) -> None:
        """A leaf that has no line for each row counts for all of them."""
        self._small, self._large = {}, []
        are_by_row = [array.shape[:1] == (len(rows),) for array in arrays]
        pairs = list(zip(arrays, are_by_row, strict=True))
        own = spec.with_shapes([array.shape[by_row:] for array, by_row in pairs])
        for place, row in enumerate(rows):
            self._note_arrays(row, own, [a[place, ...] if by_row else a for a, by_row in pairs])
            self._records[row][DIGEST] *= all(are_by_row)

    def _odd_ones(self) -> list[tuple[int, Failure]]:
        """After `collate` has raised: the samples that differ from most of their batch."""
        forms = {row: spec.without_sizes for row, spec in self._specs.items()}
        for specs in (forms, self._specs):
            for usual, count in Counter(specs.values()).most_common(1):
                model = next(self._specs[row] for row, own in specs.items() if own == usual)
                odd = [
                    (row, Failure(unlike_the_others(found)))
                    for row, own in specs.items()
                    if own != usual and (found := difference(self._specs[row].tree, model.tree))
                ]
                if odd and 2 * count > len(specs):
                    return odd
        return []

    def _tally(self, name: str) -> LeafTally:
        return LeafTally(counts_values=name not in self._examiner.many_valued)

    def _piece(self, batch_form: Spec | None) -> Overflow:
        notes, rows = Notes(self._leaves(), {}, {}), sorted(self._records)
        for row in filter(self._specs.__contains__, rows):
            spec, record = batch_form or self._specs[row], self._records[row]
            record[FORM], record[SHAPES] = digests.digests_of_spec(spec)
            if record[FORM] not in notes.forms:
                notes.forms[record[FORM]] = spec.without_sizes
            notes.shapes[record[SHAPES]] = spec.shapes
        texts = np.full(len(rows), b"", TEXT)
        texts[0] = pickle.dumps(notes)
        records = np.array([self._records[row] for row in rows], np.uint64)
        spec = _RECORD if batch_form is None else _RECORD.batched(len(rows))
        return Overflow(spec, rows, [records, texts])

    def _leaves(self) -> dict[str, LeafTally]:
        tallies = self._large
        for (name, _), entries in self._small.items():
            rows, values, shapes = zip(*entries, strict=True)
            tallies.append((name, tally := self._tally(name)))
            if not tally.add(np.concatenate(values), list(shapes)):
                for row in filter(self._records.__contains__, set(rows)):
                    self._records[row][IS_FINITE] &= all_finite(values[rows.index(row)])
            if tally.counts is None:
                self._examiner.many_valued.add(name)
        leaves = {name: LeafTally() for spec in set(self._specs.values()) for name in spec.names}
        for name, tally in tallies:
            leaves[name].merge(tally)
        return dict(list(leaves.items())[:MOST_LEAVES])


def _noting(load: Callable[[Any], Any], item_digests: list[int], item: Any) -> Any:
    item_digests[0] = digests.digest_of_item(item)  # Before `load` can change it.
    return load(item)
