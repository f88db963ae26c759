"""`Backend` for actors on a Ray cluster."""

from __future__ import annotations

import itertools
import math
import os
import pickle
import queue
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tfmpload.errors import WorkerError
from tfmpload.executor.environment import set_by_the_script, worker_environment
from tfmpload.executor.protocol import (
    Activity,
    Backend,
    CacheStats,
    Died,
    Event,
    Failed,
    Finished,
    Message,
    Progressed,
    Ready,
    Reported,
)
from tfmpload.executor.ray import actors, cluster
from tfmpload.executor.ray.in_flight import InFlight
from tfmpload.executor.ray.landing import Landing
from tfmpload.snapshot.payload import Payload

_WATCH_AFTER_SECONDS = 0.25  # A worker that answers sooner needs no looking after.
_WATCH_EVERY_SECONDS = 0.1
_LOOKOUT_SECONDS = 10.0
_CENSUS_SECONDS = 2.0
_FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_IMPORT_HINT = (
    "Only your own modules that the script has imported are sent along. Install the others on "
    "every node, or connect with "
    'ray.init(address, runtime_env={"working_dir": "."}).'
)

_Worker: Any = ray.remote(actors.Worker)
_Lookout: Any = ray.remote(actors.Lookout)

Hear = Callable[[Future[Any], float], list[Event]]


@dataclass(eq=False)
class _Node:
    id: str
    lookout: Any
    next_report: float = 0.0


@dataclass
class _Handle:
    actor: Any
    node: _Node
    in_flight: InFlight
    pid: int | None = None
    private_bytes: int = 0
    cache_stats: CacheStats = field(default_factory=CacheStats)  # Of the message under way.
    last_words: tuple[list[Activity], str] | None = None


