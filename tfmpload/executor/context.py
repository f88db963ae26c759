"""The lanes of a worker's threads, which show on its beacon what they are doing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from tfmpload.executor import heartbeat as beacon
from tfmpload.executor.heartbeat import ROW_BITS
from tfmpload.executor.protocol import Region
from tfmpload.executor.shared_memory import Segments
from tfmpload.samples.arrays import Array


class BeaconLane:
    """One thread's side of the beacon. See `protocol.WorkerContext`."""

    in_caller = False

    def __init__(self, lanes: Lanes) -> None:
        self._place, self._start = lanes.free_cells.pop()
        self._lanes = lanes
        self.deadline = 0.0
        self.is_exempt = False

    def begin(self, task: int, row: int) -> bool:
        # The note comes before the look at the clock. So once the deadline has passed, the
        # parent knows from the note which rows will never be begun.
        self._place[0] = (task << ROW_BITS) + row + 1
        self._start[0] = now = monotonic()
        if self.is_exempt:
            self.is_exempt = False
            return True
        return now < self.deadline

    def rest(self) -> None:
        self._start[0] = beacon.RESTING

    def clear(self) -> None:
        self._place[0] = 0
        self._start[0] = 0.0

    def view(self, region: Region, *, fills: bool = False) -> Array:
        segments = self._lanes.segments
        assert segments is not None
        memory = segments.view(region)
        if fills:
            segments.prefault(region)
        return memory

    def spread(self, function: Callable[[Any, slice], Any], count: int) -> list[Any]:
        lanes = self._lanes
        if lanes.row_threads is None:
            return [function(self, slice(count))]

        def on_own_lane(place: int) -> Any:
            lane = lanes.own()
            try:
                return function(lane, slice(place, place + 1))
            finally:
                lane.clear()

        self.rest()
        return list(lanes.row_threads.map(on_own_lane, range(count)))


class Lanes:
    def __init__(self, notes: int, threads: int, segments: Segments | None = None) -> None:
        self.segments = segments
        self.free_cells = beacon.cells(notes, threads)
        self.row_threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._local = threading.local()

    def own(self) -> BeaconLane:
        if not hasattr(self._local, "lane"):
            self._local.lane = BeaconLane(self)
        return self._local.lane  # type: ignore[no-any-return]
