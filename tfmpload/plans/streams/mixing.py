"""The feed of a whole loader: one source's, or several in turns. Statuses depend on this order."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.plans.sampler import Order
from tfmpload.plans.sized import SizedPlan
from tfmpload.plans.streams.config import Lanes, LazyPlace, Places, StreamConfig, known, worked_out
from tfmpload.plans.streams.feed import (
    MOST_BYTES_IN_RUN,
    MOST_IN_RUN,
    Backlog,
    Feed,
    ItemRun,
    LaneHistory,
    StreamFeed,
)
from tfmpload.plans.streams.reader import PartReader
from tfmpload.plans.streams.shares import MOST_TURNS, Shares
from tfmpload.plans.streams.stream import Stream
from tfmpload.samples.hashing import Indices, derive_key
from tfmpload.samples.items import DRAW, EPOCH, LANE, NONE, NUMBER, PART, SOURCE, Items

_FEWEST_TURNS = 64
_NO_EPOCH = np.iinfo(np.int64).max


def feed_of(
    config: StreamConfig,
    start: Places,
    skip: int,
    buffer: Buffer,
    is_fatal: Callable[[Failure], bool],
) -> Feed:
    """Its places are `Places` for a `Mix`, and otherwise the `Lanes` of the one source.

    `skip` is the number of turns that `skip_epoch` has passed over.
    """
    shares, feeds = Shares(config.weights or [1]), []
    before, after = shares.counts(start.turn), shares.counts(start.turn + skip)
    for number, (source, lanes) in enumerate(zip(config.sources, start.sources, strict=True)):
        skipped = after[number] - before[number]
        if isinstance(source, Stream):
            feed = StreamFeed(config, number, buffer, is_fatal).runs(lanes)
            feeds.append(_skipping(feed, skipped, is_fatal) if skipped else feed)
        else:
            feeds.append(_sized(config, number, {lane: at + skipped for lane, at in lanes.items()}))
    if config.weights is None:
        return feeds[0]
    used = {number: _Source(feed) for number, feed in enumerate(feeds) if config.weights[number]}
    return _Mixer(used, shares, start._replace(turn=start.turn + skip)).runs()


def _skipping(feed: Feed, count: int, is_fatal: Callable[[Failure], bool]) -> Feed:
    try:
        for found in feed:
            if isinstance(found, PartReader) or not count:
                yield found
            elif (failure := found.failure) is not None:
                yield from [found] * is_fatal(failure)
            elif (count := count - len(found.items)) < 0:
                rest, count = found.after(len(found.items) + count), 0
                yield rest
    finally:
        feed.close()


def _sized(config: StreamConfig, number: int, start: Lanes) -> Feed:
    """Alone, a sized source has the order and the draws that it has without `Pack`."""
    source, lanes = config.sources[number], config.lanes(config.sources[number])
    seed = derive_key(config.seed, "source", config.label(number)) if config.is_mix else config.seed
    first_draw = seed >> 2 if config.is_mix else 0
    plan = SizedPlan(len(source), Order(config.batch_size, config.sampler, seed))
    length, at = plan.epoch_length, functools.partial(_lanes_at, start, lanes)
    firsts = np.full(lanes, _NO_EPOCH)  # Another host's lane never begins.
    firsts[list(start)] = list(start.values())
    count, size = min(start.values()), _FEWEST_TURNS
    while True:
        epoch, offset = divmod(count, length)
        like, size = config.random_epoch(epoch), min(2 * size, MOST_IN_RUN)
        indices = plan.indices(like, offset, min(offset + size, length))
        items, steps = Items.empty(len(indices)), np.arange(len(indices))
        table, counts = items.table, count + steps
        table[:, DRAW] = steps + (first_draw + plan.draw_number(like, offset))
        table[:, SOURCE], table[:, EPOCH] = number if config.is_mix else NONE, epoch
        table[:, LANE], table[:, PART], table[:, NUMBER] = counts % lanes, NONE, indices
        if (is_own := counts >= firsts[table[:, LANE]]).any():
            yield ItemRun(items[is_own], functools.partial(_place_in, epoch, at, counts[is_own]))
        if (count := count + len(indices)) % length == 0:
            yield ItemRun.at((epoch + 1, at, count))


def _place_in(epoch: int, at: Callable[[int], Lanes], counts: Indices, row: int) -> LazyPlace:
    return epoch, at, int(counts[row])


def _lanes_at(start: Lanes, lanes: int, count: int) -> Lanes:
    return {lane: max(first, count + (lane - count) % lanes) for lane, first in start.items()}


class _Source:
    """One source of a `Mix`, with the items that have left its feed."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.ready = feed, Backlog()
        self.failed: ItemRun | None = None  # It comes after those that are ready.
        self._error: Exception | None = None  # So does this.
        self._sizes: deque[int] = deque()  # The bytes of each run that is ready.

    @property
    def next_run(self) -> ItemRun | None:
        return self.ready.runs[0] if self.ready.count else self.failed

    def fill(self, count: int) -> PartReader | None:
        """Up to so many items, or to the lane that this returns."""
        while len(self._sizes) > len(self.ready.runs):
            self._sizes.popleft()
        nbytes = sum(self._sizes)
        while self.ready.count < count and nbytes < MOST_BYTES_IN_RUN:
            if self.failed or self._error:
                break
            try:
                found = next(self.feed)
            except Exception as error:
                self._error = error
                break
            if isinstance(found, PartReader):
                return found
            if found.failure is not None:
                self.failed = found
            elif len(found.items):
                self.ready.add(found)
                self._sizes.append(found.items.nbytes)
                nbytes += self._sizes[-1]
        return None

    def wait(self) -> Generator[PartReader, None, ItemRun]:
        while (run := self.next_run) is None:
            if self._error is not None:
                raise self._error
            if (lane := self.fill(1)) is not None:
                yield lane
        return run