class RayBackend(Backend):
    message_seconds = 0.15  # A call costs ten times what a message through a pipe does.

    def __init__(self, job: Payload, threads: int) -> None:
        cluster.connect()
        context = ray.get_runtime_context()
        self._job, self._home = context.get_job_id(), context.get_node_id()
        self._payload: Any = ray.put(job)
        folder = None if context.runtime_env.get("working_dir") else os.getcwd()
        # Ray logs a `runtime_env` and shows it in its dashboard, so it gets only tfmpload's own.
        self._variables = worker_environment()
        others = {k: v for k, v in set_by_the_script().items() if k not in self._variables}
        self._surroundings = [*map(str, sys.path)], folder, others
        self._threads = threads
        self._handles: dict[int, _Handle] = {}
        self._nodes: dict[str, _Node] = {}
        self._ids = itertools.count()
        self._news: queue.SimpleQueue[Callable[[], list[Event]]] = queue.SimpleQueue()
        self._census: tuple[float, dict[str, float]] = (-math.inf, {})
        self._landing = Landing(cluster.store_bytes(self._home) // 4)

    def add(self) -> int:
        self._check_connection()
        worker, node = next(self._ids), self._emptiest_node()
        options = {"runtime_env": {"env_vars": self._variables}, "max_concurrency": self._threads}
        actor = _Worker.options(**_on(node.id), **options).remote(self._threads)
        self._handles[worker] = _Handle(actor, node, InFlight(self._threads))
        pid = node.lookout.adopt.remote(worker, actor.open_heartbeat.remote())
        started = actor.start.remote(pid, self._payload, *self._surroundings)
        self._follow(started, partial(self._hear, worker, None))
        return worker

    def remove(self, worker: int) -> None:
        self._check_connection()
        handle = self._handles.pop(worker)
        ray.kill(handle.actor)
        handle.node.lookout.forget.remote(worker)

    def send(self, worker: int, message: Message) -> None:
        self._check_connection()
        handle = self._handles[worker]
        deadline = handle.in_flight.note_sent(message, monotonic())
        for task in message.tasks:
            is_first = task is message.tasks[0] and not message.queued
            reply = handle.actor.run.remote(pickle.dumps(task, 5), deadline, is_first)
            self._follow(reply, partial(self._hear, worker, task.id))

    def wait(self, timeout: float | None) -> list[Event]:
        self._check_connection()
        self._ask_lookouts()
        try:
            news = self._news.get(timeout=timeout)
        except queue.Empty:
            return []
        return news()

    def wake(self) -> None:
        self._news.put(list)

    def allocate(self, nbytes: int) -> None:
        return None

    def keep_spare(self, nbytes: int) -> None:
        self._landing.keep_spare(nbytes)

    def update(self, job: Payload) -> bool:
        return False

    def activities(self, worker: int) -> list[Activity]:
        handle = self._handles[worker]
        return (
            handle.last_words[0] if handle.last_words else handle.in_flight.activities(monotonic())
        )

    def stack(self, worker: int) -> str:
        words = self._handles[worker].last_words
        return words[1] if words else self._from_lookout("stack", worker) or ""

    def private_bytes(self, worker: int) -> int:
        return self._handles[worker].private_bytes

    def fitting_count(self, worker_bytes: int, grown: int) -> int:
        return max(1, int(sum(self._cpus().values())))

    def pid(self, worker: int) -> int | None:
        handle = self._handles.get(worker)
        return handle.pid if handle and handle.node.id == self._home else None

    def close(self) -> None:
        if self._is_connected():
            for handle in self._handles.values():
                ray.kill(handle.actor)
            for node in self._nodes.values():
                ray.kill(node.lookout)
        self._handles, self._nodes, self._payload = {}, {}, None
        self._news = queue.SimpleQueue()  # Unread replies hold on to the object store.
        self._landing.close()

    def _is_connected(self) -> bool:
        return bool(ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job)

    def _check_connection(self) -> None:
        # Most of Ray's functions would start a new cluster, with all its defaults.
        if not self._is_connected():
            raise WorkerError("Ray was shut down under the loader. Close the loader first.")

    def _cpus(self) -> dict[str, float]:
        if monotonic() - self._census[0] > _CENSUS_SECONDS:
            self._census = monotonic(), cluster.cpus_by_node()
        return self._census[1]

    def _emptiest_node(self) -> _Node:
        """Actors reserve no CPU, or a training loader would shut out the one for validation.

        Ray then spreads them without regard to a node's size, and also where no CPU is offered.
        """
        cpus = self._cpus() or {self._home: 1}
        placed = Counter(handle.node.id for handle in self._handles.values())
        node = min(cpus, key=lambda node: ((placed[node] + 1) / cpus[node], node == self._home))
        if node not in self._nodes:
            self._nodes[node] = _Node(node, _Lookout.options(**_on(node)).remote(self._threads))
        return self._nodes[node]

    def _follow(self, reference: Any, hear: Hear) -> None:
        news = self._news
        reference.future().add_done_callback(
            lambda done: news.put(partial(hear, done, monotonic()))
        )

    def _hear(self, worker: int, task: int | None, done: Future[Any], at: float) -> list[Event]:
        if (handle := self._handles.get(worker)) is None:
            return []
        if (error := done.exception()) is not None:
            return [self._death(worker, error)]
        reply = done.result()
        handle.in_flight.compare_clocks(reply.clock, at)
        events: list[Event] = [Reported(worker, reply.reports)] if reply.reports else []
        if task is None:
            if reply.traceback is None:
                handle.pid = reply.pid
                return [*events, Ready(worker)]
            hint = _IMPORT_HINT if "ModuleNotFoundError" in reply.traceback else ""
            return [*events, Failed(worker, reply.traceback + hint)]
        handle.private_bytes = reply.private_bytes
        results = [(task, count, self._landing.open(each)) for count, each in reply.results]
        events.append(Progressed(worker, results))
        handle.cache_stats.add(reply.cache_stats)
        if (seconds := handle.in_flight.note_answer(task, reply.seconds)) is not None:
            cache_stats, handle.cache_stats = handle.cache_stats, CacheStats()
            events.append(Finished(worker, task, seconds, reply.has_tensorflow, cache_stats))
        return events

    def _death(self, worker: int, error: BaseException) -> Died:
        activities, stack = self._from_lookout("last_words", worker) or ([], "")
        self._handles[worker].last_words = activities, stack or str(error)
        self._census = -math.inf, {}
        for words, name in _FATAL_SIGNALS.items():
            if f"Fatal Python error: {words}" in stack:
                return Died(worker, f"signal {name}", False)
        return Died(worker, "an exit, a kill or the loss of its node", True)

    def _from_lookout(self, method: str, worker: int) -> Any:
        node = self._handles[worker].node
        try:
            return ray.get(getattr(node.lookout, method).remote(worker), timeout=_LOOKOUT_SECONDS)
        except ray.exceptions.RayActorError:
            self._abandon(node)
        except RayError:
            pass
        return None

    def _ask_lookouts(self) -> None:
        now = monotonic()
        for handle in self._handles.values():
            node = handle.node
            if (
                node.next_report <= now
                and handle.in_flight.longest_wait(now) > _WATCH_AFTER_SECONDS
            ):
                node.next_report = math.inf
                self._follow(node.lookout.reports.remote(), partial(self._hear_lookout, node))

    def _hear_lookout(self, node: _Node, done: Future[Any], at: float) -> list[Event]:
        if done.exception() is not None:
            self._abandon(node)
            return []
        node.next_report = at + _WATCH_EVERY_SECONDS
        for worker, report in done.result().items():
            if worker in self._handles:
                self._handles[worker].in_flight.report = report
        return []

    def _abandon(self, node: _Node) -> None:
        """Without their lookout, workers could hang unseen. Their successors get a new one."""
        if self._nodes.get(node.id) is node:
            ray.kill(self._nodes.pop(node.id).lookout)
            for handle in self._handles.values():
                if handle.node is node:
                    ray.kill(handle.actor)


def _on(node: str) -> dict[str, Any]:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    # An event for each call would cost time, and crowd the user's own tasks out of Ray's records.
    return {"num_cpus": 0, "scheduling_strategy": place, "enable_task_events": False}
