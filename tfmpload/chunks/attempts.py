"""Calls the user's code for a task's rows: with their draws, and again if it raises."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfmpload.chunks.request import BatchRows, Request
from tfmpload.errors import WorkerError
from tfmpload.executor.failure import (
    ErrorPolicy,
    Failure,
    end_forked_child,
    own_pid,
    pause_before_retry,
)
from tfmpload.executor.functions import Function
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.samples.arrays import Array, Unfit
from tfmpload.samples.draws import draws_for
from tfmpload.samples.hints import followed
from tfmpload.samples.spec import Spec, flatten
from tfmpload.script.generators import MOST_LOOKS, Generators, after_each_call
from tfmpload.sources.columns import SHRUNK, shortest_length

Outcome = tuple[int, Any, Any]  # A row, its item, and its sample or a `Failure`.

_UNREAD: Any = object()


class Attempts(NamedTuple):
    source: Any
    load: Function | None  # For one item.
    combine: Function | None  # For the list of a batch's samples or items.
    policy: ErrorPolicy
    generators: Generators
    combine_into: Function | None = None  # The same, given the batch's cells to write into first.
    keeps_nesting: bool = False  # Whether `combine` is `Pad` or `Ragged`.

    def samples(
        self,
        task: Task,
        context: WorkerContext,
        part: BatchRows,
        *,
        to_the_end: bool = False,
        tries_again: bool = True,
    ) -> Iterator[Outcome]:
        """Loads one row after the other, until the context's deadline unless `to_the_end`.

        The loop runs for every sample, so it looks up nothing that a local variable can hold.
        """
        source, load, modules = self.source, self.load, sys.modules
        request, begin, task_id, pid = task.body, context.begin, task.id, context.pid
        generators, draws = self.generators, draws_for(request.seed, "sample", request.params)
        rows = generators.entering(draws, part.draw_offset, part.rows, part.indices, request.epoch)
        for row, index in rows:
            if not begin(task_id, row) and not to_the_end:
                return
            item = _UNREAD
            try:
                item = source[index]
                outcome = row, item, item if load is None else load(item)
                is_final = len(modules) == generators.modules_seen and not after_each_call
            except BaseException as error:
                is_final = False
                if item is _UNREAD:
                    outcome = row, None, self._unread(index, error, context)
                else:
                    outcome = row, item, _failure(error, context, item)
            if own_pid[0] != pid:
                end_forked_child()
            if not is_final and tries_again:
                own = part._replace(rows=[row], indices=[index])
                again = functools.partial(self.once, task, context, own)
                outcome = self._settled(outcome, again, context)
            yield outcome

    def combined(
        self,
        task: Task,
        context: WorkerContext,
        part: BatchRows,
        row: int,
        samples: Sequence[Any],
        cells: Sequence[Array] = (),
    ) -> Any:
        """The batch that `combine` makes, or else an `Unfit` or a `Failure`."""
        request, combine = task.body, self.combine
        assert combine is not None
        if cells and self.combine_into is not None:
            combine = functools.partial(self.combine_into, cells)
        number = part.draw_offset + part.batch * request.size

        def attempt() -> Outcome:
            context.begin(task.id, row)
            draws = draws_for(request.seed, "batch", request.params)
            self.generators.enter(draws, number, part.indices, request.epoch)
            try:
                batch = combine(list(samples))
            except Unfit as unfit:
                batch = unfit
            except BaseException as error:
                batch = _failure(error, context)
            if own_pid[0] != context.pid:
                end_forked_child()
            return row, None, batch

        return self._settled(attempt(), attempt, context)[-1]

    def once(self, task: Task, context: WorkerContext, part: BatchRows) -> Outcome:
        """Loads the part's one row, whatever the deadline."""
        return next(self.samples(task, context, part, to_the_end=True, tries_again=False))

    def _settled(
        self, outcome: Outcome, again: Callable[[], Outcome], context: WorkerContext
    ) -> Outcome:
        """Calls again while the code comes upon generators that were not seeded, or raises."""
        retried, looks = 0, MOST_LOOKS
        while True:
            if looks and self.generators.missed_some(context.rest):
                looks -= 1
            elif retried < self.policy.retries and type(outcome[-1]) is Failure:
                context.rest()
                pause_before_retry(retried)
                retried += 1
            else:
                return outcome
            outcome = again()

    def _unread(self, index: int, error: BaseException, context: WorkerContext) -> Failure:
        """For an exception from `source[index]`."""
        failure = _failure(error, context)
        with contextlib.suppress(Exception):
            if (length := shortest_length(self.source)) <= index:
                summary = f"is gone: the source has shrunk to {length} items. {SHRUNK}"
                return failure._replace(summary=summary, is_fatal=True)
        return failure


def _failure(error: BaseException, context: WorkerContext, *item: Any) -> Failure:
    """A module that the code imports only now may be one that this worker can't have."""
    return Failure.of(error, context, *item)._replace(is_fatal=isinstance(error, WorkerError))


def flattened(
    value: Any, request: Request, context: WorkerContext, item: Any, *, is_batch: bool = False
) -> tuple[Spec, list[Array]] | Failure:
    try:
        flat = flatten(
            value, request.declared, is_batch=is_batch, is_optional=lambda _: request.allows_none
        )
        return followed(*flat, request.hints)
    except Unfit as unfit:
        return Failure(str(unfit)).about(item)
    except Exception as error:
        return Failure.of(error, context, item)
