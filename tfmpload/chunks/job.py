"""The worker's side of a chunk: load each sample, and write it once, where it will be read."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from operator import length_hint
from time import monotonic
from typing import Any

from tfmpload.chunks.attempts import Attempts, flattened
from tfmpload.chunks.by_batch import load_batches
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.probe import Prober
from tfmpload.chunks.profile import traced
from tfmpload.chunks.request import BatchRows, Loaded, Overflow, Request
from tfmpload.executor.failure import ErrorPolicy, Failure
from tfmpload.executor.functions import is_async, set_up
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext
from tfmpload.samples.arrays import Array
from tfmpload.samples.draws import has_several_threads, is_worker, with_generators_restored
from tfmpload.samples.hints import needs_coercion
from tfmpload.samples.mismatch import difference
from tfmpload.samples.spec import Spec
from tfmpload.samples.writer import quick_writer, write_leaves
from tfmpload.script.generators import Generators
from tfmpload.script.turns import in_one_turn
from tfmpload.snapshot import data_files
from tfmpload.sources.columns import is_plain, unwrapped
from tfmpload.sources.guard import guarded

_LOADING = ("source", "load", "collate")


# From the attempts, a task, its context and the memory for batches, to what `run` yields.
Examine = Callable[[Attempts, Task, WorkerContext, int], Iterator[tuple[int, Loaded]]]


class BatchJob:
    examine: Examine | None = None  # For `check`, it loads the rows and answers with its findings.

    def __init__(self, options: LoadOptions, policy: ErrorPolicy) -> None:
        from tfmpload.executor import resources  # A worker starts sooner without psutil.

        self.options, self.policy = options, policy
        self._memory = resources.available_memory()  # For batches, on the parent's machine.
        self.parts = options.parts

    def with_source(self, source: Any) -> BatchJob:
        job = copy.copy(self)
        job.options = dataclasses.replace(self.options, source=source)
        job.parts = job.options.parts
        return job

    def examined_by(self, examine: Examine, policy: ErrorPolicy) -> BatchJob:
        job = copy.copy(self)
        job.examine, job.policy = examine, policy
        return job

    def items_at(self, indices: Any, given: Any) -> Callable[[], list[Any]]:
        """In the parent: a function for the items at a span's indices, in the user's source."""
        return functools.partial(fetched, [(given, index) for index in indices.tolist()])

    def setup(self) -> None:
        options = self.options
        if is_worker():
            data_files.start_noting()
        parts = set_up(self.parts)
        self._gatherer = options.gatherer()
        self.generators = self._generators_of(parts)
        source, load, collate = options.source, parts.get("load"), parts.get("collate")
        if load is not None or collate is not None:
            source = guarded(source, self.generators.key_types)
        if is_async(options.load) and has_several_threads():
            self.generators.are_drawn_only_in_turns = is_plain(options.source) and not options.reads
            if collate is not None and not is_async(options.collate):
                collate = functools.partial(in_one_turn, collate)
        load, combine = (None, load) if options.load_batches else (load, collate)
        is_ours = options.collate is not None and not options.collate_is_users
        into = getattr(options.collate, "into", None) if is_ours else None
        self._attempts = Attempts(
            source, load, combine, self.policy, self.generators, into, is_ours
        )
        self._prepare(parts)
        self._source = source
        if is_worker() and (len(parts) > 1 or not is_plain(options.source)):
            noting = data_files.NamedFiles.around(source, parts, length_hint(options.source))
            self._attempts = self._attempts._replace(source=noting)
        self._prober = Prober(self._attempts, {name: parts.get(name) for name in _LOADING})

    def _generators_of(self, parts: dict[str, Any]) -> Generators:
        return Generators(parts)

    def _prepare(self, parts: dict[str, Any]) -> None:
        """For a subclass, which may replace `_attempts`. No part is `"file.py:name"` any more."""

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Loaded | None]]:
        self._prober.before(task, context)
        began, rows = monotonic(), 0
        results: Iterator[tuple[int, Loaded | None]]
        if self.examine is None:
            results = self._load(task, context)
        else:
            results = self.examine(self._attempts, task, context, self._memory)
        results = traced(results) if task.body.is_traced else results
        for count, loaded in data_files.reported(task.id, results):
            if fault := self._prober.after(task, context, task.rows[rows : rows + count]):
                loaded = Loaded(failures=[(row, fault) for row in task.rows[rows : rows + count]])
            rows += count
            yield count, loaded
        self._prober.count(monotonic() - began)
        if type(source := self._attempts.source) is data_files.NamedFiles and source.is_idle:
            self._attempts = self._attempts._replace(source=self._source)

    def _load(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Loaded | None]]:
        request: Request = task.body
        layout, rows, tables = request.layout, task.rows, []
        if layout is not None:
            fills = 4 * len(rows) >= layout.batches * request.size
            tables = layout.tables(context.view(request.address, fills=fills))
        if not self.options.is_rowwise:
            yield from load_batches(self._attempts, task, context, tables, self._memory)
            return
        arrays = layout.as_rows(tables, request.size) if layout else []
        if self._gatherer and arrays and rows[-1] - rows[0] < len(rows) and not task.alone:
            if context.begin(task.id, ALL_ROWS - rows[0] // request.size):
                self._gatherer.fill([a[rows[0] : rows[-1] + 1] for a in arrays], request.indices)
                yield len(rows), None
        else:
            yield from load_rows(self._attempts, task, context, arrays, self._memory)


def fetched(pairs: list[tuple[Any, Any]]) -> list[Any]:
    """`source[index]` for each pair. The user's `[i]` may draw from the trainer's generators."""
    items: list[Any] = []
    with_generators_restored(items.extend, (unwrapped(source)[index] for source, index in pairs))
    return items


class _Rows:
    """Arrays that samples of one spec are written into."""

    def __init__(
        self, spec: Spec, arrays: list[Array], request: Request, *, is_shared: bool
    ) -> None:
        self.spec, self.arrays, self._is_shared = spec, arrays, is_shared
        self.rows: list[int] = []  # For a piece: which row each of its lines stands for.
        # The writer gives Python's numbers this spec's dtypes, so those must be the final ones.
        is_declared = request.declared is None or not difference(spec.tree, request.declared.tree)
        if is_declared and not needs_coercion(spec, request.hints):
            self.write = quick_writer(spec, arrays, is_shared=is_shared)
        else:
            self.write = lambda sample, line: False

    def put(self, values: list[Array], line: int) -> None:
        write_leaves(self.arrays, values, line, is_shared=self._is_shared)

    def piece(self) -> Overflow:
        return Overflow(self.spec, self.rows, [array[: len(self.rows)] for array in self.arrays])


def load_rows(
    attempts: Attempts, task: Task, context: WorkerContext, arrays: list[Array], memory: int
) -> Iterator[tuple[int, Loaded | None]]:
    """`arrays` are the slot's, with a line for each row of the chunk."""
    request: Request = task.body
    slot = None
    if request.layout is not None:
        slot = _Rows(request.layout.spec, arrays, request, is_shared=not context.in_caller)
    texts = [(leaf, array) for leaf, array in enumerate(arrays) if array.dtype.hasobject]
    for part in request.parts(task.rows):
        done, loaded = _load_part(attempts, task, context, part, slot, memory)
        if done and texts:
            own = [(leaf, array.take(part.rows[:done], 0)) for leaf, array in texts]
            loaded = Loaded(texts=own) if loaded is None else loaded._replace(texts=own)
        if done:
            yield done, loaded
        if done < len(part.rows):
            return


