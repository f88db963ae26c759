"""The worker's side of a chunk: load each sample, and write it once, where it will be read."""

from __future__ import annotations

from collections.abc import Iterator

from tfmpload.batching.attempts import Attempts
from tfmpload.batching.by_batch import load_batches
from tfmpload.batching.by_row import load_rows
from tfmpload.batching.options import ErrorPolicy, LoadOptions
from tfmpload.batching.request import Loaded, Request
from tfmpload.executor.functions import resolved
from tfmpload.executor.protocol import ALL_ROWS, Task, WorkerContext


class BatchJob:
    """`memory` is what is available for batches, in bytes."""

    def __init__(self, options: LoadOptions, policy: ErrorPolicy, memory: int) -> None:
        self._options, self._policy, self._memory = options, policy, memory

    def setup(self) -> None:
        options = self._options
        load = None if options.load is None else resolved(options.load)
        collate = None if options.collate is None else resolved(options.collate)
        load, combine = (None, load) if options.load_batches else (load, collate)
        self._attempts = Attempts(options.source, load, combine, self._policy)
        self._gatherer = options.gatherer()
        if options.setup is not None:
            resolved(options.setup)()

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Loaded | None]]:
        request: Request = task.body
        layout, rows, tables = request.layout, task.rows, []
        if layout is not None:
            fills = 4 * len(rows) >= layout.batches * request.size
            tables = layout.tables(context.view(request.address, fills=fills))
        if not self._options.is_rowwise:
            yield from load_batches(self._attempts, task, context, tables, self._memory)
            return
        arrays = layout.as_rows(tables, request.size) if layout else []
        if self._gatherer and arrays and rows[-1] - rows[0] < len(rows) and not task.alone:
            if context.begin(task.id, ALL_ROWS - rows[0] // request.size):
                self._gatherer.fill([a[rows[0] : rows[-1] + 1] for a in arrays], request.indices)
                yield len(rows), None
        else:
            yield from load_rows(self._attempts, task, context, arrays, self._memory)
