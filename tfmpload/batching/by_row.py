"""Loads samples straight into the rows of their batches. Several workers may share a batch."""

from __future__ import annotations

from collections.abc import Iterator

from tfmpload.batching.attempts import Attempts, flattened
from tfmpload.batching.request import Loaded, Part, Piece, Request
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.samples.arrays import Array
from tfmpload.samples.mismatch import difference
from tfmpload.samples.precedents import gives_way
from tfmpload.samples.spec import Spec
from tfmpload.samples.writer import quick_writer, write_leaves


class _Rows:
    """Arrays that samples of one spec are written into."""

    def __init__(
        self, spec: Spec, arrays: list[Array], request: Request, *, is_shared: bool
    ) -> None:
        self.spec, self.arrays, self._is_shared = spec, arrays, is_shared
        self.rows: list[int] = []  # For a piece: which row each of its lines stands for.
        # The writer gives Python's numbers this spec's dtypes, so those must be the final ones.
        is_declared = request.declared is None or not difference(spec.tree, request.declared.tree)
        if is_declared and not gives_way(spec, request.precedents):
            self.write = quick_writer(spec, arrays, is_shared=is_shared)
        else:
            self.write = lambda sample, line: False

    def put(self, values: list[Array], line: int) -> None:
        write_leaves(self.arrays, values, line, is_shared=self._is_shared)

    def piece(self) -> Piece:
        return Piece(self.spec, self.rows, [array[: len(self.rows)] for array in self.arrays])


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
    part: Part,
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
