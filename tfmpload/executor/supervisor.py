"""Keeps a pool staffed: starts workers, and replaces the dead, the hung and the bloated."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from tfmpload.errors import WorkerError
from tfmpload.executor import resources
from tfmpload.executor.protocol import (
    Activity,
    Backend,
    Died,
    Event,
    Failed,
    Ready,
    Replied,
    WorkerOptions,
)
from tfmpload.executor.scheduler import Scheduler, WorkerState
from tfmpload.executor.work import Failure

logger = logging.getLogger("tfmpload")

WARN_AFTER_SECONDS = 60.0
REVIEW_SECONDS = 0.1
_UNWANTED_SECONDS = 2.0  # How long a sample that nobody wants any more may hold up a worker.
_KILLED_STARTS_ALLOWED = 20
_IDLE_DEATHS_ALLOWED = 50


@dataclass
class _Record:
    heard: float  # When it last spoke, or was given something to do after a pause.
    weighed: float = -math.inf
    first_bytes: int | None = None
    warned_of: object = None


class Supervisor:
    def __init__(self, pool: Backend, options: WorkerOptions, scheduler: Scheduler) -> None:
        self.restarts = 0
        self.has_tensorflow = False
        self.records: dict[int, _Record] = {}
        self._pool = pool
        self._options = options
        self._scheduler = scheduler
        # Without a count, the first worker starts alone: a download or cache fill runs once.
        self.wanted = options.count or 1
        scheduler.starts_alone = options.count is None
        self._worker_bytes: int | None = None
        self._memory = resources.total_memory()
        self._failed_starts = 0
        self._idle_deaths = 0
        self._next_review = 0.0

    @property
    def is_busy(self) -> bool:
        desks = self._scheduler.desks
        return len(desks) < len(self.records) or any(desk.messages for desk in desks.values())

    def handle(self, event: Event) -> None:
        if isinstance(event, Replied):
            self._idle_deaths = 0
            self.has_tensorflow |= event.has_tensorflow
            self._scheduler.accept(event.worker, event.results, event.seconds)
            self.records[event.worker].heard = time.monotonic()
            if event.seconds is not None:  # Between samples, whose passing needs are no leak.
                self._check_memory(event.worker)
        elif isinstance(event, Ready):
            self._failed_starts = 0
            self._scheduler.desks[event.worker] = WorkerState()
        elif isinstance(event, Failed):
            raise WorkerError(
                "A worker could not start. It has to import what your functions and data "
                f"refer to, and then run setup.\n\n{event.traceback}"
            )
        else:
            self._bury(event)

    def note_sent(self, worker: int) -> None:
        if self._scheduler.desks[worker].messages == 1:
            self.records[worker].heard = time.monotonic()

    def review(self, work_is_waiting: Callable[[], bool]) -> None:
        """Looks for trouble now and then, and fills every empty place."""
        now = time.monotonic()
        if now >= self._next_review:
            self._next_review = now + REVIEW_SECONDS
            for worker in list(self.records):
                self._check_progress(worker, now, work_is_waiting())
            self._resize()
        for worker, desk in list(self._scheduler.desks.items()):
            if desk.closing and not desk.messages:
                self._remove(worker)
        for _ in range(self.wanted - len(self.records)):
            self.records[self._pool.add()] = _Record(now)

    def _resize(self) -> None:
        if self._options.count is None and self._worker_bytes is not None:
            self.wanted = self._pool.fitting_count(self._worker_bytes)
            staying = [desk for desk in self._scheduler.desks.values() if not desk.closing]
            for desk in staying[self.wanted :]:
                desk.closing = True

    def _check_memory(self, worker: int) -> None:
        record, desk = self.records[worker], self._scheduler.desks[worker]
        if desk.closing or record.heard < record.weighed + REVIEW_SECONDS:
            return
        record.weighed, held = record.heard, self._pool.private_bytes(worker)
        if record.first_bytes is None:
            record.first_bytes = held
            self._worker_bytes = held if self._worker_bytes is None else self._worker_bytes
            self._resize()
        elif (grown := held - record.first_bytes) > resources.growth_limit(
            self._memory, self.wanted
        ):
            desk.closing = True
            self.restarts += 1
            logger.warning(
                "A worker has grown by %d MB since its first sample, and is being replaced. "
                "Does load() leak memory?",
                grown >> 20,
            )

    def _check_progress(self, worker: int, now: float, work_is_waiting: bool) -> None:
        desk, record = self._scheduler.desks.get(worker), self.records[worker]
        if desk is None:
            if now - record.heard > WARN_AFTER_SECONDS:
                self._warn(worker, "start", "A worker is still starting", now - record.heard)
            return
        if not desk.messages:
            return
        activities = self._pool.activities(worker)
        self._scheduler.reclaim(worker, activities, now)
        timeout, silence = self._options.timeout, now - record.heard
        is_resting = all(activity.seconds is None for activity in activities)
        # It is stuck outside of the user's code, where no sample's clock runs.
        if not activities or (is_resting and resources.is_stopped(self._pool.pid(worker))):
            if timeout is not None and silence > max(timeout, _UNWANTED_SECONDS):
                self._replace(worker, "gave no answer", [], [], Failure(""))
            elif silence > WARN_AFTER_SECONDS:
                self._warn(worker, record.heard, "A worker has given no answer", silence)
            return
        longest = max(activities, key=lambda activity: activity.seconds or 0)
        seconds = longest.seconds or 0
        assignments = self._scheduler.assignments(worker, activities)
        if timeout is not None and seconds > timeout:
            late = [each for each in activities if (each.seconds or 0) > timeout]
            summary = f"took longer than timeout={timeout:g} seconds, twice."
            failure = Failure(summary, self._pool.stack(worker), timed_out=True)
            self._replace(worker, f"took over {timeout:g} s", activities, late, failure)
        elif all(each and each.work.cancelled for each in assignments):
            if work_is_waiting and seconds > _UNWANTED_SECONDS:
                self._scheduler.lose(worker, [], [], Failure(""))
                self._remove(worker)
        elif timeout is None and seconds > WARN_AFTER_SECONDS:
            subject = f"A worker is still loading {self._names(worker, [longest])}"
            self._warn(worker, longest[:2], subject, seconds)

    def _bury(self, death: Died) -> None:
        worker, stack = death.worker, self._pool.stack(death.worker)
        if worker not in self._scheduler.desks:
            self._failed_starts += 1
            allowed = _KILLED_STARTS_ALLOWED if self._worker_bytes is not None else 2
            if not death.from_outside or self._failed_starts > allowed:
                raise WorkerError(
                    f"A worker died of {death.cause} while starting: in an import, or in setup."
                    f"\n\n{stack}".rstrip()
                )
            self._replace(worker, f"died of {death.cause} while starting", [], [], Failure(""))
            return
        activities = self._pool.activities(worker)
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
        activities: list[Activity],
        accused: list[Activity],
        failure: Failure,
    ) -> None:
        names = self._names(worker, accused)
        logger.warning("A worker %s%s, and is being replaced.", what, names and f" at {names}")
        self.restarts += 1
        if worker in self._scheduler.desks:
            self._scheduler.lose(worker, activities, accused, failure)
        self._remove(worker)

    def _remove(self, worker: int) -> None:
        self._pool.remove(worker)
        self._scheduler.desks.pop(worker, None)
        del self.records[worker]

    def _names(self, worker: int, activities: list[Activity]) -> str:
        pairs = zip(self._scheduler.assignments(worker, activities), activities, strict=True)
        names = [each.work.name(activity.row) for each, activity in pairs if each]
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    def _warn(self, worker: int, about: object, subject: str, seconds: float) -> None:
        if self.records[worker].warned_of != about:
            self.records[worker].warned_of = about
            hint = "" if about == "start" else " Pass timeout= to put a limit on that."
            stack = self._pool.stack(worker)
            logger.warning("%s after %.0f s.%s\n%s", subject, seconds, hint, stack)
