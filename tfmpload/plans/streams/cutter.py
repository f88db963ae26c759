"""Cuts a feed into batches, and notes the position after each."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tfmpload.errors import Error, StatusError
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.executor import Executor
from tfmpload.executor.failure import BadSample, Failure
from tfmpload.executor.inline import run_here
from tfmpload.plans.plan import At
from tfmpload.plans.streams.config import BLANK, LanePlace, Progress, StreamConfig, keys_of
from tfmpload.plans.streams.feed import Backlog, Feed, ItemRun
from tfmpload.plans.streams.mixing import feed_of
from tfmpload.plans.streams.opening import StreamCode
from tfmpload.plans.streams.reader import PartReader
from tfmpload.plans.streams.reading import OpenLanes
from tfmpload.plans.streams.stream import Stream
from tfmpload.samples.items import DATA, DRAW, OWN_EPOCH, Item, Items

if TYPE_CHECKING:
    from tfmpload.plans.streams.plan import StreamPlan

_PEERS = 32


class Batch(NamedTuple):
    """A global batch."""

    position: At
    items: Items
    peers: Items | None  # What may stand in for a bad item.
    unread: list[BadSample]  # Items that could not be read, and that `on_error` has passed over.
    ends_epoch: bool

    @property
    def comes_alone(self) -> bool:
        return self.ends_epoch or bool(self.unread)


Batches = Generator[Batch | PartReader, None, None]


class Cutter:
    """`batches` runs on the consumer's thread, and yields any `PartReader` that it must wait for.

    It stops at an epoch's end, unless the next epoch carries on from there.
    """

    def __init__(self, plan: StreamPlan, start: At, buffer: Buffer) -> None:
        self._plan, self._position, self._policy, self._buffer = plan, start, plan.policy, buffer
        self._has_peers = plan.policy.on_error == "replace" and not plan.leaves_blanks
        self._held = Backlog()
        self._done = set(start.inner.done)
        self._failures: list[tuple[int, Item]] = []  # With the number of items before each.
        self._is_over = False
        self._end = start.inner.place  # After the held items, where no more will come.

    def batches(self) -> Batches:
        plan, start, config = self._plan, self._position.inner, self._plan.config
        # An item beyond the batch shows that the epoch goes on, and has the place after the batch.
        ahead = max(plan.stride if config.drop_remainder else 1, _PEERS * self._has_peers)
        feed = feed_of(config, plan.places(start), start.skip, self._buffer, self._is_fatal)
        try:
            for found in feed:
                if isinstance(found, PartReader):
                    yield found
                elif found.failure is not None:
                    yield from self._fail(found)
                elif len(found.items):
                    self._held.add(self._blanked(found) if self._done else found)
                elif not config.is_endless:
                    self._end = found.place
                    yield from self._last_batches(feed)
                    return
                del found  # The held items alone keep their memory.
                while not self._is_over and self._held.count >= (size := self._size()) + ahead:
                    yield self._cut(size)
                if self._is_over:
                    return
        finally:
            feed.close()

    def _size(self) -> int:
        return int(min(self._plan.stride, self._plan.left(self._position.inner)))

    def _is_fatal(self, failure: Failure) -> bool:
        """A host can't know whether the others of its batch have failed to read the same items."""
        is_shared = self._plan.config.hosts_of_a_batch > 1
        return self._policy.on_error == "raise" or failure.is_fatal or is_shared

    def _blanked(self, run: ItemRun) -> ItemRun:
        """Items that `Pack` had used up before a resume need no loading."""
        keys = keys_of(run.items.table)
        run.items.data[np.fromiter(map(self._done.__contains__, keys), bool)] = BLANK
        self._done.difference_update(keys)
        return run

    def _fail(self, run: ItemRun) -> Batches:
        item, most, held = run.items.item(0), self._policy.max_errors, self._held
        if not self._is_fatal(failure := item[DATA]):
            self._failures.append((held.count, item))
            # They never reach the consumer, who counts them, if no item is good.
            if len(self._failures) <= most or self._failures[-most - 1][0] < held.count:
                return
        self._end = run.place
        while held.count >= self._size() and not self._is_over:
            yield self._cut(self._size())
        if self._is_over:
            return
        bad = self._bad_sample(item)
        if failure.is_fatal:
            raise StatusError(str(bad.error))
        raise bad.error if self._is_fatal(failure) else bad.too_many(most, self._position.epoch)

    def _last_batches(self, feed: Feed) -> Batches:
        plan, count = self._plan, self._held.count
        count -= count % plan.stride * plan.config.drop_remainder
        if not count:
            yield from self._without_a_batch()
            return
        # The last items' stand-ins come from the next epoch.
        while self._has_peers and self._held.count < count + _PEERS:
            if isinstance(found := next(feed), PartReader):
                yield found
            elif not len(found.items):
                break
            elif found.failure is None:
                self._held.add(found)
        while count:
            count -= (size := min(plan.stride, count))
            yield self._cut(size, is_last=not count)

    def _without_a_batch(self) -> Batches:
        plan, position = self._plan, self._position
        if not position.inner.samples:
            if not self._held.count and self._failures:
                raise self._bad_sample(self._failures[0][1]).error
            raise Error(
                f"drop_remainder=True leaves no batch: the epoch has {self._held.count} items, and "
                f"a global batch {plan.stride}. Use a smaller batch_size."
            )
        # A status from a run with smaller batches has left too little, so the next epoch is due.
        epoch = position.epoch + 1
        start = At(position.history, position.step, epoch, 0, plan.afresh(epoch, self._end))
        yield from Cutter(plan, start, self._buffer).batches()

    def _cut(self, size: int, *, is_last: bool = False) -> Batch:
        plan, position, config, held = self._plan, self._position, self._plan.config, self._held
        peers = held.first(size + _PEERS) if self._has_peers else None
        items = held.first(size)
        held.drop(size)
        own = [item for before, item in self._failures if before <= size or is_last]
        unread = list(map(self._bad_sample, own))
        self._failures = [(before - size, item) for before, item in self._failures[len(own) :]]
        ends_epoch = is_last or plan.left(position.inner) <= size
        self._is_over = ends_epoch and not config.carries_on
        if self._is_over:
            epoch, inner = position.epoch + 1, plan.afresh(position.epoch + 1, self._end)
        else:
            place = held.runs[0].place if held.count else self._end
            epoch = place[0] if config.is_endless else position.epoch + ends_epoch
            inner = Progress(place, 0 if ends_epoch else position.inner.samples + size)
        self._position = position.followed_by(epoch, inner, ends_epoch=ends_epoch)
        return Batch(position, items, peers, unread, ends_epoch)

    def _bad_sample(self, item: Item) -> BadSample:
        """For an item that could not be read."""
        plan = self._plan
        name, index, epoch = plan.identify(
            item, OWN_EPOCH if plan.is_endless else self._position.epoch
        )
        error = item[DATA].to_error(f"Reading {name}", index, epoch)
        if plan.config.hosts_of_a_batch > 1 and plan.policy.on_error != "raise":
            error = error.with_note(
                "Every shard reads this part, so on_error can't pass over it: if the others have "
                "read it, their batches would no longer match. For a fault that may pass, use "
                "retries. If the part is damaged, leave it out, or catch the error in read()."
            )
        return BadSample.of((plan.seed, epoch, item[DRAW], index), error, item[DATA])


