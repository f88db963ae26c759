"""Calls the user's code for a task's rows: with their draws, and again if it raises."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfmpload.executor.functions import Function
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.executor.work import Failure
from tfmpload.samples.arrays import Unfit
from tfmpload.samples.draws import draws_for

Outcome = tuple[int, Any, Any]  # A row, its item, and its sample or a `Failure`.

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_UNREAD: Any = object()


class Attempts(NamedTuple):
    source: Any
    load: Function | None  # For one item.
    combine: Function | None  # For the list of a batch's samples or items.
    retries: int

    def samples(
        self,
        task: Task,
        lane: WorkerContext,
        rows: Sequence[int],
        indices: Sequence[int],
        *,
        to_the_end: bool = False,
        settles: bool = True,
    ) -> Iterator[Outcome]:
        """Loads one row after the other, until the lane's deadline unless `to_the_end`.

        The loop runs for every sample, so it looks up nothing that a local variable can hold.
        """
        source, load, modules = self.source, self.load, sys.modules
        request, begin, task_id = task.body, lane.begin, task.id
        draws = draws_for(request.seed, "sample")
        for row, index in draws.entering(request.number, rows, indices, request.epoch):
            if not begin(task_id, row) and not to_the_end:
                return
            had_torch, item = "torch" in modules, _UNREAD
            try:
                item = source[index]
                outcome = row, item, item if load is None else load(item)
                is_final = had_torch or "torch" not in modules
            except BaseException as error:
                is_final = False
                if item is _UNREAD:
                    outcome = row, None, Failure.of(error, lane)
                else:
                    outcome = row, item, Failure.of(error, lane, item)
            if not is_final and settles:
                again = functools.partial(self._sample_once, task, lane, row, index)
                outcome = self._settled(outcome, again, had_torch, lane)
            yield outcome

    def combined(
        self, task: Task, lane: WorkerContext, row: int, samples: list[Any], indices: list[int]
    ) -> Any:
        """The batch that `combine` makes, or else an `Unfit` or a `Failure`."""
        request, combine = task.body, self.combine
        assert combine is not None

        def attempt() -> Outcome:
            lane.begin(task.id, row)
            draws_for(request.seed, "batch").enter(request.number, indices, request.epoch)
            try:
                return row, None, combine(list(samples))
            except Unfit as unfit:
                return row, None, unfit
            except BaseException as error:
                return row, None, Failure.of(error, lane)

        had_torch = "torch" in sys.modules
        return self._settled(attempt(), attempt, had_torch, lane)[-1]

    def _sample_once(self, task: Task, lane: WorkerContext, row: int, index: int) -> Outcome:
        return next(self.samples(task, lane, [row], [index], to_the_end=True, settles=False))

    def _settled(
        self, outcome: Outcome, again: Callable[[], Outcome], had_torch: bool, lane: WorkerContext
    ) -> Outcome:
        """The last word on a first attempt."""
        if not had_torch and "torch" in sys.modules:  # It imported torch, and found it unseeded.
            outcome = again()
        pause = _FIRST_PAUSE_SECONDS
        for _ in range(self.retries):
            if type(outcome[-1]) is not Failure:
                break
            lane.rest()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            outcome = again()
        return outcome
