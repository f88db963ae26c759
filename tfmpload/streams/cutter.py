"""Cuts a feed into batches, and notes the position after each."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from tfmpload.batching.bad_samples import BadSample
from tfmpload.batching.options import ErrorPolicy
from tfmpload.errors import Error, StatusError
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.order.items import DATA, DRAW, OWN_EPOCH, Item
from tfmpload.streams.feeds import feed_of
from tfmpload.streams.flow import Later
from tfmpload.streams.lane import Lane
from tfmpload.streams.plan import BLANK, Batch, FlowPlan, Progress, item_key
from tfmpload.streams.trail import At

_PEERS = 32

Batches = Generator[Batch | Lane, None, None]


class Cutter:
    """`batches` yields a `Lane` whenever it has to wait for one. It runs on the consumer's thread.

    It stops at an epoch's end, unless the flow carries on from there.
    """

    def __init__(self, plan: FlowPlan, start: At, policy: ErrorPolicy, buffer: Buffer) -> None:
        self._plan, self._position, self._policy, self._buffer = plan, start, policy, buffer
        self._has_peers = policy.on_error == "replace" and not plan.leaves_blanks
        self._items: list[Item] = []
        self._places: list[Later] = []  # Before each item.
        self._failures: list[tuple[int, Item]] = []  # With the number of items before each.
        self._is_over = False
        self._end = start.inner.place  # After the epoch, once the feed has come that far.

    def batches(self) -> Batches:
        plan, start = self._plan, self._position
        flow, items, places = plan.flow, self._items, self._places
        skip, done = start.inner.skip, start.inner.done
        # An item beyond the batch shows that the epoch goes on, and has the place after the batch.
        ahead = max(plan.stride if flow.drop_remainder else 1, _PEERS * self._has_peers)
        feed = feed_of(flow, plan.places(start.inner), self._buffer, self._is_fatal)
        try:
            wanted = self._size() + ahead
            for entry in feed:
                if type(entry) is not tuple:
                    yield entry
                    continue
                item, place = entry
                if item is None:
                    if flow.is_endless:
                        continue
                    self._end = place
                    yield from self._last_batches(feed)
                    return
                if type(item[DATA]) is Failure:
                    yield from self._fail(item, place, is_skipped=skip > 0)
                elif skip:
                    skip -= 1
                else:
                    items.append((*item[:-1], BLANK) if done and item_key(item) in done else item)
                    places.append(place)
                while len(items) >= wanted and not self._is_over:
                    yield self._cut(self._size())
                    wanted = self._size() + ahead
                if self._is_over:
                    return
        finally:
            feed.close()

    def _size(self) -> int:
        return int(min(self._plan.stride, self._plan.left(self._position.inner)))

    def _is_fatal(self, failure: Failure) -> bool:
        return self._policy.on_error == "raise" or failure.is_fatal

    def _fail(self, item: Item, place: Later, *, is_skipped: bool) -> Batches:
        failure, most = item[DATA], self._policy.max_errors
        if not self._is_fatal(failure):
            self._failures += [] if is_skipped else [(len(self._items), item)]
            # They never reach the consumer, who counts them, if no item is good.
            if len(self._failures) <= most or self._failures[-most - 1][0] < len(self._items):
                return
        self._places.append(place)
        while len(self._items) >= self._size() and not self._is_over:
            yield self._cut(self._size())
        if self._is_over:
            return
        bad = bad_sample(self._plan, item, self._position.epoch)
        if failure.is_fatal:
            raise StatusError(str(bad.error))
        raise bad.error if self._is_fatal(failure) else bad.too_many(most, self._position.epoch)

    def _last_batches(self, feed: Any) -> Batches:
        plan, count = self._plan, len(self._items)
        count -= count % plan.stride * plan.flow.drop_remainder
        if not count:
            yield from self._without_a_batch()
            return
        # The last items' stand-ins come from the next epoch.
        while self._has_peers and len(self._items) < count + _PEERS:
            if type(entry := next(feed)) is not tuple:
                yield entry
            elif entry[0] is None:
                break
            elif type(entry[0][DATA]) is not Failure:
                self._items.append(entry[0])
        while count:
            count -= (size := min(plan.stride, count))
            yield self._cut(size, is_last=not count)

    def _without_a_batch(self) -> Batches:
        plan, position = self._plan, self._position
        if not position.inner.samples:
            if not self._items and self._failures:
                raise bad_sample(plan, self._failures[0][1], position.epoch).error
            raise Error(
                f"drop_remainder=True leaves no batch: the epoch has {len(self._items)} items, and "
                f"a global batch {plan.stride}. Use a smaller batch_size."
            )
        # A status from a run with smaller batches has left too little, so the next epoch is due.
        epoch = position.epoch + 1
        start = At(position.trail, position.step, epoch, 0, plan.afresh(epoch, self._end))
        yield from Cutter(plan, start, self._policy, self._buffer).batches()

    def _cut(self, size: int, *, is_last: bool = False) -> Batch:
        plan, position, flow = self._plan, self._position, self._plan.flow
        ends_epoch = is_last or plan.left(position.inner) <= size
        self._is_over = ends_epoch and not flow.carries_on
        if self._is_over:
            epoch, inner = position.epoch + 1, plan.afresh(position.epoch + 1, self._end)
        else:
            place, samples = self._places[size], 0 if ends_epoch else position.inner.samples + size
            epoch = place[0] if flow.is_endless else position.epoch + ends_epoch
            inner = Progress(place, samples)
        self._position = position.followed_by(epoch, inner, ends_epoch=ends_epoch)
        items, peers = self._items[:size], self._items[: size + _PEERS] if self._has_peers else []
        own = [item for before, item in self._failures if before <= size or is_last]
        self._failures = [(before - size, item) for before, item in self._failures[len(own) :]]
        del self._items[:size], self._places[:size]
        return Batch(position, items, peers, own, ends_epoch)


def bad_sample(plan: FlowPlan, item: Item, epoch: int) -> BadSample:
    """For an item that could not be read."""
    name, index, epoch = plan.identify(item, OWN_EPOCH if plan.is_endless else epoch)
    error = item[DATA].to_error(f"Reading {name}", index, epoch)
    if plan.flow.hosts_of_a_batch > 1:
        error = error.with_note(
            "Every host reads this part. If the others could, and this one goes on, their batches "
            "and steps no longer match. For a fault that may pass, use retries."
        )
    return BadSample.of((plan.seed, epoch, item[DRAW], index), error, item[DATA])
