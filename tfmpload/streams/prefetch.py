"""The prefetcher for a flow: it also cuts batches ahead, as far as items have been read."""

from __future__ import annotations

from typing import Any, cast

from tfmpload.batching.chunk import Chunk
from tfmpload.batching.group import Group
from tfmpload.batching.prefetch import Prefetcher
from tfmpload.errors import StatusError
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.executor import GivesUp
from tfmpload.executor.inline import run_here
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.order.items import DATA
from tfmpload.order.plan import Plan, Span
from tfmpload.streams.cutter import Cutter, bad_sample
from tfmpload.streams.flow import Flow, LanePlace
from tfmpload.streams.job import FlowJob
from tfmpload.streams.lane import Lane
from tfmpload.streams.opening import StreamCode
from tfmpload.streams.plan import MOST_PLANNED, Batch, FlowPlan
from tfmpload.streams.reading import Readers
from tfmpload.streams.stream import Stream
from tfmpload.streams.trail import At

# Keras looks at a batch and starts over. The items of the latest batches are kept for that.
_KEPT_BYTES = 16 << 20
_MOST_KEPT = 256
_ITEM_OVERHEAD = 400


class _Track:
    """The batches that follow from one position, as far as they have been cut."""

    def __init__(self, plan: FlowPlan, start: At, cutter: Cutter, buffer: Buffer) -> None:
        self.plan, self.trail, self.buffer = plan, start.trail, buffer
        self.first = self.end = start.step  # The steps in `plan.planned`.
        self.error: Exception | None = None  # What comes at `end`.
        self.is_over = False
        self.is_intact = True  # False if Ctrl-C has come between two of its steps.
        self._batches = cutter.batches()
        plan.planned = {}

    def reaches(self, plan: Plan, position: At, buffer: Buffer) -> bool:
        is_same = plan is self.plan and position.trail is self.trail and buffer is self.buffer
        return is_same and self.is_intact and self.first <= position.step <= self.end - self.is_over

    def cut(self) -> Batch | Lane | None:
        """The next batch, or else the lane that it waits for, or None if no more will come."""
        if self.is_over or self.error:
            return None
        self.is_intact, found = False, None
        try:
            found = next(self._batches, None)
            self.is_over = found is None
        except Exception as error:  # The batches before it are delivered first.
            self.error = error
        if type(found) is Batch:
            self.plan.planned[self.end] = found
            self.end += 1
        self.is_intact = True
        return found

    def forget_before(self, step: int) -> None:
        while self.first < step:
            self.plan.planned.pop(self.first, None)
            self.first += 1

    def close(self) -> None:
        self._batches.close()
        self.plan.planned = {}


