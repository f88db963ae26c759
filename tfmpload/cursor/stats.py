"""What `Loader.stats()` reports."""

from __future__ import annotations

import time
from typing import Any

import psutil

from tfmpload.batchers.batcher import Batcher
from tfmpload.executor import resources
from tfmpload.executor.executor import Executor


class Meter:
    """Counts from the first read on."""

    def __init__(self) -> None:
        self.samples = self.batches = 0
        self._started: float | None = None
        self._waited = 0.0
        self._waiting_since: float | None = None

    def __enter__(self) -> None:
        """Brackets a read."""
        self._waiting_since = time.monotonic()
        self._started = self._started or self._waiting_since

    def __exit__(self, *exception: object) -> None:
        if (since := self._waiting_since) is not None:
            self._waiting_since = None
            self._waited += time.monotonic() - since

    def count(self, batches: int, samples: int) -> None:
        self.batches += batches
        self.samples += samples

    def figures(self) -> dict[str, Any]:
        waited, since, now = self._waited, self._waiting_since, time.monotonic()
        waited += now - since if since else 0.0
        seconds = now - self._started if self._started else 0.0
        return {
            "seconds": seconds,
            "samples": self.samples,
            "batches": self.batches,
            "samples_per_second": self.samples / seconds if seconds else 0.0,
            "wait_seconds": waited,
            "wait": min(waited / seconds, 1.0) if seconds else 0.0,
            "is_waiting": since is not None,
        }


def worker_figures(batcher: Batcher, executor: Executor, threads: int) -> dict[str, Any]:
    (ready, capacity), (restarts, pids) = batcher.fill(), executor.figures()
    cache_stats = executor.cache_stats
    uses = cache_stats.hits + cache_stats.misses
    return {
        "cache_hit_rate": cache_stats.hits / uses if uses else None,
        "cache_bytes": sum(cache_stats.sizes.copy().values()),
        "buffer_fill": min(ready / capacity, 1.0) if capacity else 0.0,
        "capacity": capacity,
        "restarts": restarts,
        "cpus": resources.usable_cpus(),
        "threads_per_worker": threads,
        "workers": [_process_figures(pid) for pid in pids],
    }


def _process_figures(pid: int | None) -> dict[str, Any]:
    if pid is not None:
        try:
            process = psutil.Process(pid)
            seconds = sum(process.cpu_times()[:4])  # With its children's, such as ffmpeg's.
            share = seconds / max(time.time() - process.create_time(), 1e-3)
        except psutil.Error:  # It has just died.
            seconds = share = 0.0
        memory = resources.private_bytes(pid)
        return {"pid": pid, "cpu_seconds": seconds, "cpu": share, "memory": memory}
    return dict.fromkeys(("pid", "cpu_seconds", "cpu", "memory"))
