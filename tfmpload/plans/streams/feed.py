"""A feed gives a source's items in runs, each with the way to the place before any of them.

A stream's feed joins its lanes part after part, or shuffles them in windows.
It is a generator on the consumer's thread. Where a worker has first to read on, it yields the
`PartReader` to wait for.
"""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tfmpload.errors import Error, StatusError
from tfmpload.executor import resources
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.plans.streams.block import ReadOffset, Segment, items_of
from tfmpload.plans.streams.config import LanePlace, Lanes, LazyPlace, Share, StreamConfig, known
from tfmpload.plans.streams.reader import PartReader
from tfmpload.plans.streams.stream import Stream
from tfmpload.samples.hashing import Indices, derive_key, hashed
from tfmpload.samples.items import DRAW, Items

MOST_IN_RUN = 2048
MOST_BYTES_IN_RUN = 4 << 20  # A batch keeps all of its runs alive.

Value = TypeVar("Value")


class ItemRun(NamedTuple):
    """A run without items ends an epoch, and an item that could not be read comes alone."""

    items: Items
    place_at: Callable[[int], LazyPlace]  # It must not keep the items alive.
    offset: int = 0  # What `place_at` takes for the first item.

    @classmethod
    def at(cls, place: LazyPlace, items: Items | None = None) -> ItemRun:
        return cls(Items.empty() if items is None else items, lambda _: place)

    @property
    def failure(self) -> Failure | None:
        data = self.items.data
        return data[0] if len(data) == 1 and type(data[0]) is Failure else None

    @property
    def place(self) -> LazyPlace:
        return self.place_at(self.offset)

    def after(self, count: int) -> ItemRun:
        return ItemRun(self.items[count:], self.place_at, self.offset + count)


Feed = Generator[ItemRun | PartReader, None, None]


class Backlog:
    """Runs that have left a feed, and whose items are taken from the front."""

    def __init__(self) -> None:
        self.runs: deque[ItemRun] = deque()
        self.count = 0

    def add(self, run: ItemRun) -> None:
        self.runs.append(run)
        self.count += len(run.items)

    def first(self, count: int) -> Items:
        pieces = []
        for run in self.runs:
            if count <= 0:
                break
            pieces.append(run.items[:count])
            count -= len(run.items)
        return Items.joined(pieces)

    def drop(self, count: int) -> None:
        self.count -= count
        while count and count >= len(self.runs[0].items):
            count -= len(self.runs.popleft().items)
        if count:
            self.runs[0] = self.runs[0].after(count)

    def places(self, count: int) -> Callable[[int], LazyPlace]:
        """Gives the place before any of the first `count` items, also once those have gone."""
        starts, start = [], 0
        for run in self.runs:
            if start >= count:
                break
            starts.append((start, run.place_at, run.offset))
            start += len(run.items)

        def place_at(row: int) -> LazyPlace:
            first, own, offset = next(each for each in reversed(starts) if each[0] <= row)
            return own(offset + row - first)

        return place_at


class LaneHistory(Generic[Value]):
    """A dict of which a snapshot costs the same however large it is."""

    def __init__(self, values: dict[int, Value]) -> None:
        self.now = dict(values)
        self._base, self._log = dict(values), list[tuple[int, Value]]()

    def set(self, key: int, value: Value) -> None:
        self.now[key] = value
        if len(self._log) < len(self.now):
            self._log.append((key, value))
        else:
            self._base, self._log = dict(self.now), []

    def snapshot(self) -> Callable[[], dict[int, Value]]:
        base, log, count = self._base, self._log, len(self._log)
        return lambda: base | dict(itertools.islice(log, count))


_READ_AHEAD_BYTES = 128 << 20
_FEWEST_READ_AHEAD = 256
_MOST_READ_AHEAD = 4096
_EMPTY_EPOCHS_OF_A_HOST = 1000  # Shuffling may deal it only empty parts for a while.

_Start = tuple[
    int, Callable[[], Lanes], int, ReadOffset
]  # A segment's row, lanes, lane and first offset.


