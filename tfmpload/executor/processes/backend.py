"""`Backend` for processes on this machine."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import sys
import time
import weakref
from collections import deque
from typing import Any

from tfmpload.errors import WorkerError
from tfmpload.executor import resources
from tfmpload.executor.arena import Arena
from tfmpload.executor.payload import Payload
from tfmpload.executor.processes.process import Launcher, Process
from tfmpload.executor.protocol import (
    Activity,
    Backend,
    Died,
    Event,
    Failed,
    Message,
    Ready,
    Replied,
    Slot,
    Task,
)
from tfmpload.executor.shared_memory import write_parcel

_GRACE_SECONDS = 0.3
_FIRST_SPILL_BYTES = 16 << 20
_WAY_OUT = "Pass num_workers=0 to load in this process."

_fitted: weakref.WeakSet[ProcessBackend] = weakref.WeakSet()  # Pools that choose their own size.


class ProcessBackend(Backend):
    has_slots = True

    def __init__(self, parcel: Payload, threads: int) -> None:
        _check_system()
        try:
            self._parcel = write_parcel(parcel)
            self._arena = Arena()
        except OSError as error:
            raise WorkerError(f"Workers need shared memory: {error}. {_WAY_OUT}") from error
        self._launcher = Launcher(self._parcel, self._arena.descriptor, threads)
        self._processes: dict[int, Process] = {}
        self._ids = itertools.count()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        self._most_workers = resources.most_workers()
        self._memory_share = resources.total_memory() // 2
        # For each task that returns its arrays: the slot for them, and its number of rows.
        self._spills: dict[int, dict[int, tuple[Slot | None, int]]] = {}
        self._spilled_per_row: deque[float] = deque(maxlen=32)

    def add(self) -> int:
        worker = next(self._ids)
        self._processes[worker] = Process(self._launcher)
        self._spills[worker] = {}
        return worker

    def remove(self, worker: int) -> None:
        self._processes.pop(worker).kill()
        del self._spills[worker]

    def send(self, worker: int, message: Message) -> None:
        regions = [None if task.in_place else self._spill(worker, task) for task in message.tasks]
        self._processes[worker].channel.send((message, regions))

    def wait(self, timeout: float | None) -> list[Event]:
        poll, workers = select.poll(), {}
        poll.register(self._bell, select.POLLIN)
        for worker, process in self._processes.items():
            channel = process.channel
            workers[channel.socket.fileno()] = worker
            poll.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
        events: list[Event] = []
        for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000):
            if descriptor in workers:
                events += self._hear(workers[descriptor])
            else:
                self._bell.recv(1 << 12)
        return events

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._bell_pull.send(b"!")

    def allocate(self, nbytes: int) -> Slot:
        return self._arena.allocate(nbytes)

    def expect(self, entries: int) -> None:
        self._arena.window = entries

    def activities(self, worker: int) -> list[Activity]:
        return self._processes[worker].activities()

    def stack(self, worker: int) -> str:
        return self._processes[worker].stack()

    def private_bytes(self, worker: int) -> int:
        return resources.private_bytes(self._processes[worker].pid)

    def fitting_count(self, worker_bytes: int) -> int:
        # Training and validation take turns on the CPUs, but hold their memory all the time.
        _fitted.add(self)
        share = self._memory_share // len(_fitted)
        return max(1, min(self._most_workers, share // max(worker_bytes, 1)))

    def pid(self, worker: int) -> int | None:
        process = self._processes.get(worker)
        return process.pid if process else None

    def close(self) -> None:
        _fitted.discard(self)
        processes, self._processes = list(self._processes.values()), {}
        for process in processes:
            process.dismiss()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.has_ended(deadline - time.monotonic())
            process.kill()
        self._spills.clear()
        self._arena.close()
        self._bell.close()
        self._bell_pull.close()
        os.close(self._parcel)

    def _spill(self, worker: int, task: Task) -> Any:
        """A slot for the task's result, with room to spare: unwritten pages cost nothing."""
        rows, seen = len(task.rows), self._spilled_per_row
        nbytes = int(1.5 * rows * max(seen)) if seen else _FIRST_SPILL_BYTES
        slot = self._arena.allocate(1 << nbytes.bit_length()) if nbytes else None
        self._spills[worker][task.id] = slot, rows
        return slot and slot.region

    def _hear(self, worker: int) -> list[Event]:
        process = self._processes[worker]
        process.channel.flush()
        messages = process.channel.receive()
        if messages is None:
            return [Died(worker, *process.cause_of_death())]
        events: list[Event] = []
        for kind, *parts in messages:
            if kind == "replied":
                results = [(task, self._decode(worker, task, result)) for task, result in parts[0]]
                events.append(Replied(worker, results, *parts[1:]))
            else:
                events.append(Ready(worker) if kind == "ready" else Failed(worker, *parts))
        return events

    def _decode(self, worker: int, task: int, encoded: Any) -> Any:
        slot, rows = self._spills[worker].pop(task, (None, 0))
        result = encoded.decode(slot and slot.memory)
        if rows and result is not None:
            self._spilled_per_row.append(encoded.wanted_bytes / rows)
        return result


def _check_system() -> None:
    needs = {
        "POSIX process groups and poll": hasattr(os, "killpg") and hasattr(select, "poll"),
        "a Python interpreter to start": sys.executable and not getattr(sys, "frozen", False),
    }
    for need, is_met in needs.items():
        if not is_met:
            raise WorkerError(f"Workers need {need}, which this system lacks. {_WAY_OUT}")
