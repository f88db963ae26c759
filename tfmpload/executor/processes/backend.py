"""`Backend` for processes on this machine."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfmpload import system
from tfmpload.errors import WorkerError
from tfmpload.executor import launchers, resources
from tfmpload.executor.processes.channel import BELL_BYTES
from tfmpload.executor.processes.launcher import Launcher
from tfmpload.executor.processes.needs import Imports
from tfmpload.executor.processes.process import Process
from tfmpload.executor.protocol import (
    REVIEW_SECONDS,
    Activity,
    Backend,
    Died,
    Event,
    Failed,
    Finished,
    Message,
    Progressed,
    Ready,
    Reported,
    Resigned,
    Slot,
    Task,
)
from tfmpload.executor.shared_memory import Arena, write_payload
from tfmpload.samples.arrays import unpinned
from tfmpload.snapshot.payload import LARGE_BYTES, Extent, Payload
from tfmpload.system import effects

_GRACE_SECONDS = 0.3
_STARTING_SECONDS = 0.05  # After starting workers for so long, it listens to those that run.
_MOST_CALLS, _MOST_CALLS_PER_CPU = 64, 4  # At once, over all workers that are added unasked.
_FIRST_SPILL_BYTES = 16 << 20
_WAY_OUT = "Pass num_workers=0 to load in this process."

_fitted: weakref.WeakSet[ProcessBackend] = weakref.WeakSet()  # Those that choose their own size.


class _Version(NamedTuple):
    """A version of the job. The first is in a file of its own, and later ones in a slot."""

    number: int = 0
    slot: Slot | None = None
    extents: list[Extent] | None = None


@dataclass
class _Worker:
    process: Process
    # What the messages that it has not finished refer to, and what must therefore stay reserved.
    spills: dict[int, Slot | None] = field(default_factory=dict)  # By the task's id.
    messages: dict[int, tuple[Message, _Version]] = field(default_factory=dict)  # By the last one.


class ProcessBackend(Backend):
    """The parent sleeps until its bell rings, or until a worker's socket closes.

    A worker rings at the end of a message. See `worker._Outbox`.
    """

    shares_memory = True

    def __init__(self, job: Payload, threads: int, imports: Imports) -> None:
        has_python = sys.executable and not getattr(sys, "frozen", False)
        if need := system.unmet_need() if has_python else "a Python interpreter to start":
            raise WorkerError(f"Workers need {need}, which this system lacks. {_WAY_OUT}")
        try:
            effects.fill_standard_descriptors()
            self._job_file = write_payload(job)
            self._arena = Arena()
            self._bell, self._bell_pull = socket.socketpair()
        except OSError as error:
            raise WorkerError(
                f"Workers need shared memory for {job.nbytes / 1e6:.1f} MB of code and data: "
                f"{error}. Check the limits that `ulimit -a` shows. {_WAY_OUT}"
            ) from error
        self._bell_pull.setblocking(False)
        self._launcher = Launcher(imports)
        self._unstarted: list[int] = []  # They wait for the template.
        self._job_bytes = job.nbytes
        self._workers: dict[int, _Worker] = {}
        self._by_descriptor: dict[int, int] = {}
        self._poll = system.Poller()
        self._poll.watch(self._bell, reads=True, writes=False)
        self._next_sweep = 0.0
        self._ids = itertools.count(1)  # The consumer rings as 0.
        self._version = _Version()
        self._most_workers, self._threads = resources.most_workers(), threads
        self._cpus, self._trainers = launchers.own_cpus(), launchers.local_trainers()
        self._memory_share = resources.total_memory() // 2 // self._trainers
        self._result_bytes_per_row: deque[float] = deque(maxlen=32)

    def add(self) -> int:
        self._unstarted.append(worker := next(self._ids))
        return worker

    def remove(self, worker: int) -> None:
        process = self._workers[worker].process
        self._poll.forget(process.channel.socket)
        del self._by_descriptor[process.channel.socket.fileno()]
        process.kill()
        del self._workers[worker]  # Only now may its slots be reused.

    def send(self, worker: int, message: Message) -> None:
        state, version = self._workers[worker], self._version
        spills = {task.id: self._spill(task) for task in message.tasks if not task.in_place}
        state.spills.update(spills)
        state.messages[message.tasks[-1].id] = message, version
        regions = [(slot := spills.get(task.id)) and slot.address for task in message.tasks]
        place = version.number, version.slot and version.slot.address, version.extents
        state.process.channel.send((message, regions, place))
        self._watch(state.process)

    def wait(self, timeout: float | None) -> list[Event]:
        heard = set()
        for descriptor in (
            self._start_some(timeout) if self._unstarted else self._poll.wait(timeout)
        ):
            if descriptor in self._by_descriptor:
                heard.add(self._by_descriptor[descriptor])
            else:
                rings = self._bell.recv(BELL_BYTES << 10)
                for start in range(0, len(rings), BELL_BYTES):
                    heard.add(int.from_bytes(rings[start : start + BELL_BYTES], "little"))
        ended = set()
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + REVIEW_SECONDS
            heard.update(self._workers)
            # A socket may outlive its process, as under Wine.
            ended = {worker for worker, state in self._workers.items() if state.process.is_over}
        heard &= self._workers.keys()
        return [event for worker in heard for event in self._hear(worker, worker in ended)]

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # It is ringing already, or closed.
            self._bell_pull.send(bytes(BELL_BYTES))

    def allocate(self, nbytes: int) -> Slot | None:
        return self._arena.allocate(nbytes)

    def keep_spare(self, nbytes: int) -> None:
        self._arena.keep_spare(nbytes)

    def update(self, job: Payload) -> bool:
        if (slot := self._arena.allocate(job.nbytes)) is not None:
            self._version = _Version(self._version.number + 1, slot, job.write_to(slot.memory))
        return slot is not None

    def activities(self, worker: int) -> list[Activity]:
        return self._workers[worker].process.activities()

    def stack(self, worker: int) -> str:
        state = self._workers.get(worker)
        return state.process.stack() if state else self._launcher.stack()

    def private_bytes(self, worker: int) -> int:
        return self._workers[worker].process.private_bytes()

    def miscounted_bytes(self) -> int:
        return (self._arena.used + self._job_bytes) * resources.counts_shared_as_private()

    def fitting_count(self, worker_bytes: int, grown: int) -> int:
        _fitted.add(self)
        return min(max(self._cpus, grown), self._room_for(worker_bytes))

    def most_count(self, worker_bytes: int, count: int) -> int:
        calls = max(_MOST_CALLS, _MOST_CALLS_PER_CPU * self._cpus) // self._threads
        # What is available counts too, as other programs may have taken their share.
        more = resources.available_memory() // 4 // max(worker_bytes, 1)
        return min(max(calls, resources.usable_cpus()), self._room_for(worker_bytes), count + more)

    def pid(self, worker: int) -> int | None:
        state = self._workers.get(worker)
        return state.process.pid if state else None

    def close(self) -> None:
        _fitted.discard(self)
        processes = [state.process for state in self._workers.values()]
        for process in processes:
            process.dismiss()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.has_ended(deadline - time.monotonic())
            process.begin_to_kill()
        for process in processes:
            process.kill()
        self._workers, self._version = {}, _Version()
        self._launcher.close()
        self._arena.close()
        self._bell.close()
        self._bell_pull.close()
        os.close(self._job_file)

    def _start_some(self, timeout: float | None) -> list[int]:
        """Starts workers, or else waits for the template too. Then as `Poller.wait`."""
        deadline = time.monotonic() + _STARTING_SECONDS
        while self._unstarted and time.monotonic() < deadline:
            if (template := self._launcher.awaited()) is not None:
                self._poll.watch(template, reads=True, writes=False)
                try:
                    return [each for each in self._poll.wait(timeout) if each != template.fileno()]
                finally:
                    self._poll.forget(template)
            worker, files = self._unstarted[0], (self._job_file, self._arena.descriptor)
            if process := self._launcher.start(worker, self._threads, self._bell_pull, files):
                self._workers[self._unstarted.pop(0)] = _Worker(process)
                self._by_descriptor[process.channel.socket.fileno()] = worker
                self._watch(process)
        return self._poll.wait(0)

    def _room_for(self, worker_bytes: int) -> int:
        # Training and validation take turns on the CPUs, but hold their memory all the time.
        # What their workers share with a template counts once.
        templates = dict(each._launcher.template_memory() for each in list(_fitted))
        share = (self._memory_share - sum(templates.values())) // len(_fitted)
        return max(1, min(self._most_workers, share // max(worker_bytes, 1)))

    def _watch(self, process: Process) -> None:
        channel = process.channel
        self._poll.watch(channel.socket, reads=False, writes=bool(channel.unsent))

    def _spill(self, task: Task) -> Slot | None:
        """A slot for the task's results, with room to spare: unwritten pages cost nothing."""
        seen = self._result_bytes_per_row
        nbytes = int(1.5 * len(task.rows) * max(seen)) if seen else _FIRST_SPILL_BYTES
        return self._arena.allocate(1 << nbytes.bit_length()) if nbytes >= LARGE_BYTES else None

    def _hear(self, worker: int, has_ended: bool) -> list[Event]:
        state = self._workers[worker]
        channel = state.process.channel
        if channel.unsent:
            channel.flush()
            self._watch(state.process)
        results: list[tuple[int, int, Any]] = []
        events: list[Event] = []
        reports: list[bytes] = []
        while (frames := channel.receive()) is not None:
            for kind, *parts in frames:
                if kind == "result":
                    results.append(self._result(state, *parts))
                elif kind == "report":
                    reports += parts
                elif kind == "finished":
                    for task in state.messages.pop(parts[0])[0].tasks:
                        state.spills.pop(task.id, None)
                    events.append(Finished(worker, *parts))
                else:
                    events.append(Ready(worker) if kind == "ready" else Failed(worker, *parts))
            if not channel.has_more:
                break
        if frames is None or has_ended:
            cause = state.process.cause_of_death()
            if (reason := state.process.resignation) is not None:
                self._launcher.stop_forking(reason)
            events.append(Died(worker, *cause) if reason is None else Resigned(worker))
        events[:0] = [Progressed(worker, results)] if results else []
        return [Reported(worker, reports), *events] if reports else events

    def _result(
        self, state: _Worker, task: int, count: int, parts: Any, extents: Any
    ) -> tuple[int, int, Any]:
        if extents is not None:
            spill, nbytes = state.spills[task], extents[-1][1] - extents[0][0]
            assert spill is not None
            parts = [unpinned(spill.memory[start:end], nbytes) for start, end in extents]
        if parts is None:
            return task, count, None
        if task in state.spills:
            self._result_bytes_per_row.append(Payload(parts).nbytes / count)
        return task, count, Payload(parts).open()
