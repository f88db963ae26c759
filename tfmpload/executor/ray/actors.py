"""What runs on the cluster: the workers, and on each node a lookout that reads their heartbeats."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
from collections import deque
from time import monotonic
from typing import Any, NamedTuple

import psutil

from tfmpload.errors import safe_traceback
from tfmpload.executor import heartbeat, resources
from tfmpload.executor.heartbeat import Contexts
from tfmpload.executor.protocol import Activity, CacheStats, Task, drain_cache_stats
from tfmpload.samples import draws
from tfmpload.snapshot import reporting, shipment
from tfmpload.snapshot.payload import Payload

_COPIED_BELOW_BYTES = 64 << 20


class Reply(NamedTuple):
    """The answer to one task."""

    results: list[tuple[int, Payload]]  # The object store takes their large parts as they are.
    seconds: float
    clock: float
    private_bytes: int
    has_tensorflow: bool
    cache_stats: CacheStats | None
    reports: list[bytes]


class Started(NamedTuple):
    pid: int
    clock: float
    traceback: str | None
    reports: list[bytes]


class Report(NamedTuple):
    clock: float  # The node's own, read before the activities.
    activities: list[Activity]
    is_stopped: bool = False


class Worker:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._reports: deque[bytes] = deque()
        # Ray's handler raises SystemExit on the main thread, which a sample would be blamed for.
        with contextlib.suppress(ValueError):  # Samples are loaded on another thread.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def open_heartbeat(self) -> tuple[int, str]:
        """Its process id and the heartbeat's path, for `Lookout.adopt`."""
        notes, path = tempfile.mkstemp(prefix="tfmpload-heartbeat-")
        os.write(notes, bytes(heartbeat.size(self._threads)))
        faulthandler.disable()  # Ray has it on, for one thread and into its own logs.
        heartbeat.offer_stack(notes)
        self._contexts = Contexts(notes, self._threads)
        return os.getpid(), path

    def start(
        self, pid: int, job: Payload, path: list[str], folder: str | None, variables: dict[str, str]
    ) -> Started:
        """`pid` comes from the lookout, once that looks."""
        os.environ.update(variables)
        sys.path += [entry for entry in path if entry not in sys.path]
        if folder is not None and os.path.isdir(folder):
            os.chdir(folder)
        reporting.connect(self._reports.append)
        draws.dedicate_process(has_one_thread=self._threads == 1)
        if job.nbytes < _COPIED_BELOW_BYTES:
            job = job.copy()  # The object store is read-only.
        failure = None
        try:
            self._job = shipment.start(job)
        except BaseException as error:
            failure = safe_traceback(error)[1]
        return Started(pid, monotonic(), failure, self._taken_reports())

    def run(self, pickled_task: bytes, deadline: float, is_first: bool) -> Reply:
        task: Task = pickle.loads(pickled_task)
        context, started = self._contexts.own(), monotonic()
        context.deadline, context.ignores_deadline_once = deadline, is_first
        try:
            results = [(n, Payload.of_result(each)) for n, each in self._job.run(task, context)]
        finally:
            context.clear()
        now, memory = monotonic(), resources.private_bytes(os.getpid())
        has_tensorflow = "tensorflow" in sys.modules
        return Reply(
            results,
            now - started,
            now,
            memory,
            has_tensorflow,
            drain_cache_stats(),
            self._taken_reports(),
        )

    def _taken_reports(self) -> list[bytes]:
        reports = []
        with contextlib.suppress(IndexError):
            while True:
                reports.append(self._reports.popleft())
        return reports


class Lookout:
    """Runs none of the user's code, and so still answers for a worker that is hung or dead."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._workers: dict[int, tuple[psutil.Process, int, heartbeat.Stacks]] = {}

    def adopt(self, worker: int, opened: tuple[int, str]) -> int:
        pid, path = opened
        notes = os.open(path, os.O_RDONLY)
        os.unlink(path)
        self._workers[worker] = psutil.Process(pid), notes, heartbeat.Stacks(notes, self._threads)
        return pid

    def forget(self, worker: int) -> None:
        if worker in self._workers:
            os.close(self._workers.pop(worker)[1])

    def reports(self) -> dict[int, Report]:
        return {worker: self._report(worker) for worker in self._workers}

    def stack(self, worker: int) -> str:
        process, _, stacks = self._workers[worker]
        return stacks.read(process.pid if process.is_running() else None)

    def last_words(self, worker: int) -> tuple[list[Activity], str]:
        return self._report(worker).activities, self._workers[worker][2].read(None)

    def _report(self, worker: int) -> Report:
        process, notes, _ = self._workers[worker]
        status: Any = None
        with contextlib.suppress(psutil.Error):
            status = process.status()
        clock = monotonic()
        return Report(clock, heartbeat.read(notes, self._threads), status == psutil.STATUS_STOPPED)