class FlowPrefetcher(Prefetcher):
    def __init__(self, job: FlowJob, workers: WorkerOptions, flow: Flow) -> None:
        super().__init__(job, workers, flow.batch_size)
        self._policy = job.policy
        self._track: _Track | None = None
        self._step = 0  # Of the batch that was last asked for.
        self._repeatable: set[int] = set()  # The sources that have been tried.
        self._has_read = False
        self._item_bytes = 0  # Of a recent batch.
        self._own_streams = {
            number: StreamCode("read", source.parts, cast(Any, source.read))
            for number, source in enumerate(flow.sources)
            if isinstance(source, Stream) and source.is_read_in_caller
        }

    @property
    def is_ready(self) -> bool:
        """Whether the next batch has been loaded."""
        front = self.executor.buffer and self.executor.buffer.front
        return bool(front and front.is_ready)

    def take(
        self, plan: Plan, position: At, gives_up: GivesUp, most: int | None = None
    ) -> Group | None:
        with self._reading():
            if (group := super().take(plan, position, gives_up, most)) is None:
                return None
            assert isinstance(plan, FlowPlan)
            if failures := plan.planned[position.step].failures:
                bad = [bad_sample(plan, item, position.epoch) for item in failures]
                group = group._replace(bad_samples=[*bad, *group.bad_samples])
            return group

    def start(self, plan: Plan, position: At, *, loads: bool = True) -> None:
        """The workers only read ahead: to load, they would have to be waited for."""
        lock = self._reading()
        if lock.acquire(blocking=False):
            try:
                if (buffer := self.executor.start()) is not None and loads:
                    self._track_to(buffer, plan, position).cut()
            finally:
                lock.release()

    def take_up_changes(self) -> bool:
        with self._reading():
            track = self._track
            was_intact = track is not None and track.is_intact
            if track is not None:
                track.is_intact = False  # Its items may be outdated, so they are read again.
            has_changed = super().take_up_changes()
            if track is not None and (self.executor.in_caller or not has_changed):
                track.is_intact = was_intact
        return has_changed

    def check_resumable(self, plan: Plan, position: At, *, anywhere: bool = False) -> None:
        """Raises if a resume from here, or from `anywhere`, would not find a stream's place.

        Only a status asks for this, as a second reading would take items away from a queue.
        """
        assert isinstance(plan, FlowPlan)
        for source, lanes in enumerate(plan.places(position.inner).sources):
            places = [each for each in lanes.values() if isinstance(each, LanePlace)]
            begun = [each for each in places if self._has_read and (each.spot[1] or each.share)]
            if source not in self._repeatable and (own := begun or places * anywhere):
                with self._reading():
                    self._read_twice(plan, source, own[0])
                self._repeatable.add(source)

    def _read_twice(self, plan: FlowPlan, source: int, place: LanePlace) -> None:
        """An error from `read` is left to the pass that meets it."""
        was_closed = self.executor.buffer is None
        route = plan.flow.route(source, place)._replace(is_trial=True)
        buffer = cast(Buffer, self.executor.start())
        lane = Lane(buffer, route, (place.spot[0], 0, None), (1, 1), plan.flow.name)
        try:
            if source in self._own_streams:
                run_here(Readers(self._own_streams, 0).run, lane, lane.claim(1, lambda _: None))
            else:
                buffer.pin(lane)
                self.executor.wait(buffer, lane, lambda: False)
        finally:
            buffer.unpin(lane)
            if was_closed:
                self.close()
        if lane.has_entry() and (item := lane.entries[0][0])[DATA].is_fatal:
            raise StatusError(f"Reading {plan.flow.name(item)} {item[DATA].summary}")

    def close(self) -> None:
        super().close()
        lock = self._reading()
        if lock.acquire(blocking=False):  # If not, a consumer is about to get an error.
            try:
                self._drop_track()
            finally:
                lock.release()

    def _open(self, plan: Plan, position: At, gives_up: GivesUp) -> Buffer | None:
        """Also waits until the batch at the position has been cut."""
        if (buffer := super()._open(plan, position, gives_up)) is None:
            return None
        track, self._step = self._track_to(buffer, plan, position), position.step
        kept = min(_KEPT_BYTES // max(self._item_bytes, 1) + 1, _MOST_KEPT)
        track.forget_before(position.step - kept)
        while track.end <= position.step:
            if (lane := self._cut(track)) is not None:
                if not self.executor.wait(buffer, lane, gives_up):
                    return None
            elif track.end <= position.step and (track.error or track.is_over):
                error = track.error
                self._drop_track()  # The next read tries again.
                if error is not None:
                    raise error
                track = self._track_to(buffer, plan, position)
        return buffer

    def _span_after(self, last: Chunk, most: int) -> Span | None:
        track, step = self._track, last.position.step + last.left
        assert track is not None
        wanted = min(step + most, self._step + MOST_PLANNED)
        while track.end < wanted and not (self._cut(track) or track.error or track.is_over):
            pass
        return super()._span_after(last, most) if step < track.end else None

    def _held_bytes(self) -> int | None:
        return None if self.batch_bytes is None else self.batch_bytes + self._item_bytes

    def _cut(self, track: _Track) -> Lane | None:
        """Cuts the next batch, unless a worker has first to read the lane that this returns."""
        while isinstance(found := track.cut(), Lane):
            if (found.route.source or 0) not in self._own_streams:
                return found
            track.is_intact = False
            run_here(self._own_readers.run, found, found.claim(1, lambda _: None))
            track.is_intact = True
        if found is not None:
            nbytes = sum([len(item[DATA] or b"") for item in found.items])
            nbytes += _ITEM_OVERHEAD * len(found.items)
            self._item_bytes = max(nbytes, self._item_bytes * 7 // 8)
        return None

    def _track_to(self, buffer: Buffer, plan: Plan, position: At) -> _Track:
        if self._track is None or not self._track.reaches(plan, position, buffer):
            self._drop_track()
            buffer.rearrange([])
            for lane in list(buffer.pinned):  # Ctrl-C may have left one behind.
                buffer.unpin(lane)
            assert isinstance(plan, FlowPlan)
            self._own_readers = Readers(self._own_streams, self._policy.retries)
            cutter = Cutter(plan, position, self._policy, buffer)
            self._track, self._has_read = _Track(plan, position, cutter, buffer), True
        return self._track

    def _drop_track(self) -> None:
        track, self._track = self._track, None
        self._probes.forget()
        if track is not None:
            track.close()
