"""Decides which worker loads which rows. Pure: it sees neither processes nor a clock."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfmpload.executor.protocol import MESSAGE_SECONDS, Activity, Message, Task
from tfmpload.executor.work import Allocate, Failure, Work

_PATIENCE_SECONDS = 0.5  # After this, rows that are stuck behind a slow one go to other workers.
_STRETCH = 1.5  # A message may take so much longer than wanted, if that keeps an entry whole.
_WHOLE_BELOW_SECONDS = 0.002  # Less than this is not worth splitting.


@dataclass
class Assignment:
    work: Work
    task: Task
    message: Message
    released: bool = False  # Its rows have gone elsewhere; the worker will not start on them.


@dataclass
class WorkerState:
    """What one worker has been given."""

    assignments: dict[int, Assignment] = field(default_factory=dict)
    messages: int = 0
    most_rows: int = 1  # Starts low, so that a worker which soon crashes still gets things done.
    reserved: bool = False  # It is running a suspect, and nothing beside it.
    closing: bool = False  # It will be removed once it has nothing left to do.

    def is_late(self, now: float) -> bool:
        oldest = next(iter(self.assignments.values()), None)
        return oldest is not None and oldest.message.deadline < now


class Scheduler:
    def __init__(self, threads: int, message_seconds: float = MESSAGE_SECONDS) -> None:
        self.threads = threads
        self._wanted_seconds = message_seconds
        # A longer message gains nothing from having the next one at hand.
        self._queues_below_seconds = max(0.2, 2 * message_seconds)
        self._patience_seconds = max(_PATIENCE_SECONDS, 4.5 * message_seconds)
        self.desks: dict[int, WorkerState] = {}
        self.starts_alone = False  # Nothing runs beside the first task.
        self.seconds_per_row: float | None = None
        self._seconds_per_message = math.inf

    def assign(
        self, window: Sequence[Work], allocate: Allocate, now: float
    ) -> list[tuple[int, Message]]:
        """Hands the earliest waiting rows to the workers that have room."""
        queue = [work for work in reversed(window) if work.waiting]
        messages = []
        while queue and (worker := self._roomiest(now)) is not None:
            desk = self.desks[worker]
            if queue[-1].has_suspect and desk.messages:
                break
            message = Message([], now + self._patience_seconds, desk.messages >= self.threads)
            self._fill(desk, message, queue, self._rows_for(desk, window), allocate)
            messages.append((worker, message))
        return messages

    def has_room(self, now: float) -> bool:
        return self._roomiest(now) is not None

    def accept(self, worker: int, results: list[tuple[int, Any]], seconds: float | None) -> None:
        desk = self.desks[worker]
        message = None
        finished = seconds is not None
        for task_id, result in results:
            assignment = desk.assignments.pop(task_id)
            work, task, message = assignment.work, assignment.task, assignment.message
            finished = finished and result is not None
            if assignment.released:
                continue
            work.running -= 1
            if result is None:
                work.requeue(task.rows)
            elif not work.cancelled:
                work.accept(task, result)
        if seconds is not None:
            desk.messages -= 1
            desk.reserved = False
            if message and (finished or seconds > self._wanted_seconds):
                self._learn(desk, sum(len(task.rows) for task in message.tasks), seconds)

    def reclaim(self, worker: int, activities: list[Activity], now: float) -> None:
        """Takes back the rows that a late worker has not begun, and by the deadline never will.

        `activities` must have been read after `now`.
        """
        assignments = self.desks[worker].assignments
        current = {activity.task: activity.row for activity in activities}
        for assignment in assignments.values():
            message, task = assignment.message, assignment.task
            if assignment.released or message.deadline >= now:
                continue
            begun = next((other.id for other in message.tasks if other.id in current), None)
            if task.id == begun:
                if assignment.work.divisible and current[begun] in task.rows:
                    kept = task.rows.index(current[begun]) + 1
                    assignment.work.requeue(task.rows[kept:])
                    assignment.task = task._replace(rows=task.rows[:kept])
            elif task.id > begun if begun is not None else message.queued:
                self._release(assignment)

    def lose(
        self, worker: int, activities: list[Activity], accused: list[Activity], failure: Failure
    ) -> None:
        """Takes back all that a worker had when it was lost, and sees who is to blame.

        A row is only ever convicted of what happened while it ran alone.
        """
        desk = self.desks.pop(worker)
        held = {key: each for key, each in desk.assignments.items() if not each.released}
        for assignment in held.values():
            self._release(assignment)
        active = [each for each in activities if each.task in held and each.seconds is not None]
        for activity in active:
            work = held[activity.task].work
            work.suspects.add(activity.row)
            sole = len(active) == 1
            counts = activity in accused and (sole or failure.timed_out)
            if counts and work.strike(activity.row, failure.timed_out) and sole:
                work.waiting = [row for row in work.waiting if row != activity.row]
                work.fail(activity.row, failure)

    def _release(self, assignment: Assignment) -> None:
        assignment.released = True
        assignment.work.running -= 1
        assignment.work.requeue(assignment.task.rows)

    def _roomiest(self, now: float) -> int | None:
        queues = self._seconds_per_message < self._queues_below_seconds
        best, fewest = None, self.threads * (2 if queues else 1)
        for worker, desk in self.desks.items():
            has_free_thread = desk.messages < self.threads
            is_open = not desk.reserved and not desk.closing
            if is_open and desk.messages < fewest and (has_free_thread or not desk.is_late(now)):
                best, fewest = worker, desk.messages
        return best

    def _rows_for(self, desk: WorkerState, window: Sequence[Work]) -> int:
        if self.seconds_per_row is None:
            return 1
        size, in_time = window[len(window) // 2].size, self._wanted_seconds / self.seconds_per_row
        if in_time < size <= _STRETCH * in_time:
            in_time = size
        # Even a window of one batch is enough for every thread to have a message in reserve.
        share = len(window) * size / (2 * len(self.desks) * self.threads)
        share = max(share, _WHOLE_BELOW_SECONDS / self.seconds_per_row)
        return max(1, int(min(desk.most_rows, share, in_time)))

    def _fill(
        self, desk: WorkerState, message: Message, queue: list[Work], rows: int, allocate: Allocate
    ) -> None:
        desk.messages += 1
        while queue:
            work = queue[-1]
            if message.tasks and (len(work.waiting) > rows or work.has_suspect):
                break
            task = work.claim(rows, allocate)
            if self.starts_alone and self.seconds_per_row is None:
                task = task._replace(alone=True)
            message.tasks.append(task)
            desk.assignments[task.id] = Assignment(work, task, message)
            rows -= len(task.rows)
            if not work.waiting:
                queue.pop()
            if task.alone:
                desk.reserved = True
                break

    def _learn(self, desk: WorkerState, rows: int, seconds: float) -> None:
        measured = max(seconds / rows, 1e-8)
        self.seconds_per_row = _blend(self.seconds_per_row, measured)
        self._seconds_per_message = seconds
        desk.most_rows = max(desk.most_rows, 4 * rows)

    def assignments(self, worker: int, activities: Iterable[Activity]) -> list[Assignment | None]:
        known = self.desks[worker].assignments if worker in self.desks else {}
        return [known.get(activity.task) for activity in activities]


def _blend(old: float | None, new: float) -> float:
    """A geometric mean, which soon forgets a first sample that was slow with imports."""
    return new if old is None else math.sqrt(old * new)