class StreamFeed:
    """One stream's items on this host, epoch after epoch. It runs on the consumer's thread."""

    def __init__(
        self, config: StreamConfig, source: int, buffer: Buffer, is_fatal: Callable[[Failure], bool]
    ) -> None:
        self._config, self._buffer, self._is_fatal = config, buffer, is_fatal
        self._stream: Stream = config.sources[source]
        self._number, self._lanes = source, config.lanes(self._stream)
        self._name = f"Source {source} of the Mix" if config.is_mix else "The stream"
        self._places = LaneHistory[LanePlace]({})
        self._open: dict[int, PartReader] = {}  # The lanes that have not finished the epoch.
        self._has_items = False  # In this epoch.

    def runs(self, start: Lanes) -> Feed:
        config, self._places, empty_epochs = self._config, LaneHistory(start), 0
        is_shared, places = config.shard_count > config.hosts_of_a_batch, self._places.now
        while True:
            epoch = min(place.epoch for place in places.values())
            begun = config.start_of_source(self._stream, epoch)
            self._has_items = any(place[:3] != begun[lane][:3] for lane, place in places.items())
            try:
                self._open_lanes(epoch)
                yield from (self._shuffled if config.is_shuffled else self._in_order)(epoch)
            finally:
                for lane in self._open.values():
                    self._buffer.unpin(lane)
            empty_epochs = 0 if self._has_items else empty_epochs + 1
            if empty_epochs > _EMPTY_EPOCHS_OF_A_HOST * (is_shared and config.is_shuffled):
                whose = "this shard's" if is_shared else "its"
                raise Error(
                    f"{self._name} is empty: read() gives no item for any of {whose} parts."
                )
            yield ItemRun.at(known(dict(places), epoch + 1))

    def _open_lanes(self, epoch: int) -> None:
        config, stream, oldest = self._config, self._stream, None
        items = min(max(stream.window // self._lanes, _FEWEST_READ_AHEAD), _MOST_READ_AHEAD)
        room = items, _READ_AHEAD_BYTES // (self._lanes * len(config.streams))
        self._open = {}
        for number, place in self._places.now.items():
            if place.epoch == epoch:
                route = config.route(self._number, place)
                lane = PartReader(self._buffer, route, place.offset, room, config.name, oldest)
                self._open[number], oldest = lane, lane.oldest
                if not stream.is_read_in_caller:
                    self._buffer.pin(lane)

    def _peek(self, number: int) -> Generator[PartReader, None, Segment | None]:
        """Waits for the lane's next segment. If it has none, the lane moves to the next epoch."""
        lane = self._open[number]
        while not lane.has_segment():
            if lane.is_over:
                self._buffer.unpin(self._open.pop(number))
                start = LanePlace(lane.route.epoch + 1, (number, 0, None), None, lane.carried)
                self._places.set(number, start)
                return None
            yield lane
        return lane.segments[0]

    def _in_order(self, epoch: int) -> Feed:
        places, held = self._places, _Held(epoch)
        order = sorted((places.now[number].offset[0], number) for number in self._open)
        while order:
            part, number = order[0]
            if not self._open[number].has_segment() and not self._open[number].is_over:
                yield from held.release()
            if (segment := (yield from self._peek(number))) is None:
                heapq.heappop(order)
            elif segment.offset[0] != part:
                places.set(number, places.now[number]._replace(offset=segment.offset))
                heapq.heapreplace(order, (segment.offset[0], number))
            else:
                is_failure = segment.failure is not None
                self._has_items |= not is_failure
                yield from held.release() if is_failure else ()
                held.add(self._open[number].segments.popleft(), number, places.snapshot())
                yield from held.release() if is_failure or held.is_full else ()
        yield from held.release()

    def _shuffled(self, epoch: int) -> Feed:
        places = self._places
        while True:
            for number in list(self._open):
                saved = places.now[number]
                if (segment := (yield from self._peek(number))) is None:
                    self._check_size(saved, [])
                elif not saved.share:
                    places.set(number, saved._replace(offset=segment.offset))
            if not self._open:
                return
            shares = yield from self._gathered()
            for number, segments in shares.items():
                for segment in segments:
                    if (failure := segment.failure) is None:
                        self._has_items = True
                    elif self._is_fatal(failure):
                        yield ItemRun.at(known(dict(places.now), epoch), items_of([segment]))
                self._check_size(places.now[number], segments)
            segment, segments = None, []  # An item's memory is free again once it has been loaded.
            yield from self._drained(epoch, shares)

    def _gathered(self) -> Generator[PartReader, None, dict[int, list[Segment]]]:
        """The next window, lane by lane. A share ends early at a failure, which ends its part."""
        stream, places = self._stream, self._places.now
        # The other hosts' lanes count, so that a window doesn't grow with the number of hosts.
        lanes = len(self._open) + self._lanes - len(places)
        quota, count, nbytes = max(stream.window // lanes, 1), 0, 0
        shares: dict[int, list[Segment]] = {}
        for number, lane in self._open.items():
            share, saved, room = shares.setdefault(number, []), places[number].share, quota
            while room:
                while not lane.has_segment() and not lane.is_over:
                    yield lane
                if not lane.segments:
                    break
                if saved and (room := _room_up_to(saved.last, lane.segments[0])) <= 0:
                    break
                share.append(segment := lane.take(room))
                if not saved:
                    room = 0 if segment.failure else room - len(segment.data)
                count, nbytes = count + len(segment.data), nbytes + segment.nbytes
                if nbytes > MOST_BYTES_IN_RUN and nbytes > self._memory:
                    raise self._too_large(count, nbytes)
        return shares

    def _drained(self, epoch: int, shares: dict[int, list[Segment]]) -> Feed:
        """An item's key is its own, so a place stays right if a failure comes or goes."""
        places, floors, sizes = self._places, [], []
        before = dict(places.now)
        for number in shares:
            saved, size = before[number], sum([len(each.data) for each in shares[number]])
            if size:
                floors.append(saved.share.next_key if saved.share else 0)
                sizes.append(size)
                share = Share(size, shares[number][-1].last, floors[-1])
                before[number] = saved._replace(offset=shares[number][0].offset, share=share)
            places.set(number, saved._replace(share=None))
        segments = list(itertools.chain.from_iterable(shares.values()))
        items, nbytes = items_of(segments), sum([each.nbytes for each in segments])
        has_failed = np.repeat([bool(s.failure) for s in segments], [len(s.data) for s in segments])
        shares.clear()
        del segments
        bits = hashed(derive_key(self._config.seed, "window"), items.table[:, DRAW])
        keys = (bits >> np.uint64(11)).astype(np.int64)
        order = np.argsort(keys, kind="stable")
        order = order[keys[order] >= np.repeat(floors, sizes)[order]]
        length = min(max(MOST_BYTES_IN_RUN * len(items) // max(nbytes, 1), 1), MOST_IN_RUN)
        failed = np.flatnonzero(has_failed[order]).tolist()
        cuts = sorted(
            {*range(0, len(order), length), len(order), *failed, *[f + 1 for f in failed]}
        )
        runs = [(items[order[a:b]], keys[order[a:b]]) for a, b in itertools.pairwise(cuts)][::-1]
        del items
        at = functools.partial(_with_key, before, epoch)
        while runs:
            place_at = functools.partial(_place_of_key, epoch, at, runs[-1][1])
            yield ItemRun(runs.pop()[0], place_at)

    @functools.cached_property
    def _memory(self) -> int:
        return resources.available_memory() // 3

    def _check_size(self, place: LanePlace, segments: list[Segment]) -> None:
        count = sum([len(each.data) for each in segments])
        if place.share and count < place.share.size and not any(s.failure for s in segments):
            first = self._config.name(self._config.route(self._number, place).item_at(place.offset))
            raise StatusError(
                f"The status counted {place.share.size} items from {first} on, and the stream "
                f"now has only {count} there. The data has changed since."
            )

    def _too_large(self, count: int, nbytes: int) -> Error:
        window = max(self._memory * count // nbytes // 2, 1)
        return Error(
            f"{self._name} has items of {nbytes / count / 1e6:.1f} MB, and shuffling holds "
            f"window={self._stream.window} of them in memory. That is more than a third of what is "
            f"available. Pass tfmpload.Stream(..., window={window}), or yield smaller items, such "
            "as encoded images, and decode them in load()."
        )


class _Held:
    """Segments that follow each other in an unshuffled stream, and will leave as one run."""

    def __init__(self, epoch: int) -> None:
        self._epoch, self._count, self._nbytes = epoch, 0, 0
        self._segments: list[Segment] = []
        self._starts: list[_Start] = []

    @property
    def is_full(self) -> bool:
        return self._count >= MOST_IN_RUN or self._nbytes >= MOST_BYTES_IN_RUN

    def add(self, segment: Segment, lane: int, places: Callable[[], Lanes]) -> None:
        self._segments.append(segment)
        self._starts.append((self._count, places, lane, segment.offset))
        self._count, self._nbytes = self._count + len(segment.data), self._nbytes + segment.nbytes

    def release(self) -> list[ItemRun]:
        if not self._segments:
            return []
        run = ItemRun(
            items_of(self._segments), functools.partial(_place_of_row, self._epoch, self._starts)
        )
        self._segments, self._starts, self._count, self._nbytes = [], [], 0, 0
        return [run]


def _room_up_to(last: tuple[int, int], segment: Segment) -> int:
    """How many of its items belong to a share that ends at this offset."""
    place, first, _ = segment.offset
    return len(segment.data) * (place < last[0]) if place != last[0] else last[1] + 1 - first


def _place_of_row(epoch: int, starts: list[_Start], row: int) -> LazyPlace:
    found = starts[bisect.bisect_right(starts, row, key=lambda start: start[0]) - 1]
    first_row, snapshot, lane, (place, first, seek_point) = found
    return (
        epoch,
        functools.partial(_with_spot, snapshot, lane),
        (place, first + row - first_row, seek_point),
    )


def _with_spot(snapshot: Callable[[], Lanes], lane: int, offset: ReadOffset) -> Lanes:
    places = snapshot()
    return places | {lane: places[lane]._replace(offset=offset)}


def _place_of_key(epoch: int, at: Callable[[int], Any], keys: Indices, row: int) -> LazyPlace:
    return epoch, at, int(keys[row])


def _with_key(places: Lanes, epoch: int, key: int) -> Lanes:
    def moved(place: LanePlace) -> LanePlace:
        if place.share is None or place.epoch != epoch or key <= place.share.next_key:
            return place
        return place._replace(share=place.share._replace(next_key=key))

    return {number: moved(place) for number, place in places.items()}
