"""The batches that follow from one position of a stream, as far as they have been cut."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from tfmpload.errors import StatusError
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.executor import Executor
from tfmpload.executor.inline import run_here
from tfmpload.streams.cutter import Batch, Cutter
from tfmpload.streams.flow import Flow, LanePlace
from tfmpload.streams.lane import Lane
from tfmpload.streams.opening import StreamCode
from tfmpload.streams.reading import Readers
from tfmpload.streams.stream import Stream
from tfmpload.streams.trail import At

if TYPE_CHECKING:
    from tfmpload.streams.plan import FlowPlan

MOST_AHEAD = 1024

# Keras looks at a batch and starts over. The items of the latest batches are kept for that.
_KEPT_BYTES = 16 << 20
_MOST_KEPT = 256
_ITEM_OVERHEAD = 400  # With its copies in a window, a span and a task.


class Track:
    """Only the consumer uses it. `batches` has those from step `first` up to `end`."""

    def __init__(self, plan: FlowPlan, start: At, buffer: Buffer) -> None:
        self.batches: dict[int, Batch] = {}
        self.first = self.end = start.step
        self.error: Exception | None = None  # What comes at `end`.
        self.batch_bytes = 0  # Of a recent batch's items.
        self._trail, self.buffer, self._step = start.trail, buffer, start.step
        self._is_over = False
        self._is_intact = True  # False if Ctrl-C has come between two of its steps.
        self._in_caller = _readers_in_caller(plan.flow, plan.policy.retries)
        self._cuts = Cutter(plan, start, buffer).batches()

    def reaches(self, position: At, buffer: Buffer) -> bool:
        is_same = position.trail is self._trail and buffer is self.buffer
        return (
            is_same and self._is_intact and self.first <= position.step <= self.end - self._is_over
        )

    def move_to(self, step: int) -> None:
        """The consumer is asking for this batch."""
        self._step, kept = step, min(_KEPT_BYTES // max(self.batch_bytes, 1) + 1, _MOST_KEPT)
        while self.first < step - kept:
            self.batches.pop(self.first, None)
            self.first += 1

    def cut_up_to(self, end: int) -> Lane | None:
        """Returns the lane that a worker has first to read, if any."""
        while self.end < min(end, self._step + MOST_AHEAD) and not (self._is_over or self.error):
            self._is_intact = False
            lane = self._cut()
            self._is_intact = True
            if lane is not None:
                return lane
        return None

    def close(self) -> None:
        self._is_intact = False
        self._cuts.close()
        self.batches = {}

    def _cut(self) -> Lane | None:
        try:
            found = next(self._cuts, None)
        except Exception as error:  # The batches before it are delivered first.
            self.error = error
            return None
        if found is None:
            self._is_over = True
        elif not isinstance(found, Lane):
            self.batches[self.end], self.end = found, self.end + 1
            nbytes = found.items.nbytes + _ITEM_OVERHEAD * len(found.items)
            self.batch_bytes = max(nbytes, self.batch_bytes * 7 // 8)
        elif (found.route.source or 0) in self._in_caller.streams:
            run_here(self._in_caller.run, found, found.claim(1, lambda _: None))
        else:
            return found
        return None


def check_repeatable(
    flow: Flow, source: int, place: LanePlace, executor: Executor, buffer: Buffer
) -> None:
    """Reads a part's first items twice. An error from `read` is left to the pass that meets it."""
    route = flow.route(source, place)._replace(is_trial=True)
    lane = Lane(buffer, route, (place.spot[0], 0, None), (1, 1), flow.name, oldest=0)
    try:
        if source in (readers := _readers_in_caller(flow, 0)).streams:
            run_here(readers.run, lane, lane.claim(1, lambda _: None))
        else:
            buffer.pin(lane)
            executor.wait(buffer, lane, lambda: False)
    finally:
        buffer.unpin(lane)
    if lane.has_segment() and (failure := lane.segments[0].failure) and failure.is_fatal:
        name = flow.name(route.item_at(lane.segments[0].spot))
        raise StatusError(f"Reading {name} {failure.summary}")


def _readers_in_caller(flow: Flow, retries: int) -> Readers:
    streams = {
        number: StreamCode("read", source.parts, cast(Any, source.read))
        for number, source in enumerate(flow.sources)
        if isinstance(source, Stream) and source.is_read_in_caller
    }
    return Readers(streams, retries, {})
