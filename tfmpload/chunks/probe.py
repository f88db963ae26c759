"""Finds state in the loading code, by loading a sample again with the same draws.

If the two differ and the values that the code reaches have moved, as a cursor does, the samples
depend on who has loaded what. That is an error. Otherwise the difference has come from outside,
and the parent says so once.
"""

from __future__ import annotations

import hashlib
import itertools
import pickle
import threading
from collections.abc import Mapping
from typing import Any

from tfmpload.chunks.attempts import Attempts, flattened
from tfmpload.chunks.request import BatchRows, Probe, Request
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.plans.plan import Plan, Span
from tfmpload.samples.draws import has_several_threads
from tfmpload.script.state import StateWatch
from tfmpload.snapshot import reporting

# A worker checks after so many samples of its own, or after a few if they have taken so long. Twice
# in a row shows a counter, even if all workers have counted equally far.
_DUE = ((150, 0.3), (150, 0.3), (2000, 60.0))
_FEWEST_SAMPLES = 8
_LOOK_FACTOR = 16  # It looks for moved values after its first rows, and then ever more seldom.
_ROWS_WITH_PROBE = 100_000
_BYTES_OF_PROBES = 256 << 20

_numbers = itertools.count()


class Probes:
    """The parent's side. The consumer chooses a sample that has loaded well, and tasks offer it."""

    def __init__(self, *, is_wanted: bool) -> None:
        self._probe: Probe | None = None
        self._rows_left = _ROWS_WITH_PROBE if is_wanted else 0

    def choose(self, plan: Plan, span: Span, rows: slice) -> None:
        """One sample, or those of a batch that is made whole."""
        indices = span.indices[rows].tolist()
        name = plan.identify(indices[0], span.epoch).name
        self._probe = Probe(next(_numbers), span.epoch, span.draw_number(rows.start), indices, name)
        # It goes along with every task, and a stream's items may be large.
        nbytes = len(pickle.dumps(indices)) if type(indices[0]) is tuple else 0
        self._rows_left = min(self._rows_left, _BYTES_OF_PROBES // (nbytes + 1))

    def offer(self, rows: int) -> Probe | None:
        self._rows_left -= rows
        return self._probe if self._rows_left > 0 else None

    @property
    def needs_one(self) -> bool:
        return self._probe is None and self._rows_left > 0

    def forget(self) -> None:
        """After a seek the sample may be one that was skipped, or the source another."""
        self._probe = None


class Prober:
    """The worker's side. Any of its threads may call it. `roots` are the user's code and data."""

    def __init__(self, attempts: Attempts, roots: Mapping[str, Any]) -> None:
        self._attempts, self._due, self._loaded = attempts, list(_DUE), 0
        self._roots, self._watch, self._next_look = roots, StateWatch(roots), 1
        self._digests: dict[int, bytes | None] = {}  # Of the parent's probes.
        self._is_from_the_start: bool | None = None
        self._fault: Failure | None = None
        self._seconds = 0.0
        self._lock = threading.Lock()

    def before(self, task: Task, context: WorkerContext) -> None:
        """Loads the sample that the parent has chosen, if that is due."""
        probe = task.body.probe
        if self._due and probe is not None and not task.alone and self._lock.acquire(False):
            try:
                while self._due and self._has_reached(*self._due[0]):
                    del self._due[0]
                    self._report(probe, task, context)
            finally:
                self._lock.release()

    def after(self, task: Task, context: WorkerContext, rows: list[int]) -> Failure | None:
        """Before these rows are sent. Nothing is loaded again unless a value has moved."""
        self._loaded += len(rows)
        if self._loaded >= self._next_look and not task.alone and self._lock.acquire(False):
            try:
                is_first, self._next_look = self._next_look == 1, self._loaded * _LOOK_FACTOR
                self._look(task, context, rows, is_first=is_first)
            finally:
                self._lock.release()
        return self._fault

    def count(self, seconds: float) -> None:
        self._seconds += seconds

    def _has_reached(self, rows: int, seconds: float) -> bool:
        return self._loaded >= (_FEWEST_SAMPLES if self._seconds >= seconds else rows)

    def _report(self, probe: Probe, task: Task, context: WorkerContext) -> None:
        if (digest := self._digest(probe, task, context, task.rows[0])) is None:
            return
        if self._digests.setdefault(probe.number, digest) != digest:
            self._blame(self._watch.moved(only_counters=has_several_threads()))
        if self._fault is None:
            subject = f"{'the batch with ' * (self._attempts.combine is not None)}{probe.name}"
            reporting.send(reporting.Probed(probe.number, subject, digest))

    def _look(self, task: Task, context: WorkerContext, rows: list[int], *, is_first: bool) -> None:
        """In the caller, a run from its start calls the code as a plain loop does."""
        request: Request = task.body
        if self._is_from_the_start is None:
            self._is_from_the_start = not request.epoch and not request.first_draw
        only_counters = context.in_caller or has_several_threads()
        if context.in_caller and self._is_from_the_start:
            return
        # A first sample often fills a cache.
        if not self._watch.moved(only_counters=only_counters, with_growth=not is_first):
            return
        part = next(part for part in request.parts(task.rows) if rows[0] in part.rows)
        indices = part.indices if self._attempts.combine is not None else part.indices[:1]
        probe = Probe(0, request.epoch, part.draw_offset + part.rows[0], indices, "")
        watch = StateWatch(self._roots)
        digests = {self._digest(probe, task, context, rows[0]) for _ in range(2)}
        if len(digests - {None}) > 1:
            self._blame(watch.moved(only_counters=only_counters))

    def _blame(self, paths: list[str]) -> None:
        if paths:
            self._fault = Failure(
                "depends on what was loaded before it. As a check, a sample was loaded again with "
                f"the same draws and came out different, and {', '.join(paths[:3])} had changed. "
                "Each worker has its own such state, and a resume has none, so samples would be "
                "lost or doubled. Make each sample depend only on its item, tfmpload.rng() and "
                "tfmpload.sample_info(). For data that can only be read in order, pass a generator "
                "function as the source.",
                is_fatal=True,
            )

    def _digest(self, probe: Probe, task: Task, context: WorkerContext, row: int) -> bytes | None:
        """On the heartbeat it stands as that row, so a hang is noticed as any other."""
        request: Request = task.body._replace(epoch=probe.epoch, hints={})
        reporting.mute(True)
        try:
            value = self._loaded_again(probe, task._replace(body=request), context, row)
        finally:
            reporting.mute(False)
        if type(value) is Failure:
            return None
        flat = flattened(value, request, context, None, is_batch=self._attempts.combine is not None)
        if isinstance(flat, Failure):
            return None
        digest = hashlib.blake2b()
        for array in flat[1]:
            digest.update(
                ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
        return digest.digest()

    def _loaded_again(self, probe: Probe, task: Task, context: WorkerContext, row: int) -> Any:
        attempts = self._attempts

        def load(own_context: WorkerContext, places: slice) -> list[Any]:
            numbered = list(enumerate(probe.indices, probe.first_draw - row))[places]
            parts = [BatchRows(0, [row], [index], offset) for offset, index in numbered]
            return [attempts.once(task, own_context, part)[-1] for part in parts]

        if attempts.combine is None:
            return load(context, slice(1))[0]
        samples = [each for own in context.spread(load, len(probe.indices)) for each in own]
        if failure := next((each for each in samples if type(each) is Failure), None):
            return failure
        part = BatchRows(0, [row], probe.indices, probe.first_draw)
        return attempts.combined(task, context, part, row, samples)
