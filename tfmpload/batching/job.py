"""The worker's side of a batch: load each sample, and write it once, where it will be read."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batching.attempts import Attempts
from tfmpload.batching.seat import Address, views_at
from tfmpload.executor.functions import Function, InFile, resolved
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext
from tfmpload.executor.work import Failure
from tfmpload.samples.arrays import Array, Unfit, aligned_copy
from tfmpload.samples.contract import difference
from tfmpload.samples.spec import Spec, branch_of, flatten
from tfmpload.samples.writer import quick_writer, write_leaves
from tfmpload.sources.gather import Gatherer


@dataclass(frozen=True)
class LoadOptions:
    """The arguments that say how items become a batch."""

    source: Any
    load: Function | InFile | None = None
    collate: Function | InFile | None = None
    setup: Function | InFile | None = None
    load_batches: bool = False
    items_are_batches: bool = False

    @property
    def is_rowwise(self) -> bool:
        """Whether each sample goes straight into its row, so that workers can share a batch."""
        return self.collate is None and not self.load_batches and not self.items_are_batches

    def gatherer(self) -> Gatherer | None:
        return Gatherer.of(self.source) if self.is_rowwise and self.load is None else None


@dataclass(frozen=True)
class ErrorPolicy:
    """The arguments that say what becomes of a bad sample."""

    retries: int = 0
    on_error: str = "raise"
    max_errors: int = 100


class Request(NamedTuple):
    """The body of a task."""

    seed: int
    epoch: int
    number: int  # The draw number of the batch's row 0.
    size: int  # The rows of the whole batch.
    indices: list[int]  # One for each of the task's rows.
    seat: Address | None
    declared: Spec | None  # From `output_signature`.
    singly: bool  # With `load_batches`: first try each item alone, to find the bad one.
    edition: Any = None  # See `editions`.


class Piece(NamedTuple):
    """Stacked samples of one spec, or a whole batch, that did not go into a slot."""

    spec: Spec
    rows: list[int]
    arrays: list[Array]


class Loaded(NamedTuple):
    """The result of a task. A row that is done, and in no piece or failure, is in the slot."""

    done: int
    pieces: list[Piece]
    failures: list[tuple[int, Failure]]
    texts: dict[int, Array]  # The slot's leaves that are text, by their number.
    too_large: int = 0  # The bytes of a batch for which there is no room.


class _Rows:
    """Arrays that samples of one spec are written into."""

    def __init__(
        self, spec: Spec, arrays: list[Array], declared: Spec | None, is_slot: bool = False
    ) -> None:
        self.spec, self.arrays = spec, arrays
        # The quick way gives Python's numbers the spec's dtypes, so those must be the right ones.
        if declared is None or difference(spec.tree, declared.tree) is None:
            self.write = quick_writer(spec, arrays, is_shared=is_slot)
        else:
            self.write = lambda sample, row: False
        self.put = functools.partial(write_leaves, arrays, is_shared=is_slot)
        self.rows: list[int] = []

    def piece(self) -> Piece:
        return Piece(self.spec, self.rows, [array[: len(self.rows)] for array in self.arrays])


class BatchJob:
    def __init__(self, recipe: LoadOptions, faults: ErrorPolicy, memory: int) -> None:
        self._recipe, self._faults, self._memory = recipe, faults, memory
        self._gatherer: Gatherer | None = None

    def setup(self) -> None:
        recipe = self._recipe
        load = None if recipe.load is None else resolved(recipe.load)
        collate = None if recipe.collate is None else resolved(recipe.collate)
        load, combine = (None, load) if recipe.load_batches else (load, collate)
        self._attempts = Attempts(recipe.source, load, combine, self._faults.retries)
        self._gatherer = recipe.gatherer()
        if recipe.setup is not None:
            resolved(recipe.setup)()

    def run(self, task: Task, lane: WorkerContext) -> Loaded | None:
        run = self._run_rowwise if self._recipe.is_rowwise else self._run_whole
        return run(task, lane)

    def _run_rowwise(self, task: Task, lane: WorkerContext) -> Loaded | None:
        request: Request = task.body
        slot = latest = None
        if request.seat is not None:
            (region, spec, slot_rows, _, _), count = request.seat, len(task.rows)
            memory = lane.view(region, fills=4 * count >= slot_rows)
            arrays, first = views_at(memory, *request.seat[1:]), task.rows[0]
            if self._gatherer is not None and task.rows[-1] - first + 1 == count:
                if not lane.begin(task.id, first):
                    return None
                self._gatherer.fill([a[first : first + count] for a in arrays], request.indices)
                return Loaded(count, [], [], {})
            slot = _Rows(spec, arrays, request.declared, is_slot=True)
        loose: dict[Spec, _Rows] = {}
        failures = []
        done = 0
        write = None if slot is None else slot.write
        for row, item, sample in self._attempts.samples(task, lane, task.rows, request.indices):
            done += 1
            if write is not None and write(sample, row):
                continue
            if latest is not None and latest.write(sample, len(latest.rows)):
                latest.rows.append(row)
                continue
            flat = sample if type(sample) is Failure else _flat(lane, sample, request, item)
            if isinstance(flat, Failure):
                failures.append((row, flat))
                continue
            spec, values = flat
            if slot is not None and spec == slot.spec:
                slot.put(values, row)
                continue
            if spec not in loose:
                # There must be room for the batch being read and the one being loaded.
                if 2 * spec.nbytes(request.size) > self._memory:
                    return Loaded(done, [], [], {}, spec.nbytes(request.size))
                arrays = spec.empty(len(task.rows) - done + 1)
                loose[spec] = _Rows(spec, arrays, request.declared)
            latest = loose[spec]
            latest.put(values, len(latest.rows))
            latest.rows.append(row)
        if not done:
            return None
        texts = {n: a for n, a in enumerate(slot.arrays) if a.dtype.hasobject} if slot else {}
        return Loaded(done, [rows.piece() for rows in loose.values()], failures, texts)

    def _run_whole(self, task: Task, lane: WorkerContext) -> Loaded | None:
        request: Request = task.body
        if not lane.begin(task.id, task.rows[0]):
            return None
        failures: list[tuple[int, Failure]] = []
        too_large: list[int] = []

        def load(own_lane: WorkerContext, places: slice) -> list[tuple[Any, Any]]:
            rows, indices, pairs = task.rows[places], request.indices[places], []
            samples = self._attempts.samples(task, own_lane, rows, indices, to_the_end=True)
            for _ in rows:
                if too_large or (failures and self._faults.on_error == "raise"):
                    break
                row, item, sample = next(samples)
                pairs.append((item, sample))
                if type(sample) is Failure:
                    failures.append((row, sample))
                elif row == first and 3 * (nbytes := _nbytes(sample) * request.size) > self._memory:
                    too_large.append(nbytes)  # The samples, their batch, and its shared copy.
            return pairs

        count, first = len(task.rows), task.rows[0]
        parts = [load(lane, slice(count))] if task.alone or count == 1 else lane.spread(load, count)
        pairs = [pair for part in parts for pair in part]
        if request.singly and not failures and not too_large:
            failures = self._failing_alone(task, lane, [sample for _, sample in pairs])
        if failures or too_large:
            return Loaded(count, [], failures, {}, max(too_large, default=0))
        return self._combined(task, lane, pairs)

    def _combined(self, task: Task, lane: WorkerContext, pairs: list[tuple[Any, Any]]) -> Loaded:
        request: Request = task.body
        items, samples = map(list, zip(*pairs, strict=True))
        if self._attempts.combine is None:
            row, batch, subject = task.rows[0], samples[0], items[0]
        else:
            row, subject = ALL_ROWS, items
            batch = self._attempts.combined(task, lane, row, samples, request.indices)
        if isinstance(batch, Unfit):
            if batch.place is not None:
                row, subject = task.rows[batch.place], items[batch.place]
            batch = Failure(str(batch))
        flat = (
            batch.about(subject) if type(batch) is Failure else _flat(lane, batch, request, subject)
        )
        if isinstance(flat, Failure):
            return Loaded(len(pairs), [], [(row, flat)], {})
        spec, arrays = flat
        if lane.in_caller:  # It may be the source's own memory, or a buffer that `load` reuses.
            arrays = [aligned_copy(array) for array in arrays]
        else:
            arrays = [np.asarray(array, order="C") for array in arrays]
        return Loaded(len(pairs), [Piece(spec, task.rows, arrays)], [], {})

    def _failing_alone(
        self, task: Task, lane: WorkerContext, items: list[Any]
    ) -> list[tuple[int, Failure]]:
        failures = []
        for row, index, item in zip(task.rows, task.body.indices, items, strict=True):
            outcome = self._attempts.combined(task, lane, row, [item], [index])
            if type(outcome) is Failure:
                failures.append((row, outcome.about(item)))
        # If several all fail, it is not about the items.
        return [] if len(failures) == len(items) > 1 else failures


def _flat(
    lane: WorkerContext, value: Any, request: Request, item: Any
) -> tuple[Spec, list[Array]] | Failure:
    try:
        return flatten(value, request.declared)
    except Unfit as unfit:
        return Failure(str(unfit)).about(item)
    except Exception as error:
        return Failure.of(error, lane, item)


def _nbytes(value: Any) -> int:
    if isinstance(value, (tuple, dict)) and (branch := branch_of(value)):
        return sum(_nbytes(value[key]) for key in branch[1])
    return value.nbytes if isinstance(value, np.ndarray) else 0
