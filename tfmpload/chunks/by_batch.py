"""Loads batches that the user's code makes whole: by `collate`, `load_batches` or as items."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmpload.chunks.attempts import Attempts, Outcome, flattened
from tfmpload.chunks.request import BatchRows, Loaded, Overflow, Request
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext
from tfmpload.samples.arrays import Array, Unfit, aligned_copy
from tfmpload.samples.mismatch import difference, unlike_the_others
from tfmpload.samples.spec import Spec, array_bytes
from tfmpload.samples.writer import write_cell


def load_batches(
    attempts: Attempts, task: Task, context: WorkerContext, tables: list[Array], memory: int
) -> Iterator[tuple[int, Loaded]]:
    """`tables` are the slot's. A batch that has been begun is finished, whatever the deadline."""
    request: Request = task.body
    for part in request.parts(task.rows):
        if not context.begin(task.id, part.rows[0]):
            return
        outcomes, too_large = _samples(attempts, task, context, part, memory)
        failures = [(row, sample) for row, _, sample in outcomes if type(sample) is Failure]
        if part.batch in request.singly and not failures and not too_large:
            failures = _failing_alone(attempts, task, context, part, outcomes)
        if failures or too_large:
            loaded = Loaded(failures=failures, too_large=too_large)
        else:
            loaded = _batch(attempts, task, context, part, outcomes, tables)
        del outcomes  # They may be large, and the next batch needs the room.
        yield len(part.rows), loaded


def _samples(
    attempts: Attempts, task: Task, context: WorkerContext, part: BatchRows, memory: int
) -> tuple[list[Outcome], int]:
    """Also returns the bytes of the batch if there is no room for it, and otherwise 0."""
    stops_at_failure, first = attempts.policy.on_error == "raise", part.rows[0]
    is_decided, too_large = False, 0

    def load(own_context: WorkerContext, places: slice) -> list[Outcome]:
        nonlocal is_decided, too_large
        outcomes: list[Outcome] = []
        if is_decided:
            return outcomes
        own = BatchRows(part.batch, part.rows[places], part.indices[places], part.draw_offset)
        for outcome in attempts.samples(task, own_context, own, to_the_end=True):
            outcomes.append(outcome)
            row, _, sample = outcome
            if type(sample) is Failure:
                is_decided = is_decided or stops_at_failure
            elif row == first and 3 * (nbytes := array_bytes(sample) * task.body.size) > memory:
                is_decided, too_large = True, nbytes  # The samples, their batch, and its copy.
            if is_decided:
                break
        return outcomes

    count = len(part.rows)
    if task.alone or count == 1:
        return load(context, slice(count)), too_large
    return [each for outcomes in context.spread(load, count) for each in outcomes], too_large


def _failing_alone(
    attempts: Attempts, task: Task, context: WorkerContext, part: BatchRows, outcomes: list[Outcome]
) -> list[tuple[int, Failure]]:
    request: Request = task.body
    failures = []
    for (row, _, item), index in zip(outcomes, part.indices, strict=True):
        batch = attempts.combined(task, context, part._replace(indices=[index]), row, [item])
        if type(batch) is Failure:
            failures.append((row, batch.about(item)))
        elif request.expected is not None and not isinstance(batch, Unfit):
            flat = flattened(batch, request, context, item, is_batch=True)
            found = not isinstance(flat, Failure) and difference(
                flat[0].tree, request.expected.tree
            )
            if found and found.aspect == "dtype":
                failures.append((row, Failure(unlike_the_others(found)).about(item)))
    # If several all fail, the fault is more likely in the code. But `load` may have only bad items.
    may_all_be_bad = attempts.policy.on_error == "drop" and request.expected is None
    return [] if len(failures) == len(outcomes) > 1 and not may_all_be_bad else failures


def _batch(
    attempts: Attempts,
    task: Task,
    context: WorkerContext,
    part: BatchRows,
    outcomes: list[Outcome],
    tables: list[Array],
) -> Loaded:
    request: Request = task.body
    _, items, samples = zip(*outcomes, strict=True)
    cells = [table[part.batch] for table in tables]
    subject: Any
    if attempts.combine is None:
        row, batch, subject = part.rows[0], samples[0], items[0]
    else:
        row, subject = ALL_ROWS - part.batch, list(items)
        batch = attempts.combined(task, context, part, row, samples, cells)
    if isinstance(batch, Unfit):
        if batch.place is not None:
            row, subject = part.rows[batch.place], items[batch.place]
        batch = Failure(str(batch))
    if type(batch) is Failure:
        return Loaded(failures=[(row, batch.about(subject))])
    flat = flattened(batch, request, context, subject, is_batch=True)
    if isinstance(flat, Failure) and attempts.keeps_nesting and not request.allows_none:
        first = flattened(samples[0], request, context, items[0])  # All may have a None.
        row, flat = (part.rows[0], first) if isinstance(first, Failure) else (row, flat)
    if isinstance(flat, Failure):
        return Loaded(failures=[(row, flat)])
    spec, arrays = flat
    if _fits_cells(request, spec, arrays):
        texts = []
        for leaf, (cell, array) in enumerate(zip(cells, arrays, strict=True)):
            if array.dtype.hasobject:
                texts.append((leaf, array.reshape(-1)))
            else:
                write_cell(cell, array, is_shared=not context.in_caller)
        return Loaded((), (), texts, tuple([array.shape for array in arrays]))
    if context.in_caller:  # It may be the source's own memory, or a buffer that `load` reuses.
        arrays = [aligned_copy(array) for array in arrays]
    return Loaded([Overflow(spec, part.rows, [np.require(a, None, ["C", "W"]) for a in arrays])])


def _fits_cells(request: Request, spec: Spec, arrays: list[Array]) -> bool:
    if (layout := request.layout) is None or spec.without_sizes != layout.spec:
        return False
    return all(array.size <= cell for array, cell in zip(arrays, layout.cells, strict=True))
