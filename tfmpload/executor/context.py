"""The `WorkerContext` of each thread in a worker, which shows on the heartbeat what it does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from tfmpload.executor import heartbeat
from tfmpload.executor.heartbeat import ROW_BITS, ROW_OFFSET
from tfmpload.executor.protocol import Region
from tfmpload.executor.shared_memory import Segments
from tfmpload.samples.arrays import Array
from tfmpload.script.libraries import Libraries


class ThreadContext:
    in_caller = False

    def __init__(self, contexts: Contexts) -> None:
        self._place, self._start = contexts.free_cells.pop()
        self._contexts = contexts
        self.pid = os.getpid()
        self.deadline = 0.0
        self.ignores_deadline_once = False

    def begin(self, task: int, row: int) -> bool:
        # The note comes before the look at the clock. So once the deadline has passed, the
        # parent knows from the note which rows will never be begun.
        self._place[0] = (task << ROW_BITS) + row + ROW_OFFSET
        self._start[0] = now = monotonic()
        if self.ignores_deadline_once:
            self.ignores_deadline_once = False
            return True
        return now < self.deadline

    def rest(self) -> None:
        self._start[0] = heartbeat.RESTING

    def clear(self) -> None:
        self._place[0] = 0
        self._start[0] = 0.0

    def view(self, address: Region, *, fills: bool = False) -> Array:
        segments = self._contexts.segments
        assert segments is not None
        memory = segments.view(address)
        if fills:
            segments.prefault(address)
        return memory

    def spread(self, function: Callable[[Any, slice], Any], count: int) -> list[Any]:
        contexts = self._contexts
        if contexts.row_threads is None:
            return [function(self, slice(count))]

        def in_own_context(place: int) -> Any:
            context = contexts.own()
            try:
                return function(context, slice(place, place + 1))
            finally:
                context.clear()

        self.rest()
        return list(contexts.row_threads.map(in_own_context, range(count)))


class Contexts:
    """Gives each thread of a worker its own context, on the heartbeat file of this descriptor."""

    def __init__(self, descriptor: int, threads: int, segments: Segments | None = None) -> None:
        self.segments = segments
        self.free_cells = heartbeat.cells(descriptor, threads)
        self.row_threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._local = threading.local()

    def own(self) -> ThreadContext:
        if not hasattr(self._local, "context"):
            self._local.context = ThreadContext(self)
            if Libraries.current and threading.current_thread() is not threading.main_thread():
                Libraries.current.apply_to_thread()
        return self._local.context  # type: ignore[no-any-return]
