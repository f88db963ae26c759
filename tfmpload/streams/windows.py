"""Puts a stream's lanes together: part after part, or shuffled in windows that drain.

Saved statuses depend on this order, so it may never change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from tfmpload.errors import Error, StatusError
from tfmpload.executor import resources
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.order.items import DATA, DRAW
from tfmpload.order.permutation import derive_key, hashed
from tfmpload.streams.flow import Flow, LanePlace, Lanes, Share, known
from tfmpload.streams.lane import Lane
from tfmpload.streams.reading import Entry, Spot
from tfmpload.streams.stream import Stream

# A feed yields a `Lane` to wait for, or a pair: an item and the place before it, as a `Later`.
# After each epoch, the item is None.
Feed = Generator[Any, None, None]

_READ_AHEAD_BYTES = 128 << 20
_FEWEST_READ_AHEAD = 256
_MOST_READ_AHEAD = 4096
_EMPTY_EPOCHS_OF_A_HOST = 1000  # Shuffling may deal it only empty parts for a while.


class StreamFeed:
    """One stream's items on this host, epoch after epoch. It runs on the consumer's thread."""

    def __init__(
        self, flow: Flow, source: int, buffer: Buffer, is_fatal: Callable[[Failure], bool]
    ) -> None:
        self._flow, self._buffer, self._is_fatal = flow, buffer, is_fatal
        self._stream: Stream = flow.sources[source]
        self._number = source
        self._name = f"Source {source} of the Mix" if flow.is_mix else "The stream"
        self._memory = resources.available_memory() // 3
        self._places: Lanes = {}
        self._open: dict[int, Lane] = {}  # The lanes that have not finished the epoch.

    def items(self, start: Lanes) -> Feed:
        flow, self._places, empty_epochs = self._flow, dict(start), 0
        is_shared = flow.shard_count > flow.hosts_of_a_batch
        while True:
            epoch = min(place.epoch for place in self._places.values())
            self._open = {
                lane: self._lane(place)
                for lane, place in self._places.items()
                if place.epoch == epoch
            }
            begun = flow.start_of_source(self._stream, epoch)
            has_items = any(place[:3] != begun[lane][:3] for lane, place in self._places.items())
            try:
                has_items |= yield from (self._shuffled if flow.is_shuffled else self._in_order)(
                    epoch
                )
            finally:
                for lane in self._open.values():
                    self._buffer.unpin(lane)
            empty_epochs = 0 if has_items else empty_epochs + 1
            if empty_epochs > _EMPTY_EPOCHS_OF_A_HOST * (is_shared and flow.is_shuffled):
                whose = "this shard's" if is_shared else "its"
                raise Error(
                    f"{self._name} is empty: read() gives no item for any of {whose} parts."
                )
            yield None, known(dict(self._places), epoch + 1)

    def _lane(self, place: LanePlace) -> Lane:
        flow, stream = self._flow, self._stream
        route, lanes = flow.route(self._number, place), stream.lanes
        items = min(max(stream.window // lanes, _FEWEST_READ_AHEAD), _MOST_READ_AHEAD)
        room = items, _READ_AHEAD_BYTES // (lanes * len(flow.streams))
        lane = Lane(self._buffer, route, place.spot, room, flow.name)
        if not stream.is_read_in_caller:
            self._buffer.pin(lane)
        return lane

    def _peek(self, number: int) -> Generator[Lane, None, Entry | None]:
        """Waits for the lane's next entry. If it has none, the lane moves to the next epoch."""
        lane = self._open[number]
        while not lane.has_entry():
            if lane.is_over:
                self._buffer.unpin(self._open.pop(number))
                start = LanePlace(lane.route.epoch + 1, (number, 0, None))
                self._places[number] = start._replace(carried=lane.carried)
                return None
            yield lane
        return lane.entries[0]

    def _in_order(self, epoch: int) -> Generator[Any, None, bool]:
        has_items, places = False, self._places
        while self._open:
            number = min(self._open, key=lambda each: places[each].spot[0])
            lane, part = self._open[number], places[number].spot[0]
            at = functools.partial(_with_spot, dict(places), number)
            while entry := lane.entries[0] if lane.entries else (yield from self._peek(number)):
                item, spot = entry
                if spot[0] != part:
                    places[number] = places[number]._replace(spot=spot)
                    break
                lane.entries.popleft()
                has_items = has_items or type(item[DATA]) is not Failure
                yield item, (epoch, at, spot)
        return has_items

    def _shuffled(self, epoch: int) -> Generator[Any, None, bool]:
        has_items, places = False, self._places
        while True:
            for number in list(self._open):
                saved = places[number]
                if (entry := (yield from self._peek(number))) is None:
                    self._check_size(saved, [])
                elif not saved.share:
                    places[number] = saved._replace(spot=entry[1])
            if not self._open:
                return has_items
            shares = yield from self._gathered()
            for number, entries in shares.items():
                for item, _ in entries:
                    if type(item[DATA]) is Failure and self._is_fatal(item[DATA]):
                        yield item, known(dict(places), epoch)
                self._check_size(places[number], entries)
            has_items = has_items or any(
                type(item[DATA]) is not Failure for each in shares.values() for item, _ in each
            )
            yield from self._drained(epoch, shares)

    def _gathered(self) -> Generator[Lane, None, dict[int, list[Entry]]]:
        """The next window, lane by lane. A share ends early at a failure, which ends its part."""
        stream, places = self._stream, self._places
        # The other hosts' lanes count, so that a window doesn't grow with the number of hosts.
        lanes = len(self._open) + stream.lanes - len(places)
        quota, nbytes = max(stream.window // lanes, 1), 0
        shares: dict[int, list[Entry]] = {number: [] for number in self._open}
        filling = dict(self._open)
        while filling:
            for number, lane in list(filling.items()):
                share, saved = shares[number], places[number].share
                while lane.entries or lane.has_entry():
                    item, spot = lane.entries[0]
                    if saved and spot[:2] > saved.last:
                        break
                    share.append(lane.entries.popleft())
                    nbytes += len(item[DATA])
                    if not saved and (len(share) == quota or type(item[DATA]) is Failure):
                        break
                else:
                    if not lane.is_over:
                        continue
                del filling[number]
            if nbytes > self._memory:
                raise self._too_large(sum(map(len, shares.values())), nbytes)
            if filling:
                yield next(iter(filling.values()))
        return shares

    def _drained(self, epoch: int, shares: dict[int, list[Entry]]) -> Feed:
        """An item's key is its own, so a place stays right if a failure comes or goes."""
        places, items, floors = self._places, [], []
        before = dict(places)
        for number, entries in shares.items():
            saved = places[number].share
            if entries:
                share = Share(len(entries), entries[-1][1][:2], saved.next_key if saved else 0)
                before[number] = places[number]._replace(spot=entries[0][1], share=share)
                items += [item for item, _ in entries]
                floors += [share.next_key] * len(entries)
            places[number] = places[number]._replace(share=None)
        shares.clear()

        def at(key: int) -> Lanes:
            return {number: _with_key(place, epoch, key) for number, place in before.items()}

        draws = np.array([item[DRAW] for item in items], np.uint64)
        keys = (hashed(derive_key(self._flow.seed, "window"), draws) >> np.uint64(11)).astype(
            np.int64
        )
        order = np.argsort(keys, kind="stable")
        order = order[keys[order] >= np.array(floors, np.int64)[order]]
        left = [items[row] for row in order[::-1].tolist()]
        del items  # An item's memory is free again once it has been loaded.
        for key in keys[order].tolist():
            yield left.pop(), (epoch, at, key)

    def _check_size(self, place: LanePlace, entries: list[Entry]) -> None:
        has_failed = any(type(item[DATA]) is Failure for item, _ in entries if place.share)
        if place.share and len(entries) < place.share.size and not has_failed:
            first = self._flow.name(
                self._flow.route(self._number, place).entry(place.spot, None)[0]
            )
            raise StatusError(
                f"The status counted {place.share.size} items from {first} on, and the stream "
                f"now has only {len(entries)} there. The data has changed since."
            )

    def _too_large(self, count: int, nbytes: int) -> Error:
        window = max(self._memory * count // nbytes // 2, 1)
        return Error(
            f"{self._name} has items of {nbytes / count / 1e6:.1f} MB, and shuffling holds "
            f"window={self._stream.window} of them in memory. That is more than a third of what is "
            f"available. Pass tfmpload.Stream(..., window={window}), or yield smaller items, such "
            "as encoded images, and decode them in load()."
        )


def _with_spot(places: Lanes, number: int, spot: Spot) -> Lanes:
    return {**places, number: places[number]._replace(spot=spot)}


def _with_key(place: LanePlace, epoch: int, key: int) -> LanePlace:
    if place.share is None or place.epoch != epoch or key <= place.share.next_key:
        return place
    return place._replace(share=place.share._replace(next_key=key))
