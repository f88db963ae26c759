"""The worker's side of a batch: load each sample, and write it once, where it will be read."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfmpload.order.draws import Draws, draws_for
from tfmpload.samples.arrays import Array, Unfit, aligned_copy
from tfmpload.samples.contract import difference
from tfmpload.samples.gather import Gatherer
from tfmpload.samples.layout import Layout, branch_of, flatten
from tfmpload.samples.writer import quick_writer
from tfmpload.workers.functions import Function, InFile, resolved
from tfmpload.workers.protocol import ALL_ROWS, Lane, Region, Task
from tfmpload.workers.work import Failure

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_UNREAD: Any = object()


@dataclass(frozen=True)
class Recipe:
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
class Faults:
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
    slot: tuple[Region, Layout] | None
    declared: Layout | None  # From `output_signature`.
    singly: bool  # With `load_batches`: first try each item alone, to find the bad one.
    edition: Any = None  # See `editions`.


class Piece(NamedTuple):
    """Stacked samples of one layout, or a whole batch, that did not go into a slot."""

    layout: Layout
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
    """Arrays that samples of one layout are written into."""

    def __init__(self, layout: Layout, arrays: list[Array], declared: Layout | None) -> None:
        self.layout, self.arrays = layout, arrays
        # The quick way gives Python's numbers the layout's dtypes, so those must be the right ones.
        is_right = declared is None or difference(layout.tree, declared.tree) is None
        self.write = quick_writer(layout, arrays) if is_right else lambda sample, row: False
        self.rows: list[int] = []

    def put(self, values: list[Array], at: int) -> None:
        for array, value in zip(self.arrays, values, strict=True):
            array[at, ...] = value

    def piece(self) -> Piece:
        return Piece(self.layout, self.rows, [array[: len(self.rows)] for array in self.arrays])


class BatchJob:
    def __init__(self, recipe: Recipe, faults: Faults, memory: int) -> None:
        self._recipe, self._faults, self._memory = recipe, faults, memory
        self._source = recipe.source
        self._load: Function | None = None  # For one item.
        self._combine: Function | None = None  # For the list of a batch's samples or items.
        self._gatherer: Gatherer | None = None

    def setup(self) -> None:
        recipe = self._recipe
        load = None if recipe.load is None else resolved(recipe.load)
        collate = None if recipe.collate is None else resolved(recipe.collate)
        self._load, self._combine = (None, load) if recipe.load_batches else (load, collate)
        self._gatherer = recipe.gatherer()
        if recipe.setup is not None:
            resolved(recipe.setup)()

    def run(self, task: Task, lane: Lane) -> Loaded | None:
        run = self._run_rowwise if self._recipe.is_rowwise else self._run_whole
        return run(task, lane, draws_for(task.body.seed, "sample"))

    def _run_rowwise(self, task: Task, lane: Lane, draws: Draws) -> Loaded | None:
        request: Request = task.body
        slot = latest = None
        if request.slot is not None:
            region, layout = request.slot
            memory = lane.view(region, fills=4 * len(task.rows) >= request.size)
            arrays, first, count = layout.views(memory, request.size), task.rows[0], len(task.rows)
            if self._gatherer is not None and task.rows[-1] - first + 1 == count:
                if not lane.begin(task.id, first):
                    return None
                self._gatherer.fill([a[first : first + count] for a in arrays], request.indices)
                return Loaded(count, [], [], {})
            slot = _Rows(layout, arrays, request.declared)
        loose: dict[Layout, _Rows] = {}
        failures = []
        done = 0
        begin, task_id, sample_at = lane.begin, task.id, self._sampler(task, draws)
        write = None if slot is None else slot.write
        for row, index in zip(task.rows, request.indices, strict=True):
            if not begin(task_id, row):
                break
            done += 1
            item, sample = sample_at(lane, row, index)
            if write is not None and write(sample, row):
                continue
            if latest is not None and latest.write(sample, len(latest.rows)):
                latest.rows.append(row)
                continue
            flat = sample if type(sample) is Failure else _flat(lane, sample, request, item)
            if isinstance(flat, Failure):
                failures.append((row, flat))
                continue
            layout, values = flat
            if slot is not None and layout == slot.layout:
                slot.put(values, row)
                continue
            if layout not in loose:
                # There must be room for the batch being read and the one being loaded.
                if 2 * layout.nbytes(request.size) > self._memory:
                    return Loaded(done, [], [], {}, layout.nbytes(request.size))
                arrays = layout.empty(len(task.rows) - done + 1)
                loose[layout] = _Rows(layout, arrays, request.declared)
            latest = loose[layout]
            latest.put(values, len(latest.rows))
            latest.rows.append(row)
        if not done:
            return None
        texts = {n: a for n, a in enumerate(slot.arrays) if a.dtype.hasobject} if slot else {}
        return Loaded(done, [rows.piece() for rows in loose.values()], failures, texts)

    def _run_whole(self, task: Task, lane: Lane, draws: Draws) -> Loaded | None:
        request: Request = task.body
        if not lane.begin(task.id, task.rows[0]):
            return None
        failures: list[tuple[int, Failure]] = []
        too_large: list[int] = []
        sample_at = self._sampler(task, draws)

        def load_one(own_lane: Lane, place: int) -> Any:
            if too_large or (failures and self._faults.on_error == "raise"):
                return None
            row = task.rows[place]
            own_lane.begin(task.id, row)
            item, sample = sample_at(own_lane, row, request.indices[place])
            if type(sample) is Failure:
                failures.append((row, sample))
            elif place == 0 and 3 * (nbytes := _nbytes(sample) * request.size) > self._memory:
                too_large.append(nbytes)  # The samples, their batch, and its shared copy.
            return item, sample

        places = range(len(task.rows))
        if task.alone or len(places) == 1:
            pairs = [load_one(lane, place) for place in places]
        else:
            pairs = lane.map(load_one, places)
        if request.singly and not failures and not too_large:
            failures = self._failing_alone(task, lane, [sample for _, sample in pairs])
        if failures or too_large:
            return Loaded(len(places), [], failures, {}, max(too_large, default=0))
        return self._combined(task, lane, pairs)

    def _combined(self, task: Task, lane: Lane, pairs: list[tuple[Any, Any]]) -> Loaded:
        request: Request = task.body
        items, samples = map(list, zip(*pairs, strict=True))
        if self._combine is None:
            row, batch, subject = task.rows[0], samples[0], items[0]
        else:
            row, subject = ALL_ROWS, items
            batch = self._combine_with_retries(task, lane, row, samples, request.indices)
        if isinstance(batch, Unfit):
            if batch.place is not None:
                row, subject = task.rows[batch.place], items[batch.place]
            batch = Failure(str(batch))
        flat = (
            batch.about(subject) if type(batch) is Failure else _flat(lane, batch, request, subject)
        )
        if isinstance(flat, Failure):
            return Loaded(len(pairs), [], [(row, flat)], {})
        layout, arrays = flat
        if lane.in_caller:  # It may be the source's own memory, or a buffer that `load` reuses.
            arrays = [aligned_copy(array) for array in arrays]
        else:
            arrays = [np.asarray(array, order="C") for array in arrays]
        return Loaded(len(pairs), [Piece(layout, task.rows, arrays)], [], {})

    def _failing_alone(self, task: Task, lane: Lane, items: list[Any]) -> list[tuple[int, Failure]]:
        failures = []
        for row, index, item in zip(task.rows, task.body.indices, items, strict=True):
            outcome = self._combine_with_retries(task, lane, row, [item], [index])
            if type(outcome) is Failure:
                failures.append((row, outcome.about(item)))
        # If several all fail, it is not about the items.
        return [] if len(failures) == len(items) > 1 else failures

    def _combine_with_retries(
        self, task: Task, lane: Lane, row: int, samples: list[Any], indices: list[int]
    ) -> Any:
        request: Request = task.body
        combine = self._combine
        assert combine is not None

        def attempt() -> tuple[Any, Any]:
            draws_for(request.seed, "batch").enter(request.number, indices, request.epoch)
            try:
                return None, combine(list(samples))
            except Unfit as unfit:
                return None, unfit
            except BaseException as error:
                return None, Failure.of(error, lane)

        lane.begin(task.id, row)
        had_torch = "torch" in sys.modules
        return self._settled(attempt(), attempt, had_torch, lane, task.id, row)[1]

    def _sampler(self, task: Task, draws: Draws) -> Callable[..., tuple[Any, Any]]:
        """A function from a lane, a row and its index to the item, and its sample or a `Failure`.

        It runs for every sample, so it looks up nothing that a closure can hold.
        """
        source, load, enter, modules = self._source, self._load, draws.enter, sys.modules
        number, epoch = task.body.number, task.body.epoch

        def sample_at(lane: Lane, row: int, index: int, settles: bool = True) -> tuple[Any, Any]:
            had_torch, item = "torch" in modules, _UNREAD
            enter(number + row, index, epoch)
            try:
                item = source[index]
                outcome = item, item if load is None else load(item)
                if had_torch or "torch" not in modules:
                    return outcome
            except BaseException as error:
                if item is _UNREAD:
                    outcome = None, Failure.of(error, lane)
                else:
                    outcome = item, Failure.of(error, lane, item)
            if not settles:
                return outcome
            # A function that refers to itself would keep its task until a full collection.
            again = functools.partial(self._sampler(task, draws), lane, row, index, settles=False)
            return self._settled(outcome, again, had_torch, lane, task.id, row)

        return sample_at

    def _settled(
        self,
        outcome: tuple[Any, Any],
        again: Callable[[], tuple[Any, Any]],
        had_torch: bool,
        lane: Lane,
        task: int,
        row: int,
    ) -> tuple[Any, Any]:
        """The last word on a first attempt."""
        if not had_torch and "torch" in sys.modules:  # It imported torch, and found it unseeded.
            lane.begin(task, row)
            outcome = again()
        pause = _FIRST_PAUSE_SECONDS
        for _ in range(self._faults.retries):
            if type(outcome[1]) is not Failure:
                break
            lane.rest()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            lane.begin(task, row)
            outcome = again()
        return outcome


def _flat(
    lane: Lane, value: Any, request: Request, item: Any
) -> tuple[Layout, list[Array]] | Failure:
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