class _Mixer:
    """A place needs the next item of every source, so a run ends where one source has no more."""

    def __init__(self, sources: dict[int, _Source], shares: Shares, start: Places) -> None:
        self._sources, self._shares, self._turn = sources, shares, start.turn
        self._places = LaneHistory(dict(enumerate(map(known, start.sources))))
        self._epochs = np.full(len(start.sources), _NO_EPOCH)  # Of each source's next item.

    def runs(self) -> Feed:
        moved, count = list(self._sources), _FEWEST_TURNS
        try:
            for source in self._sources.values():  # So that all begin to read at once.
                source.fill(1)
            while True:
                for number in moved:
                    place = (yield from self._sources[number].wait()).place
                    self._places.set(number, place)
                    self._epochs[number] = place[0]
                run, moved = self._next_run(count)
                count = min(max(2 * len(run.items), _FEWEST_TURNS), MOST_TURNS)
                yield run
        finally:
            for source in self._sources.values():
                source.feed.close()

    def _next_run(self, count: int) -> tuple[ItemRun, list[int]]:
        """Of up to so many turns, with the sources that it has items of."""
        turns = self._shares.turns(self._turn, count)
        for number, own in turns.items():
            (source := self._sources[number]).fill(len(own) + 1)
            if (held := source.ready.count) <= len(own):
                count = min(count, int(own[held - 1] + 1 if held else own[0]))
        at = functools.partial(_places_at, self._turn, self._places.snapshot())
        if not count:  # A failure takes no turn.
            number = next(number for number, own in turns.items() if own[0] == 0)
            failed, self._sources[number].failed = self._sources[number].failed, None
            assert failed is not None
            place = int(self._epochs.min()), functools.partial(at, {}), 0
            return ItemRun.at(place, failed.items), [number]
        items, taken = Items.empty(count), {}
        for number, own in turns.items():
            if len(rows := own[: own.searchsorted(count)]):
                ready = self._sources[number].ready
                piece, taken[number] = ready.first(len(rows)), (rows, ready.places(len(rows) + 1))
                items.table[rows], items.data[rows] = piece.table, piece.data
                ready.drop(len(rows))
                following = self._sources[number].next_run
                self._epochs[number] = following.place[0] if following else piece.table[-1, EPOCH]
        later = np.minimum.accumulate(items.table[::-1, EPOCH])[::-1]
        epochs, own_at = np.minimum(later, self._epochs.min()), functools.partial(at, taken)
        self._turn += count
        return ItemRun(items, lambda row: (int(epochs[row]), own_at, row)), list(taken)


def _places_at(
    turn: int, snapshot: Callable[[], dict[int, LazyPlace]], taken: dict[int, Any], row: int
) -> Places:
    places = snapshot()
    for number, (rows, place_at) in taken.items():
        places[number] = place_at(int(rows.searchsorted(row)))
    return Places(tuple(map(worked_out, places.values())), turn + row)
