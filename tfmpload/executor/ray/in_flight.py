"""What the parent knows of a worker that has a clock of its own, and whose news comes late.

Pure: it sees neither Ray nor a clock.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from tfmpload.executor.protocol import ALL_ROWS, Activity, Message
from tfmpload.executor.ray.actors import Report


@dataclass
class _Sent:
    message: Message
    at: float
    deadline: float  # On the worker's clock.
    unanswered: list[int]
    seconds: float = 0.0


class InFlight:
    def __init__(self, threads: int) -> None:
        self._is_serial = threads == 1
        self.report = Report(-math.inf, [])
        self._sent: list[_Sent] = []
        self._heard = -math.inf
        self._clock_leads: deque[float] = deque(maxlen=32)

    def compare_clocks(self, theirs: float, ours: float) -> None:
        self._clock_leads.append(theirs - ours)
        self._heard = ours

    def note_sent(self, message: Message, now: float) -> float:
        """Returns the message's deadline on the worker's clock."""
        # The reply that travelled fastest shows the lead best.
        deadline = message.deadline + max(self._clock_leads)
        self._sent.append(_Sent(message, now, deadline, [task.id for task in message.tasks]))
        return deadline

    def note_answer(self, task: int, seconds: float) -> float | None:
        """Returns the time of the task's whole message, if that is now answered."""
        self.report = self.report._replace(is_stopped=False)
        sent = next(each for each in self._sent if task in each.unanswered)
        sent.unanswered.remove(task)
        sent.seconds += seconds
        if sent.unanswered:
            return None
        self._sent = [each for each in self._sent if each is not sent]
        return sent.seconds

    def longest_wait(self, now: float) -> float:
        """The age of its oldest message. With one thread, that one waited for the last answer."""
        if not self._sent:
            return 0.0
        return now - (max(self._sent[0].at, self._heard) if self._is_serial else self._sent[0].at)

    def activities(self, now: float) -> list[Activity]:
        """The latest report, put so that the scheduler takes back no row that may yet be loaded."""
        clock, reported, is_stopped = self.report
        if is_stopped and not reported:
            return []
        unanswered = {task for sent in self._sent for task in sent.unanswered}
        newest = max((each.task for each in reported if each.task in unanswered), default=math.inf)
        activities = []
        for sent in self._sent:
            own = [each for each in reported if each.task in sent.unanswered]
            # Of a late message, the row in the report is taken for the last one it will begin.
            if own and (now < sent.message.deadline or clock > sent.deadline):
                activities += own
            elif sent.unanswered[0] <= newest:  # Its results may be on their way.
                activities.append(Activity(sent.unanswered[-1], ALL_ROWS, None))
        return activities
