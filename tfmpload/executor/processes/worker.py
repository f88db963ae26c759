"""The program that a worker process runs."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import sys
import threading
import traceback
from collections import deque
from time import perf_counter
from typing import Any

from tfmpload import system
from tfmpload.executor import heartbeat
from tfmpload.executor.failure import end_forked_child
from tfmpload.executor.heartbeat import Contexts
from tfmpload.executor.processes.channel import BELL_BYTES, Channel
from tfmpload.executor.protocol import (
    Job,
    Message,
    Region,
    drain_cache_stats,
)
from tfmpload.executor.shared_memory import Segments, read_payload
from tfmpload.samples import draws
from tfmpload.snapshot import reporting, shipment
from tfmpload.snapshot.payload import LARGE_BYTES, Payload
from tfmpload.system import effects


class _Outbox:
    """Writes each result to the socket at once, but wakes the parent only at a message's end.

    The parent also reads the socket of a worker that stays silent. So a slow row holds back no
    earlier result, even while it holds the GIL. All threads of the worker send through this.
    """

    def __init__(self, channel: Channel, bell: socket.socket, worker: int) -> None:
        self._channel, self._bell = channel, bell
        self._id = worker.to_bytes(BELL_BYTES, "little")
        self._lock = threading.Lock()
        self._reports: deque[bytes] = deque()
        self._writable = system.Poller()
        self._writable.watch(channel.socket, reads=False, writes=True)

    def send(self, *frame: Any) -> None:
        with self._lock:
            self._send_reports()
            self._write(frame)

    def report(self, data: bytes) -> None:
        """A finalizer or a signal handler may log while its own thread holds the lock."""
        self._reports.append(data)
        if self._lock.acquire(blocking=False):
            try:
                self._send_reports()
            finally:
                self._lock.release()

    def announce(self, *frame: Any) -> None:
        self.send(*frame)
        self._ring()

    def _send_reports(self) -> None:
        while self._reports:
            self._write(("report", self._reports.popleft()))

    def _write(self, frame: tuple[Any, ...]) -> None:
        self._channel.send(frame)
        while self._channel.unsent:  # The socket is full.
            self._ring()
            self._writable.wait(None)
            self._channel.flush()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # The parent has been woken already, or is gone.
            self._bell.send(self._id)


class _Worker:
    def __init__(self, outbox: _Outbox, contexts: Contexts) -> None:
        self._outbox, self._contexts = outbox, contexts
        self.is_dismissed = False

    def run(self, job: Job, message: Message, spills: list[Region | None]) -> None:
        """`spills` has a slot for each task whose results may be too large for the socket."""
        context, started, send = self._contexts.own(), perf_counter(), self._outbox.send
        context.deadline, context.ignores_deadline_once = message.deadline, not message.queued
        for task, spill in zip(message.tasks, spills, strict=True):
            used = 0
            for count, result in job.run(task, context):
                context.rest()
                if result is None:
                    send("result", task.id, count, None, None)
                    continue
                payload = Payload.of_result(result)
                is_large = len(payload.parts) > 1 or len(payload.parts[0]) >= LARGE_BYTES
                if is_large and spill and payload.extents(used)[-1][1] <= spill[3]:
                    extents = payload.write_to(context.view(spill), used)
                    send("result", task.id, count, None, extents)
                    used = extents[-1][1]
                else:
                    send("result", task.id, count, payload.parts, None)
        context.rest()
        seconds = perf_counter() - started
        self._outbox.announce(
            "finished", task.id, seconds, "tensorflow" in sys.modules, drain_cache_stats()
        )
        context.clear()

    def serve(self, inbox: queue.SimpleQueue[Any]) -> None:
        try:
            while True:
                self.run(*inbox.get())
        except BaseException:  # Dying is a failure that the parent notices; a lost thread is not.
            if not self.is_dismissed:  # Python's exit refuses new work for the row threads.
                traceback.print_exc()
                os._exit(1)


def main(worker_id: int, threads: int) -> None:
    """In a fresh interpreter."""
    work(*system.become_worker(), worker_id, threads)


def work(sockets: list[socket.socket], files: list[int], worker_id: int, threads: int) -> None:
    (connection, bell), (heartbeat_file, job_file, arena) = sockets, files
    connection.setblocking(True)
    bell.setblocking(False)
    heartbeat.offer_stack(heartbeat_file)
    channel, segments = Channel(connection), Segments(arena)
    outbox = _Outbox(channel, bell, worker_id)
    # A child that `load` forks must not hide this process's death by keeping the socket open.
    effects.at_fork(after_in_child=connection.close)
    reporting.connect(outbox.report)
    draws.dedicate_process(has_one_thread=threads == 1)
    job, version = _started(read_payload(job_file), outbox), 0
    # The trainer's threads wake often and briefly, and must not queue behind a busy worker.
    system.lower_priority()
    worker = _Worker(outbox, Contexts(heartbeat_file, threads, segments))
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(threads if threads > 1 else 0):
        threading.Thread(target=worker.serve, args=(inbox,), daemon=True).start()
    outbox.announce("ready")
    while (frames := channel.receive()) is not None:
        for message, spills, (number, region, extents) in frames:
            if number != version:
                payload = Payload.lying_in(segments.private_view(region), extents)
                job, version = _started(payload, outbox), number
            if threads > 1:
                inbox.put((job, message, spills))
            else:
                worker.run(job, message, spills)
    worker.is_dismissed = True


def _started(payload: Payload, outbox: _Outbox) -> Job:
    pid = os.getpid()
    try:
        job: Job = shipment.start(payload)
    except BaseException as error:
        if os.getpid() != pid:
            end_forked_child(error)
        outbox.announce("failed", traceback.format_exc())
        sys.exit()
    if os.getpid() != pid:
        end_forked_child()
    return job
