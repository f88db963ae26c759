"""The worker's side of a chunk: load each sample, and write it once, where it will be read."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterator
from time import monotonic
from typing import Any

from tfmpload.batching.attempts import Attempts
from tfmpload.batching.by_batch import load_batches
from tfmpload.batching.by_row import load_rows
from tfmpload.batching.options import ErrorPolicy, LoadOptions
from tfmpload.batching.probe import Prober
from tfmpload.batching.request import Loaded, Request
from tfmpload.executor.functions import is_async, set_up
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext
from tfmpload.samples.draws import has_several_threads
from tfmpload.script.generators import Generators
from tfmpload.script.turns import in_one_turn
from tfmpload.sources.columns import is_plain
from tfmpload.sources.guard import guarded

_LOADING = ("source", "load", "collate")


class BatchJob:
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

    def setup(self) -> None:
        options = self.options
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
        self._attempts = Attempts(source, load, combine, self.policy, self.generators)
        self._prepare(parts)
        self._prober = Prober(self._attempts, {name: parts.get(name) for name in _LOADING})

    def _generators_of(self, parts: dict[str, Any]) -> Generators:
        return Generators(parts)

    def _prepare(self, parts: dict[str, Any]) -> None:
        """For a subclass, which may replace `_attempts`. No part is `"file.py:name"` any more."""

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Loaded | None]]:
        self._prober.before(task, context)
        began, rows = monotonic(), 0
        for count, loaded in self._load(task, context):
            if fault := self._prober.after(task, context, task.rows[rows : rows + count]):
                loaded = Loaded(failures=[(row, fault) for row in task.rows[rows : rows + count]])
            rows += count
            yield count, loaded
        self._prober.count(monotonic() - began)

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
