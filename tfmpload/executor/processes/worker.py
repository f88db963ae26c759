"""The program that a worker process runs."""

from __future__ import annotations

import fcntl
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from time import monotonic
from typing import Any

from tfmpload.executor import heartbeat as beacon
from tfmpload.executor.context import Lanes
from tfmpload.executor.processes.channel import Channel, Encoded, encode
from tfmpload.executor.protocol import Job, Message, Region
from tfmpload.executor.shared_memory import Segments, read_parcel
from tfmpload.samples import draws

_NICENESS = 5
_COURIER_SECONDS = 0.05


class _Outbox:
    """Sends a message's results together, unless a slow row holds up the ones before it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._results: dict[int, list[tuple[int, Encoded]]] = {}
        self._has_mail = threading.Event()
        threading.Thread(target=self._courier, name="tfmpload-courier", daemon=True).start()

    def hold(self, message: int, task: int, result: Encoded) -> None:
        with self._lock:
            self._results.setdefault(message, []).append((task, result))
        if not self._has_mail.is_set():
            self._has_mail.set()

    def finish(self, message: int, task: int, result: Encoded, seconds: float) -> None:
        with self._lock:
            self._send([*self._results.pop(message, ()), (task, result)], seconds)

    def _send(self, results: list[tuple[int, Encoded]], seconds: float | None) -> None:
        self._channel.send(("replied", results, seconds, "tensorflow" in sys.modules))

    def _courier(self) -> None:
        while self._has_mail.wait():
            time.sleep(_COURIER_SECONDS)
            self._has_mail.clear()
            with self._lock:
                while self._results:
                    self._send(self._results.popitem()[1], None)


class _Worker:
    def __init__(self, job: Job, channel: Channel, arena: int, notes: int, threads: int) -> None:
        self._lanes = Lanes(notes, threads, Segments(arena))
        self._job = job
        self.is_dismissed = False
        self._outbox = _Outbox(channel)

    def run(self, message: Message, spills: list[Region | None]) -> None:
        lane, started = self._lanes.own(), monotonic()
        lane.deadline, lane.is_exempt = message.deadline, not message.queued
        first, last = message.tasks[0], message.tasks[-1]
        for task, spill in zip(message.tasks, spills, strict=True):
            result = self._job.run(task, lane)
            encoded = encode(result, None if spill is None else lane.view(spill))
            if task is last:
                lane.rest()
                self._outbox.finish(first.id, task.id, encoded, monotonic() - started)
            else:
                self._outbox.hold(first.id, task.id, encoded)
        lane.clear()

    def serve(self, inbox: queue.SimpleQueue[Any]) -> None:
        try:
            while True:
                self.run(*inbox.get())
        except BaseException:  # Dying is a failure that the parent notices; a lost thread is not.
            if not self.is_dismissed:  # Python's exit refuses new work for the row threads.
                traceback.print_exc()
                os._exit(1)


def main(connection: int, lifeline: int, notes: int, parcel: int, arena: int, threads: int) -> None:
    for descriptor in (connection, lifeline, notes, parcel, arena):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # To a terminal, this is a background job.
        signal.signal(stop, signal.SIG_IGN)
    beacon.offer_stack(notes)
    channel = Channel(socket.socket(fileno=connection))
    # A child that `load` forks must not hide this process's death by keeping the socket open.
    os.register_at_fork(after_in_child=channel.socket.close)
    draws.dedicate_process(one_lane=threads == 1)
    try:
        job: Job = read_parcel(parcel).open()
        job.setup()
    except BaseException:
        channel.send(("failed", traceback.format_exc()))
        return
    # The trainer's threads wake often and briefly, and must not queue behind a busy worker.
    os.nice(_NICENESS)
    worker = _Worker(job, channel, arena, notes, threads)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(threads if threads > 1 else 0):
        threading.Thread(target=worker.serve, args=(inbox,), daemon=True).start()
    channel.send(("ready",))
    while (messages := channel.receive()) is not None:
        for message in messages:
            if threads > 1:
                inbox.put(message)
            else:
                worker.run(*message)
    worker.is_dismissed = True


def _die_with_parent(lifeline: int) -> None:
    """Ends this process and its children when the pipe closes, as it does if the parent dies."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so it works even while C code hangs holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # For other systems, and for a parent that is dead already.
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="tfmpload-lifeline", daemon=True).start()
