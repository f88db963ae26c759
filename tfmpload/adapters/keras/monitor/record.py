"""A run as a bounded series of intervals, each the difference of two readings of the counters."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tfmpload.executor import resources

_MOST_INTERVALS = 1000


@dataclasses.dataclass(frozen=True)
class Interval:
    """A stretch of training. CPU is counted in cores."""

    end: float  # Seconds since the record began.
    seconds: float
    samples_per_second: float
    input_wait: float
    loader_wait: float  # Of the thread that reads the loader, which may be a prefetch thread.
    buffer_fill: float
    idle_cpu: float
    trainer_cpu: float
    worker_cpu: float  # Of all workers together, like their memory.
    worker_memory: float
    # As they were at the end:
    workers: int
    threads_per_worker: int
    cpus: int
    is_remote: bool  # The workers are on Ray, and their CPU is unknown.


_AVERAGED = (
    "samples_per_second",
    "input_wait",
    "loader_wait",
    "buffer_fill",
    "idle_cpu",
    "trainer_cpu",
    "worker_cpu",
    "worker_memory",
)


def merged(intervals: Sequence[Interval]) -> Interval:
    seconds = sum(each.seconds for each in intervals)
    means: dict[str, Any] = {
        name: sum(getattr(each, name) * each.seconds for each in intervals) / seconds
        for name in _AVERAGED
    }
    return dataclasses.replace(intervals[-1], seconds=seconds, **means)


class Reading:
    """The counters of the model, the loader and the machine at one moment."""

    def __init__(self, stats: Mapping[str, Any], steps: int, waited: float) -> None:
        self.stats, self.steps, self.waited = stats, steps, waited
        self.time, self.trainer = time.perf_counter(), time.process_time()
        self.idle = resources.idle_seconds()
        self.workers = {each["pid"]: each["cpu_seconds"] or 0.0 for each in stats["workers"]}

    def since(self, before: Reading, origin: float) -> Interval:
        stats, seconds = self.stats, self.time - before.time
        worked = sum(max(0, cpu - before.workers.get(pid, 0)) for pid, cpu in self.workers.items())
        trainer_cpu, worker_cpu = (self.trainer - before.trainer) / seconds, worked / seconds
        # Under a container's quota, the machine has idle cores that this process can't use.
        idle = min((self.idle - before.idle) / seconds, stats["cpus"] - trainer_cpu - worker_cpu)
        # By the model's steps, because the loader's own count runs ahead in leaps.
        samples = (self.steps - before.steps) * stats["samples"] / max(stats["batches"], 1)
        return Interval(
            end=self.time - origin,
            seconds=seconds,
            samples_per_second=samples / seconds,
            input_wait=min((self.waited - before.waited) / seconds, 1),
            loader_wait=(stats["wait_seconds"] - before.stats["wait_seconds"]) / seconds,
            buffer_fill=stats["buffer_fill"],
            idle_cpu=max(idle, 0),
            trainer_cpu=trainer_cpu,
            worker_cpu=worker_cpu,
            worker_memory=sum(each["memory"] or 0 for each in stats["workers"]),
            workers=len(stats["workers"] or before.workers),  # The only one may just have died.
            threads_per_worker=stats["threads_per_worker"],
            cpus=stats["cpus"],
            is_remote=None in self.workers,
        )


class Timeline:
    """Grows coarser as it grows longer, so that a run of weeks takes no more memory."""

    def __init__(self) -> None:
        self.origin = time.perf_counter()
        self.intervals: list[Interval] = []
        self._least_seconds = 0.0

    def add(self, interval: Interval) -> None:
        if self.intervals and self.intervals[-1].seconds < self._least_seconds:
            interval = merged([self.intervals.pop(), interval])
        self.intervals.append(interval)
        if len(old := self.intervals) > _MOST_INTERVALS:
            self.intervals = [merged(old[start : start + 2]) for start in range(0, len(old), 2)]
            self._least_seconds = merged(old).seconds / len(self.intervals)
