"""What runs on the cluster: the workers, and on each node a lookout that reads their beacons."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import traceback
from time import monotonic
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import psutil

from tfmpload.executor import heartbeat as beacon
from tfmpload.executor import resources
from tfmpload.executor.context import Lanes
from tfmpload.executor.payload import Payload
from tfmpload.executor.protocol import Activity, Job, Task
from tfmpload.samples import draws
from tfmpload.samples.arrays import Array

_COPIED_BELOW_BYTES = 64 << 20
_APART_FROM_BYTES = 1 << 14


class Reply(NamedTuple):
    """A pickled result. Its large arrays stand apart, for the object store to take as they are."""

    data: bytes
    buffers: list[Array]
    seconds: float
    clock: float
    private_bytes: int
    has_tensorflow: bool


class Report(NamedTuple):
    clock: float  # The node's own, read before the activities.
    activities: list[Activity]
    is_stopped: bool = False


class Worker:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        # Ray's handler raises SystemExit on the main thread, which a sample would be blamed for.
        with contextlib.suppress(ValueError):  # Samples are loaded on another thread.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def open_beacon(self) -> tuple[int, str]:
        """Its process id and the beacon's path, for `Lookout.adopt`."""
        notes, path = tempfile.mkstemp(prefix="tfmpload-beacon-")
        os.write(notes, bytes(beacon.size(self._threads)))
        faulthandler.disable()  # Ray has it on, for one thread and into its own logs.
        beacon.offer_stack(notes)
        self._lanes = Lanes(notes, self._threads)
        return os.getpid(), path

    def start(
        self, pid: int, parts: list[Array], path: list[str], folder: str | None
    ) -> tuple[int, float] | str:
        """Its process id and clock, or a traceback. `pid` comes from the lookout, once it looks."""
        sys.path += [entry for entry in path if entry not in sys.path]
        if folder is not None and os.path.isdir(folder):
            os.chdir(folder)
        draws.dedicate_process(one_lane=self._threads == 1)
        if sum(part.nbytes for part in parts) < _COPIED_BELOW_BYTES:
            parts = [part.copy() for part in parts]  # The object store is read-only.
        data, *buffers = (part.data for part in parts)
        try:
            self._job: Job = Payload(data, buffers).open()
            self._job.setup()
        except BaseException:
            return traceback.format_exc()
        return pid, monotonic()

    def run(self, pickled_task: bytes, deadline: float, is_exempt: bool) -> Reply:
        task: Task = pickle.loads(pickled_task)
        lane, started = self._lanes.own(), monotonic()
        lane.deadline, lane.is_exempt = deadline, is_exempt
        buffers: list[Array] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART_FROM_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        try:
            data = cloudpickle.dumps(self._job.run(task, lane), 5, buffer_callback=stays_inside)
        finally:
            lane.clear()
        now, memory = monotonic(), resources.private_bytes(os.getpid())
        return Reply(data, buffers, now - started, now, memory, "tensorflow" in sys.modules)


class Lookout:
    """Runs none of the user's code, and so still answers for a worker that is hung or dead."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._workers: dict[int, tuple[psutil.Process, int, beacon.Stacks]] = {}

    def adopt(self, worker: int, opened: tuple[int, str]) -> int:
        pid, path = opened
        notes = os.open(path, os.O_RDONLY)
        os.unlink(path)
        self._workers[worker] = psutil.Process(pid), notes, beacon.Stacks(notes, self._threads)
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
        return Report(clock, beacon.read(notes, self._threads), status == psutil.STATUS_STOPPED)