def _load_part(
    attempts: Attempts,
    task: Task,
    context: WorkerContext,
    part: BatchRows,
    slot: _Rows | None,
    memory: int,
) -> tuple[int, Loaded | None]:
    """Stops at the deadline, and after a failure that decides the batch."""
    request: Request = task.body
    loose: dict[Spec, _Rows] = {}
    failures: list[tuple[int, Failure]] = []
    write, latest, done = slot.write if slot else None, None, 0
    for row, item, sample in attempts.samples(task, context, part):
        done += 1
        if write is not None and write(sample, row):
            continue
        if latest is not None and latest.write(sample, len(latest.rows)):
            latest.rows.append(row)
            continue
        flat = sample if type(sample) is Failure else flattened(sample, request, context, item)
        if isinstance(flat, Failure):
            failures.append((row, flat))
            if attempts.policy.on_error == "raise":
                break
            continue
        spec, values = flat
        if slot is not None and spec == slot.spec:
            slot.put(values, row)
            continue
        if spec not in loose:
            # There must be room for the batch being read and the one being loaded.
            if 2 * spec.nbytes(request.size) > memory:
                return done, Loaded(too_large=spec.nbytes(request.size))
            arrays = spec.empty(len(part.rows) - done + 1)
            loose[spec] = _Rows(spec, arrays, request, is_shared=False)
        latest = loose[spec]
        latest.put(values, len(latest.rows))
        latest.rows.append(row)
    if not loose and not failures:
        return done, None
    return done, Loaded([rows.piece() for rows in loose.values()], failures)
