"""A feed gives a source's items in runs, each with the way to the place before any of them.

It is a generator on the consumer's thread. Where a worker has first to read on, it yields the
`PartReader` to wait for.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

from tfmpload.executor.failure import Failure
from tfmpload.plans.streams.config import LazyPlace
from tfmpload.plans.streams.reader import PartReader
from tfmpload.samples.items import Items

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
