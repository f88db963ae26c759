"""Decides which worker loads which rows. Pure: it sees neither processes nor a clock."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfmpload.executor.buffer import Allocate, Work
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import MESSAGE_SECONDS, Activity, Message

_PATIENCE_SECONDS = 0.5  # After this, rows that are stuck behind a slow one go to other workers.
_MESSAGES_PER_SECOND = 100  # Of all workers together. Each costs the parent the same.
_LONGEST_SECONDS = 1.0
_STRETCH = 1.5  # A message may take so much longer than wanted, if that keeps a batch whole.
_WHOLE_BELOW_SECONDS = 0.002  # Less than this is not worth splitting.


@dataclass(slots=True)
class Assignment:
    """A task that a worker has been sent."""

    work: Work
    message: Message
    rows: list[int]  # Those that are still this worker's. The first `done` have their results.
    done: int = 0

    def take_back(self, kept: int = 0) -> None:
        """All but the first `kept` rows wait again, unless they are done."""
        kept = max(kept, self.done)
        self.work.requeue(self.rows[kept:])
        self.rows = self.rows[:kept]

    def is_running(self, row: int) -> bool:
        companions = self.work.companions(row)
        return any(each in companions for each in self.rows[self.done :])


@dataclass
class WorkerState:
    assignments: dict[int, Assignment] = field(default_factory=dict)  # By the task's id.
    messages: int = 0
    most_rows: int = 1  # Starts low, so that a worker which soon crashes still gets things done.
    reserved: bool = False  # It is running a row that has crashed, and nothing beside it.
    closing: bool = False  # It will be removed once it has nothing left to do.
    had_pinned: bool = False  # In its latest message. Other work then has its turn.
    has_loaded: bool = False  # Whether it has finished a message of any other work.

    def is_late(self, now: float) -> bool:
        oldest = next(iter(self.assignments.values()), None)
        return oldest is not None and oldest.message.deadline < now


class Scheduler:
    """Used by the dispatcher's thread alone. A call that changes `Work` needs the buffer's lock."""

    def __init__(self, threads: int, message_seconds: float = MESSAGE_SECONDS) -> None:
        self.threads = threads
        self._message_seconds = message_seconds
        # A longer message gains nothing from having the next one at hand.
        self._queues_below_seconds = max(0.2, 2 * message_seconds)
        self.workers: dict[int, WorkerState] = {}
        self.starts_alone = False  # Nothing runs beside the first task.
        self.starting = 0  # The workers that will soon be there, and should get pinned work too.
        self.seconds_per_row: float | None = None
        self._seconds_per_message = math.inf

    def assign(
        self, window: Sequence[Work], allocate: Allocate, now: float, pinned: Sequence[Work] = ()
    ) -> list[tuple[int, Message]]:
        """Hands the earliest waiting rows to the workers that have room."""
        queue = [work for work in reversed(window) if work.waiting]
        window_rows = sum(work.size for work in window) if queue else 0
        messages = self._assign_pinned(pinned, allocate, now, takes_turns=bool(queue))
        if any(work.waiting and work.needs_idle_worker for work in pinned):
            return messages
        while queue and (worker := self._least_busy(now)) is not None:
            state = self.workers[worker]
            if queue[-1].needs_idle_worker and state.messages:
                break
            message = self._message(state, now)
            rows = self._rows_for(state, window_rows, queue[-1].stride)
            self._fill(state, message, queue, rows, allocate)
            messages.append((worker, message))
        return messages + self._assign_pinned(pinned, allocate, now, takes_turns=False)

    def has_room(self, now: float) -> bool:
        return self._least_busy(now) is not None

    def accept(self, worker: int, results: list[tuple[int, int, Any]]) -> None:
        assignments = self.workers[worker].assignments
        for task, count, result in results:
            assignment = assignments[task]
            rows = assignment.rows[assignment.done : assignment.done + count]
            if len(rows) < count:  # Some were taken back, after news of the worker that was late.
                assignment.take_back()
                continue
            assignment.done += count
            if not assignment.work.cancelled:
                assignment.work.accept(rows, result)

    def finish(self, worker: int, task: int, seconds: float) -> int:
        """Ends the message that holds this task. Returns its rows, unless it was pinned work."""
        state, rows = self.workers[worker], 0
        is_pinned = state.assignments[task].work.is_pinned
        for each in state.assignments[task].message.tasks:
            assignment = state.assignments.pop(each.id)
            assignment.take_back()
            rows += assignment.done
        state.messages -= 1
        state.reserved = False
        if rows and not is_pinned:
            state.has_loaded = True
            self.seconds_per_row = _blend(self.seconds_per_row, max(seconds / rows, 1e-8))
            self._seconds_per_message = seconds
            state.most_rows = max(state.most_rows, 4 * rows)
        return 0 if is_pinned else rows

    def reclaim(self, worker: int, activities: list[Activity], now: float) -> None:
        """Takes back the rows that a late worker has not begun, and by the deadline never will.

        `activities` must have been read after `now`.
        """
        current = {activity.task: activity.row for activity in activities}
        for task, assignment in self.workers[worker].assignments.items():
            work, message = assignment.work, assignment.message
            if message.deadline >= now or work.is_pinned:
                continue
            begun = next((other.id for other in message.tasks if other.id in current), None)
            if task == begun:
                row = current[task]
                if row >= 0 or not work.divisible:  # If not, it is at all of its rows at once.
                    assignment.take_back(bisect_left(assignment.rows, work.companions(row).stop))
            elif task > begun if begun is not None else message.queued:
                assignment.take_back()

    def lose(
        self, worker: int, activities: list[Activity], blamed: list[Activity], failure: Failure
    ) -> None:
        """Takes back all that a worker had when it was lost. It must have ended by now.

        A crash counts against a row only if no other row was running in that worker. A timeout
        always counts, but it too fails a row only if that ran alone.
        """
        held = self.workers.pop(worker).assignments
        running = [
            each
            for each in activities
            if each.seconds is not None
            and each.task in held
            and held[each.task].is_running(each.row)
        ]
        for assignment in held.values():
            assignment.take_back()
        ran_alone = len(running) == 1
        for activity in running:
            work, row = held[activity.task].work, activity.row
            work.crashed.add(row)
            counts = activity in blamed and (ran_alone or failure.timed_out)
            if counts and work.count_crash(row, failure.timed_out) and ran_alone:
                work.waiting = [other for other in work.waiting if other != row]
                work.fail(row, failure)

    def work_of(self, worker: int, activity: Activity) -> Work | None:
        state = self.workers.get(worker)
        assignment = state.assignments.get(activity.task) if state else None
        return assignment.work if assignment else None

    def _assign_pinned(
        self, pinned: Sequence[Work], allocate: Allocate, now: float, *, takes_turns: bool
    ) -> list[tuple[int, Message]]:
        if not pinned:
            return []
        messages, counts = [], Counter([each.worker for each in pinned])
        share = len(pinned) / max(len(self.workers) + self.starting, 1)
        is_open = [worker for worker, state in self.workers.items() if self._is_open(state, now)]
        staying = [worker for worker, state in self.workers.items() if not state.closing]
        for work in pinned:
            if not is_open:
                break
            if not work.waiting:
                continue
            if work.worker in self.workers:
                fewest = min([counts[worker] for worker in staying], default=len(pinned))
                work.is_crowded = counts[work.worker] - fewest >= 2
                if work.is_crowded and work.can_move:
                    counts[work.worker] -= 1
                    work.worker, work.is_crowded = None, False
            if (worker := self._place_for(work, is_open, counts, share)) is None:
                continue
            state = self.workers[worker]
            if state.messages if work.needs_idle_worker else takes_turns and state.had_pinned:
                continue
            message = self._message(state, now)
            self._fill(state, message, [work], 1, allocate)
            counts[worker] += work.worker != worker
            work.worker = worker
            if not self._is_open(state, now):
                is_open.remove(worker)
            messages.append((worker, message))
        return messages

    def _place_for(
        self, work: Work, is_open: list[int], counts: Counter[int | None], share: float
    ) -> int | None:
        """Its own worker, or one that has less than its share. None while that is busy."""
        if work.worker in self.workers:
            return work.worker if work.worker in is_open else None
        worker = min(is_open, key=counts.__getitem__)
        return worker if counts[worker] < share else None

    def _message(self, state: WorkerState, now: float) -> Message:
        patience = max(_PATIENCE_SECONDS, 4.5 * self._message_seconds, 2 * self._crowded_seconds)
        return Message([], now + patience, state.messages >= self.threads)

    @property
    def _crowded_seconds(self) -> float:
        """How long a message may be, so that many workers or threads don't swamp the parent."""
        return min(len(self.workers) * self.threads / _MESSAGES_PER_SECOND, _LONGEST_SECONDS)

    def _least_busy(self, now: float) -> int | None:
        is_first = self.starts_alone and self.seconds_per_row is None
        if is_first and any(state.reserved for state in self.workers.values()):
            return None  # A stream's reading has started the others before the first sample.
        best, fewest = None, math.inf
        for worker, state in self.workers.items():
            if state.messages < fewest and self._is_open(state, now):
                best, fewest = worker, state.messages
        return best

    def _is_open(self, state: WorkerState, now: float) -> bool:
        if state.reserved or state.closing:
            return False
        queues = self._seconds_per_message < self._queues_below_seconds
        has_room_in_queue = queues and state.messages < 2 * self.threads
        return state.messages < self.threads or (has_room_in_queue and not state.is_late(now))

    def _rows_for(self, state: WorkerState, window_rows: int, stride: int) -> int:
        if self.seconds_per_row is None:
            return 1
        in_time = self._message_seconds / self.seconds_per_row
        in_time = max(in_time, min(self._crowded_seconds / self.seconds_per_row, stride))
        if in_time < stride <= _STRETCH * in_time:
            in_time = stride
        # Even a window of one batch is enough for every thread to have a message in reserve.
        share = window_rows / (2 * len(self.workers) * self.threads)
        share = max(share, _WHOLE_BELOW_SECONDS / self.seconds_per_row)
        return max(1, int(min(state.most_rows, share, in_time)))

    def _fill(
        self, state: WorkerState, message: Message, queue: list[Work], rows: int, allocate: Allocate
    ) -> None:
        state.messages += 1
        state.had_pinned = queue[-1].is_pinned
        while queue:
            work = queue[-1]
            is_too_much = min(len(work.waiting), work.stride) > rows
            if message.tasks and (is_too_much or work.needs_idle_worker):
                break
            task = work.claim(rows, allocate)
            if self.starts_alone and self.seconds_per_row is None and not work.is_pinned:
                task = task._replace(alone=True)
            message.tasks.append(task)
            state.assignments[task.id] = Assignment(work, message, task.rows)
            rows -= len(task.rows)
            if not work.waiting:
                queue.pop()
            if task.alone:
                state.reserved = True
                break


def _blend(old: float | None, new: float) -> float:
    """A geometric mean, which soon forgets a first sample that was slow with imports."""
    return new if old is None else math.sqrt(old * new)
