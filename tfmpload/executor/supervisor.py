"""Starts workers, and replaces those that die, hang or grow too large."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tfmpload.errors import WorkerError
from tfmpload.executor import resources
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import (
    REVIEW_SECONDS,
    Activity,
    Backend,
    Died,
    Failed,
    Finished,
    Progressed,
    Ready,
    Resigned,
    WorkerOptions,
)
from tfmpload.executor.scheduler import Scheduler, WorkerState
from tfmpload.executor.sizer import CpuUsage, Sizer

logger = logging.getLogger("tfmpload")

WARN_AFTER_SECONDS = 60.0
_UNWANTED_SECONDS = 2.0  # How long a sample that nobody wants any more may hold up a worker.
_USUAL_START_SECONDS = 10.0
_TRIAL_SECONDS = 2.0  # What it may cost each core to start workers that may not help.
_KILLED_STARTS_ALLOWED = 20
_IDLE_DEATHS_ALLOWED = 50
_NO_FAILURE = Failure("")


@dataclass
class _Record:
    heard: float  # When it last spoke, or was given something to do after a pause.
    weighed: float = -math.inf
    first_bytes: int | None = None  # After its first sample.
    warned_of: object = None


class Supervisor:
    """Runs on the dispatcher's thread. The consumer only reads its attributes.

    It takes `lock`, the buffer's, just around the scheduler's calls. Starting a worker, ending
    one, asking for its stack and logging can all take long, and happen without the lock.
    """

    def __init__(
        self, backend: Backend, options: WorkerOptions, scheduler: Scheduler, lock: threading.RLock
    ) -> None:
        self.restarts = 0
        self.has_tensorflow = False
        self.records: dict[int, _Record] = {}
        self._backend, self._options, self._scheduler = backend, options, scheduler
        self._lock = lock
        # Without a count, the first worker starts alone: a download or cache fill runs once.
        self.wanted = options.count or 1
        scheduler.starts_alone = options.count is None
        self._worker_bytes: int | None = None
        self._is_measured = False  # Whether that is from after a first sample.
        self._sizer, self._cpus = Sizer(), resources.usable_cpus()
        self._memory = resources.total_memory()
        self._start_seconds = math.inf  # Of the quickest start.
        self._failed_starts = 0
        self._idle_deaths = 0
        self._next_review = 0.0

    @property
    def is_busy(self) -> bool:
        states = list(self._scheduler.workers.values())
        return len(states) < len(self.records) or any(state.messages for state in states)

    def handle(self, event: Ready | Progressed | Finished | Failed | Died | Resigned) -> None:
        if isinstance(event, Progressed):
            self._idle_deaths = 0
            self.records[event.worker].heard = time.monotonic()
            with self._lock:
                self._scheduler.accept(event.worker, event.results)
        elif isinstance(event, Finished):
            self.has_tensorflow |= event.has_tensorflow
            self.records[event.worker].heard = time.monotonic()
            with self._lock:
                rows = self._scheduler.finish(event.worker, event.task, event.seconds)
            self._sizer.note_rows(rows, event.seconds if rows else 0)
            self._check_memory(event.worker)  # Now no sample's passing needs look like a leak.
        elif isinstance(event, Ready):
            seconds = time.monotonic() - self.records[event.worker].heard
            self._failed_starts, self._start_seconds = 0, min(self._start_seconds, seconds)
            self._scheduler.workers[event.worker] = WorkerState()
        elif isinstance(event, Failed):
            raise WorkerError(
                "A worker could not start. It has to import what your functions and data "
                f"refer to, and then run setup.\n\n{event.traceback}"
            )
        elif isinstance(event, Resigned):
            self._remove(event.worker)
        else:
            self._handle_death(event)

    def note_sent(self, worker: int) -> None:
        if self._scheduler.workers[worker].messages == 1:
            self.records[worker].heard = time.monotonic()

    def review(self, work_is_waiting: Callable[[], bool], is_awaited: bool) -> None:
        """Looks for trouble now and then, and starts a worker for every empty place."""
        now = time.monotonic()
        if now >= self._next_review:
            self._next_review = now + REVIEW_SECONDS
            for worker in list(self.records):
                self._check_progress(worker, now, work_is_waiting)
            self._consider_more(now, is_awaited)
            self._resize()
        for worker, state in list(self._scheduler.workers.items()):
            if state.closing and not state.messages:
                self._remove(worker)
        starting = sum(
            worker not in self._scheduler.workers and now - record.heard < _USUAL_START_SECONDS
            for worker, record in self.records.items()
        )
        self._scheduler.starting = starting + (missing := max(self.wanted - len(self.records), 0))
        # More than the cores can start at once would all be ready only with the last.
        for _ in range(min(missing, self._cpus - starting) if self._sizer.count else missing):
            self.records[self._backend.add()] = _Record(now)

    def _consider_more(self, now: float, is_awaited: bool) -> None:
        states, sizer, count = self._scheduler.workers, self._sizer, self.wanted
        if self._options.count is not None or not self._is_measured:
            return
        if len(states) != count or any(
            record.first_bytes is None for record in self.records.values()
        ):
            sizer.restart()  # The first sample of a worker is slow with imports.
            return
        sizer.look(is_awaited, sum(state.messages > 0 for state in states.values()) / count)
        if sizer.is_due(now, count):
            pids = [pid for worker in states if (pid := self._backend.pid(worker)) is not None]
            used = sum(map(resources.cpu_seconds, pids))
            usage = CpuUsage(
                used, time.process_time(), resources.idle_seconds(), resources.usable_cpus()
            )
            cheap = int(self._cpus * _TRIAL_SECONDS / max(self._start_seconds, 1e-3))
            most = self._backend.most_count(self._worker_bytes or 0, count)
            sizer.judge(now, usage, count, min(most, count + max(3 * count, cheap)))

    def _resize(self) -> None:
        if self._options.count is None and self._worker_bytes is not None:
            self.wanted = self._backend.fitting_count(self._worker_bytes, self._sizer.count)
            staying = [state for state in self._scheduler.workers.values() if not state.closing]
            for state in staying[self.wanted :]:
                state.closing = True

    def _check_memory(self, worker: int) -> None:
        record, state = self.records[worker], self._scheduler.workers[worker]
        is_first = record.first_bytes is None and state.has_loaded
        if state.closing or (record.heard < record.weighed + REVIEW_SECONDS and not is_first):
            return
        record.weighed, held = record.heard, self._backend.private_bytes(worker)
        if record.first_bytes is None:
            record.first_bytes = held if state.has_loaded else None
            if not self._is_measured:
                self._worker_bytes, self._is_measured = held, state.has_loaded
            self._resize()
            return
        grown, limit = held - record.first_bytes, resources.growth_limit(self._memory, self.wanted)
        if grown > limit and (grown := grown - self._backend.miscounted_bytes()) > limit:
            state.closing = True
            self.restarts += 1
            logger.warning(
                "A worker has grown by %d MB since its first sample, and is being replaced. "
                "Does load() leak memory?",
                grown >> 20,
            )

    def _check_progress(self, worker: int, now: float, work_is_waiting: Callable[[], bool]) -> None:
        state, record = self._scheduler.workers.get(worker), self.records[worker]
        if state is None:
            if now - record.heard > WARN_AFTER_SECONDS:
                self._warn(worker, "start", "A worker is still starting", now - record.heard)
            return
        if not state.messages:
            return
        activities = self._backend.activities(worker)
        with self._lock:
            self._scheduler.reclaim(worker, activities, now)
        timeout, silence = self._options.timeout, now - record.heard
        is_resting = all(activity.seconds is None for activity in activities)
        # It is stuck outside of the user's code, where no sample's clock runs.
        if not activities or (is_resting and resources.is_stopped(self._backend.pid(worker))):
            if timeout is not None and silence > max(timeout, _UNWANTED_SECONDS):
                self._replace(worker, "gave no answer")
            elif silence > WARN_AFTER_SECONDS:
                self._warn(worker, record.heard, "A worker has given no answer", silence)
            return
        longest = max(activities, key=lambda activity: activity.seconds or 0)
        seconds = longest.seconds or 0
        works = [self._scheduler.work_of(worker, activity) for activity in activities]
        if timeout is not None and seconds > timeout:
            late = [each for each in activities if (each.seconds or 0) > timeout]
            summary = f"took longer than timeout={timeout:g} seconds, twice."
            failure = Failure(summary, self._backend.stack(worker), timed_out=True)
            self._replace(worker, f"took over {timeout:g} s", activities, late, failure)
        elif all(work and work.cancelled for work in works):
            if seconds > _UNWANTED_SECONDS and work_is_waiting():
                self._remove(worker)
        elif timeout is None and seconds > WARN_AFTER_SECONDS:
            subject = f"A worker is still loading {self._names(worker, [longest])}"
            self._warn(worker, longest[:2], subject, seconds)

    def _handle_death(self, death: Died) -> None:
        worker, stack = death.worker, self._backend.stack(death.worker)
        if worker not in self._scheduler.workers:
            self._failed_starts += 1
            allowed = _KILLED_STARTS_ALLOWED if self._worker_bytes is not None else 2
            if not death.from_outside or self._failed_starts > allowed:
                raise WorkerError(
                    f"A worker died of {death.cause} while starting: in an import, or in setup."
                    f"\n\n{stack}".rstrip()
                )
            self._replace(worker, f"died of {death.cause} while starting")
            return
        activities = self._backend.activities(worker)
        self._idle_deaths += all(activity.seconds is None for activity in activities)
        if self._idle_deaths > _IDLE_DEATHS_ALLOWED:
            raise WorkerError(f"Workers keep dying of {death.cause} between samples.\n\n{stack}")
        summary = f"kills its worker every time, with {death.cause}."
        if death.cause == "signal SIGKILL":
            summary += " The system sends that signal when memory runs out."
        what = f"died of {death.cause}"
        self._replace(worker, what, activities, activities, Failure(summary, stack))

    def _replace(
        self,
        worker: int,
        what: str,
        activities: Sequence[Activity] = (),
        blamed: Sequence[Activity] = (),
        failure: Failure = _NO_FAILURE,
    ) -> None:
        names = self._names(worker, blamed)
        logger.warning("A worker %s%s, and is being replaced.", what, names and f" at {names}")
        self.restarts += 1
        self._remove(worker, activities, blamed, failure)

    def _remove(
        self,
        worker: int,
        activities: Sequence[Activity] = (),
        blamed: Sequence[Activity] = (),
        failure: Failure = _NO_FAILURE,
    ) -> None:
        # It ends first: once its rows are settled, the consumer may take the memory that it writes.
        self._backend.remove(worker)
        del self.records[worker]
        if worker in self._scheduler.workers:
            with self._lock:
                self._scheduler.lose(worker, list(activities), list(blamed), failure)

    def _names(self, worker: int, activities: Sequence[Activity]) -> str:
        works = ((self._scheduler.work_of(worker, each), each.row) for each in activities)
        names = [work.name(row) for work, row in works if work]
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def _warn(self, worker: int, about: object, subject: str, seconds: float) -> None:
        if self.records[worker].warned_of != about:
            self.records[worker].warned_of = about
            hint = "" if about == "start" else " Pass timeout= to put a limit on that."
            stack = self._backend.stack(worker)
            logger.warning("%s after %.0f s.%s\n%s", subject, seconds, hint, stack)
