"""Decides whether more workers would help. Pure: it sees neither processes nor a clock."""

from __future__ import annotations

import math
from typing import NamedTuple

_STRETCH_SECONDS = 0.25
_LONGEST_STRETCH_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 20.0
_STARVED, _BUSY = 0.3, 0.75  # Of the time: the consumer waits, and the workers have work.
_HELPS = 0.3  # Of the rate before an addition, or of the added workers' share if that is less.


class CpuUsage(NamedTuple):
    """CPU seconds so far, and the CPUs."""

    workers: float
    trainer: float
    idle: float  # Of the cores that this process may run on.
    cpus: int  # Under a quota, there are idle cores that it can't use.


class _Step(NamedTuple):
    workers: int
    seconds_per_row: float


class Sizer:
    """Fills idle cores with workers while the consumer waits, and keeps those that help.

    It judges by stretches of time in which no worker starts or ends.
    """

    def __init__(self) -> None:
        self.count = 0  # What it has grown to.
        self._before: _Step | None = None  # The latest addition, until it has been judged.
        self._pause, self._paused_until = _FIRST_PAUSE_SECONDS, -math.inf
        self.restart()

    def restart(self) -> None:
        self._began: tuple[float, CpuUsage] | None = None
        self._looks = self._rows = 0
        self._starved = self._busy = self._seconds = 0.0

    def note_rows(self, rows: int, seconds: float) -> None:
        self._rows, self._seconds = self._rows + rows, self._seconds + seconds

    def look(self, is_starved: bool, busy_share: float) -> None:
        self._looks += 1
        self._starved, self._busy = self._starved + is_starved, self._busy + busy_share

    def is_due(self, now: float, workers: int) -> bool:
        """Whether `judge` is to be called: at the start of a stretch, and at its end."""
        if self._began is None:
            return now >= self._paused_until
        return now - self._began[0] >= _STRETCH_SECONDS and self._rows >= workers

    def judge(self, now: float, usage: CpuUsage, workers: int, most: int) -> None:
        began, looks, rows = self._began, max(self._looks, 1), max(self._rows, 1)
        starved, busy, per_row = self._starved / looks, self._busy / looks, self._seconds / rows
        self.restart()
        self._began = now, usage
        if began is None:
            return
        seconds, before, self._before = now - began[0], self._before, None
        if before is not None:
            # So many would give this rate if they didn't hinder each other, as at a busy server.
            useful = workers * before.seconds_per_row / max(per_row, 1e-9)
            gain, added = useful - before.workers, workers - before.workers
            helps = gain >= _HELPS * min(added, before.workers)
            if (kept := math.ceil(2 * useful) if helps else before.workers) < workers:
                self.count, self._began = kept, None
                self._paused_until, self._pause = now + self._pause, 2 * self._pause
                return
        # A long stretch with few looks is one in which the workers mostly had nothing to do.
        is_active = looks >= min(seconds, _LONGEST_STRETCH_SECONDS) / _STRETCH_SECONDS
        if is_active and starved >= _STARVED and busy >= _BUSY:
            used, trainer, idle = ((usage[n] - began[1][n]) / seconds for n in range(3))
            idle, each = min(idle, usage.cpus - used - trainer), max(used / workers, 1e-3)
            # Half of what is idle, because others may be growing into it too.
            more = int(idle / 2 / each) if idle >= 0.5 else 0
            if (count := min(workers + more, most)) > workers:
                self.count, self._before = count, _Step(workers, per_row)
