"""Cuts a feed into batches, and notes the position after each."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfmpload.batching.bad_samples import BadSample
from tfmpload.errors import Error, StatusError
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.order.items import DATA, DRAW, OWN_EPOCH, Item, Items
from tfmpload.streams.feed import Backlog, Feed, Run
from tfmpload.streams.flow import BLANK, Progress, keys_of
from tfmpload.streams.lane import Lane
from tfmpload.streams.mixing import feed_of
from tfmpload.streams.trail import At

if TYPE_CHECKING:
    from tfmpload.streams.plan import FlowPlan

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


Batches = Generator[Batch | Lane, None, None]


class Cutter:
    """`batches` yields a `Lane` whenever it has to wait for one. It runs on the consumer's thread.

    It stops at an epoch's end, unless the flow carries on from there.
    """

    def __init__(self, plan: FlowPlan, start: At, buffer: Buffer) -> None:
        self._plan, self._position, self._policy, self._buffer = plan, start, plan.policy, buffer
        self._has_peers = plan.policy.on_error == "replace" and not plan.leaves_blanks
        self._held = Backlog()
        self._done = set(start.inner.done)
        self._failures: list[tuple[int, Item]] = []  # With the number of items before each.
        self._is_over = False
        self._end = start.inner.place  # After the held items, where no more will come.

    def batches(self) -> Batches:
        plan, start, flow = self._plan, self._position.inner, self._plan.flow
        # An item beyond the batch shows that the epoch goes on, and has the place after the batch.
        ahead = max(plan.stride if flow.drop_remainder else 1, _PEERS * self._has_peers)
        feed = feed_of(flow, plan.places(start), start.skip, self._buffer, self._is_fatal)
        try:
            for found in feed:
                if isinstance(found, Lane):
                    yield found
                elif found.failure is not None:
                    yield from self._fail(found)
                elif len(found.items):
                    self._held.add(self._blanked(found) if self._done else found)
                elif not flow.is_endless:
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
        return self._policy.on_error == "raise" or failure.is_fatal

    def _blanked(self, run: Run) -> Run:
        """Items that `Pack` had used up before a resume need no loading."""
        keys = keys_of(run.items.table)
        run.items.data[np.fromiter(map(self._done.__contains__, keys), bool)] = BLANK
        self._done.difference_update(keys)
        return run

    def _fail(self, run: Run) -> Batches:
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
        count -= count % plan.stride * plan.flow.drop_remainder
        if not count:
            yield from self._without_a_batch()
            return
        # The last items' stand-ins come from the next epoch.
        while self._has_peers and self._held.count < count + _PEERS:
            if isinstance(found := next(feed), Lane):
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
        start = At(position.trail, position.step, epoch, 0, plan.afresh(epoch, self._end))
        yield from Cutter(plan, start, self._buffer).batches()

    def _cut(self, size: int, *, is_last: bool = False) -> Batch:
        plan, position, flow, held = self._plan, self._position, self._plan.flow, self._held
        peers = held.first(size + _PEERS) if self._has_peers else None
        items = held.first(size)
        held.drop(size)
        own = [item for before, item in self._failures if before <= size or is_last]
        unread = list(map(self._bad_sample, own))
        self._failures = [(before - size, item) for before, item in self._failures[len(own) :]]
        ends_epoch = is_last or plan.left(position.inner) <= size
        self._is_over = ends_epoch and not flow.carries_on
        if self._is_over:
            epoch, inner = position.epoch + 1, plan.afresh(position.epoch + 1, self._end)
        else:
            place = held.runs[0].place if held.count else self._end
            epoch = place[0] if flow.is_endless else position.epoch + ends_epoch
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
        if plan.flow.hosts_of_a_batch > 1:
            error = error.with_note(
                "Every host reads this part. If the others could, and this one goes on, their "
                "batches and steps no longer match. For a fault that may pass, use retries."
            )
        return BadSample.of((plan.seed, epoch, item[DRAW], index), error, item[DATA])