MOST_AHEAD = 1024

# Keras looks at a batch and starts over. The items of the latest batches are kept for that.
_KEPT_BYTES = 16 << 20
_MOST_KEPT = 256
_ITEM_OVERHEAD = 400  # With its copies in a window, a span and a task.


class Track:
    """Only the consumer uses it. `batches` has those from step `first` up to `end`."""

    def __init__(self, plan: StreamPlan, start: At, buffer: Buffer) -> None:
        self.batches: dict[int, Batch] = {}
        self.first = self.end = start.step
        self.error: Exception | None = None  # What comes at `end`.
        self.batch_bytes = 0  # Of a recent batch's items.
        self._history, self.buffer, self._step = start.history, buffer, start.step
        self._is_over = False
        self._is_intact = True  # False if Ctrl-C has come between two of its steps.
        self._in_caller = _readers_in_caller(plan.config, plan.policy.retries)
        self._cuts = Cutter(plan, start, buffer).batches()

    def reaches(self, position: At, buffer: Buffer) -> bool:
        is_same = position.history is self._history and buffer is self.buffer
        return (
            is_same and self._is_intact and self.first <= position.step <= self.end - self._is_over
        )

    def move_to(self, step: int) -> None:
        """The consumer is asking for this batch."""
        self._step, kept = step, min(_KEPT_BYTES // max(self.batch_bytes, 1) + 1, _MOST_KEPT)
        while self.first < step - kept:
            self.batches.pop(self.first, None)
            self.first += 1

    def cut_up_to(self, end: int) -> PartReader | None:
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

    def _cut(self) -> PartReader | None:
        try:
            found = next(self._cuts, None)
        except Exception as error:  # The batches before it are delivered first.
            self.error = error
            return None
        if found is None:
            self._is_over = True
        elif not isinstance(found, PartReader):
            self.batches[self.end], self.end = found, self.end + 1
            nbytes = found.items.nbytes + _ITEM_OVERHEAD * len(found.items)
            self.batch_bytes = max(nbytes, self.batch_bytes * 7 // 8)
        elif (found.route.source or 0) in self._in_caller.streams:
            run_here(self._in_caller.run, found, found.claim(1, lambda _: None))
        else:
            return found
        return None


def check_repeatable(
    config: StreamConfig, source: int, place: LanePlace, executor: Executor, buffer: Buffer
) -> None:
    """Reads a part's first items twice. An error from `read` is left to the pass that meets it."""
    route = config.route(source, place)._replace(is_trial=True)
    lane = PartReader(buffer, route, (place.offset[0], 0, None), (1, 1), config.name, oldest=0)
    try:
        if source in (readers := _readers_in_caller(config, 0)).streams:
            run_here(readers.run, lane, lane.claim(1, lambda _: None))
        else:
            buffer.pin(lane)
            executor.wait(buffer, lane, lambda: False)
    finally:
        buffer.unpin(lane)
    if lane.has_segment() and (failure := lane.segments[0].failure) and failure.is_fatal:
        name = config.name(route.item_at(lane.segments[0].offset))
        raise StatusError(f"Reading {name} {failure.summary}")


def _readers_in_caller(config: StreamConfig, retries: int) -> OpenLanes:
    streams = {
        number: StreamCode("read", source.parts, cast(Any, source.read))
        for number, source in enumerate(config.sources)
        if isinstance(source, Stream) and source.is_read_in_caller
    }
    return OpenLanes(streams, retries, {})
