"""A net under all seeding: workers load one sample again, and the parent compares their digests.

If those differ, the loading code has state that tfmpload doesn't control.
"""

from __future__ import annotations

import hashlib
import itertools
import pickle
import threading

from tfmpload.batching.attempts import Attempts, flattened
from tfmpload.batching.request import Part, Probe, Request
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import Task, WorkerContext
from tfmpload.order.plan import Plan, Span
from tfmpload.script import reporting

# A worker checks after so many samples of its own, or after a few if they have taken so long. Twice
# in a row shows a counter, even if all workers have counted equally far.
_DUE = ((150, 0.3), (150, 0.3), (2000, 60.0))
_FEWEST_SAMPLES = 8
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
        nbytes = len(pickle.dumps(indices)) if span.indices.dtype.hasobject else 0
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
    """The worker's side. Any of its threads may call it."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts, self._due, self._loaded = attempts, list(_DUE), 0
        self._seconds = 0.0
        self._lock = threading.Lock()

    def before(self, task: Task, context: WorkerContext) -> None:
        probe = task.body.probe
        if self._due and probe is not None and not task.alone and self._lock.acquire(False):
            try:
                while self._due and self._has_reached(*self._due[0]):
                    del self._due[0]
                    self._check(probe, task, context)
            finally:
                reporting.mute(False)
                self._lock.release()

    def count(self, rows: int, seconds: float) -> None:
        self._loaded += rows
        self._seconds += seconds

    def _has_reached(self, rows: int, seconds: float) -> bool:
        return self._loaded >= (_FEWEST_SAMPLES if self._seconds >= seconds else rows)

    def _check(self, probe: Probe, task: Task, context: WorkerContext) -> None:
        """On the heartbeat it stands as the task's first row, so a hang is noticed as any other."""
        attempts, row, samples = self._attempts, task.rows[0], []
        request: Request = task.body._replace(epoch=probe.epoch, precedents={})
        task = task._replace(body=request)
        reporting.mute(True)
        for place, index in enumerate(probe.indices):
            part = Part(0, [row], [index], probe.first_draw + place - row)
            samples.append(attempts.once(task, context, part)[-1])
            if type(samples[-1]) is Failure:
                return
        value = samples[0]
        if attempts.combine is not None:
            part = Part(0, [row], probe.indices, probe.first_draw)
            value = attempts.combined(task, context, part, row, samples)
        flat = flattened(value, request, context, None, is_batch=attempts.combine is not None)
        if isinstance(flat, Failure):
            return
        digest = hashlib.blake2b()
        for array in flat[1]:
            digest.update(
                ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
        subject = f"{'the batch with ' * (attempts.combine is not None)}{probe.name}"
        reporting.send(reporting.Probed(probe.number, subject, digest.digest()))
