"""The worker's side of a stream: it keeps a lane's part open, and sends its items in blocks.

A lane is every so-manyth part of one epoch's order. Each step of it gives an item or a part's end.
"""

from __future__ import annotations

import functools
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfmpload.batching.attempts import pause_before_retry
from tfmpload.executor.failure import Failure, end_forked_child
from tfmpload.executor.protocol import ALL_ROWS, MESSAGE_SECONDS, Task, WorkerContext
from tfmpload.order.items import Item
from tfmpload.order.permutation import derive_key, permute
from tfmpload.script.notices import Notices
from tfmpload.streams.comparing import Likeness
from tfmpload.streams.opening import Opener, StreamCode, Unrepeatable
from tfmpload.streams.part import BEHIND, END, HOW_TO_REPEAT, NEW_BITS, Mark, OpenPart
from tfmpload.streams.replica import Carried

LARGE_BYTES = 1 << 15  # An item of this size goes through shared memory.

_MOST_SENT_BYTES = 1 << 20
_PARTS_AT_ONCE = 4096

Spot = tuple[int, int, "Mark | None"]  # A part's place in the epoch's order, and an item's number.
Entry = tuple[Item, Spot]


class Route(NamedTuple):
    """Which parts a lane reads."""

    seed: int
    source: int | None
    epoch: int
    random_epoch: int  # The one whose order and draws it has.
    parts: int
    lanes: int
    is_shuffled: bool
    carried: Carried
    is_trial: bool = False  # It gives no item, and only a failure if the part is not repeatable.

    def part_at(self, place: int) -> int:
        if not self.is_shuffled:
            return place
        block, place = divmod(place, _PARTS_AT_ONCE)
        return _shuffled_parts(self, block)[place]

    def head(self, place: int) -> Item:
        """The part's item 0, without its number and data."""
        part = self.part_at(place)
        draw = derive_key(self.seed, "part", str(self.source), self.random_epoch, part) >> 2
        return draw, self.source, self.epoch, place % self.lanes, part

    def entry(self, spot: Spot, data: Any) -> Entry:
        draw, *head = self.head(spot[0])
        return (draw + spot[1], *head, spot[1], data), spot

    def next_part(self, spot: Spot) -> Spot:
        return spot[0] + self.lanes, 0, None


@functools.lru_cache(maxsize=16)
def _shuffled_parts(route: Route, block: int) -> list[int]:
    key = derive_key(route.seed, "parts", str(route.source), route.random_epoch)
    places = np.arange(block * _PARTS_AT_ONCE, min((block + 1) * _PARTS_AT_ONCE, route.parts))
    return permute(key, route.parts, places).tolist()  # type: ignore[no-any-return]


class Stored:
    """A large item's pickle in shared memory. In the parent it keeps its slot reserved."""

    def __init__(self, address: Any, start: int, end: int) -> None:
        self.address, self.start, self.end = address, start, end
        self.slot: object = None

    def __len__(self) -> int:
        return self.end - self.start

    def __reduce__(self) -> Any:
        return Stored, (self.address, self.start, self.end)


class Read(NamedTuple):
    """The body of a lane's task, whose rows are its next steps."""

    lane: int  # An id, which no other lane of this process has had.
    living: tuple[int, ...]  # The ids of those that are still wanted.
    route: Route
    spot: Spot
    address: Any  # Of a slot for large items, if the lane has had any.
    most_bytes: int


class Block(NamedTuple):
    entries: list[Entry]
    spot: Spot  # Where the lane goes on.
    nbytes: int
    largest: int
    has_caught_up: bool  # False while it still reads a part again, up to the spot.
    carried: Carried  # For the next epoch, once the lane has been read.


class Readers:
    """The lanes that are open in one worker. One thread at a time has each of them."""

    def __init__(self, streams: dict[int, StreamCode], retries: int) -> None:
        self.streams, self.retries = streams, retries
        self.notices = Notices()
        self._open: dict[int, _Reader] = {}

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Block]]:
        request: Read = task.body
        for lane in list(self._open):
            if lane < max(request.living, default=0) and lane not in request.living:
                self._open.pop(lane, None)
        reader = self._open.pop(request.lane, None)
        if reader is None or reader.spot[:2] != request.spot[:2]:
            reader = _Reader(request, self)
        result = reader.read(task, context)
        if request.route.is_trial and not reader.has_read_a_copy:
            # It may have moved a file or a list that they read, so they go back to their marks.
            for lane, other in list(self._open.items()):
                if other.route.source == request.route.source:
                    self._open.pop(lane, None)
        if reader.spot[0] < request.route.parts:
            self._open[request.lane] = reader
        yield result


class _Reader:
    def __init__(self, request: Read, owner: Readers) -> None:
        self.spot, self.route = request.spot, request.route
        self._code, self._notices = owner.streams[request.route.source or 0], owner.notices
        self._carried, self.has_read_a_copy = request.route.carried, False
        self._retries, self._failures = owner.retries, 0
        self._part: OpenPart | None = None
        self._at: list[Any] = []  # The context, the task and the row of the current step.

    def read(self, task: Task, context: WorkerContext) -> tuple[int, Block]:
        """Stops at the task's last row, and once its time or its room is used up."""
        block, done = _Writer(task.body, context), 0
        deadline = time.monotonic() + MESSAGE_SECONDS
        if self._part is not None:
            self._part.resume()
        while done < len(task.rows) and self.spot[0] < self.route.parts and not block.is_full:
            done += self._step(task, context, task.rows[done], block)
            if time.monotonic() > deadline:
                break
        block.end_if_forked()
        if self._part is not None:
            self._part.pause()
        has_caught_up = done > 0 or not self._is_behind
        sizes = block.nbytes, block.largest
        return done, Block(block.entries, self.spot, *sizes, has_caught_up, self._carried)

    @property
    def _is_behind(self) -> bool:
        return self.spot[1] > (self._part.number if self._part else 0)

    def _step(self, task: Task, context: WorkerContext, row: int, block: _Writer) -> bool:
        """False if it has got no further, as when it reads an item again."""
        place, number, mark = self.spot
        self._at[:] = context, task.id, ALL_ROWS if self._is_behind else row
        context.begin(task.id, self._at[2])
        if (part := self._part) is None:
            self._head = self.route.head(place)
            part = self._part = OpenPart(self._opener(place), self._notices, number, mark)
        try:
            if self.route.is_trial:
                return self._try(part.opener)
            if (item := part.next(context)) is END:
                self._carried = part.opener.carried_on()
        except BaseException as error:
            return self._fail(error, context, block)
        if item is BEHIND:
            return False
        self._failures = 0
        if item is END:
            self._part, self.spot = None, self.route.next_part(self.spot)
            return True
        draw, source, epoch, lane, index = self._head
        own = draw + number, source, epoch, lane, index, number, block.stored(item)
        block.entries.append((own, (place, number, part.mark)))
        self.spot = place, number + 1, part.mark
        return True

    def _opener(self, place: int) -> Opener:
        route, parts, index = self.route, self._code.parts, self.route.part_at(place)

        at = self._at  # Without `self`, which would keep the part open until a collection.

        def head_of(epoch: int) -> Item:
            own = route._replace(random_epoch=epoch, epoch=route.epoch - route.random_epoch + epoch)
            return *own.head(place), None, None

        return Opener(
            self._code,
            lambda: parts[index] if len(parts) == route.parts else index,  # See `Stream.by_shard`.
            (route.seed, route.random_epoch, head_of),
            route.carried,
            lambda: at[0].begin(*at[1:]),
        )

    def _try(self, opener: Opener) -> bool:
        likeness, self.has_read_a_copy = opener.repeats(), opener.replica is not None
        if likeness is Likeness.OTHER_ITEMS:
            raise Unrepeatable(
                "and those after it twice gave other items, so a resume would lose some and "
                f"repeat others. {HOW_TO_REPEAT}"
            )
        if likeness is Likeness.OTHER_BITS:
            self._notices.say(NEW_BITS)
        self._part, self.spot = None, (self.route.parts, 0, None)
        return True

    def _fail(self, error: BaseException, context: WorkerContext, block: _Writer) -> bool:
        failure, self._part = Failure.of(error, context), None
        if isinstance(error, Unrepeatable):
            failure = Failure(str(error), is_fatal=True)
        elif self._failures < self._retries:
            context.rest()
            pause_before_retry(self._failures)
            self._failures += 1
            return False
        block.entries.append(self.route.entry(self.spot, failure))
        self._failures, self.spot = 0, self.route.next_part(self.spot)
        return True


class _Writer:
    """Pickles each item at once, because `read` may go on to change it."""

    def __init__(self, request: Read, context: WorkerContext) -> None:
        self.entries: list[Entry] = []
        self.nbytes = self.largest = 0
        self.is_full = False
        self._request, self._context = request, context
        self._memory = None if request.address is None else context.view(request.address)
        self._used = 0

    def stored(self, item: Any) -> bytes | Stored | Failure:
        try:
            try:
                data = pickle.dumps(item, 5)
            except (pickle.PicklingError, AttributeError):  # Its class is from the script.
                data = cloudpickle.dumps(item, 5)
        except Exception as error:
            failure = Failure.of(error, self._context)
            advice = "Yield data from read(), such as bytes, and not open files or generators."
            return failure._replace(
                summary=f"gave what can't be pickled: that {failure.summary}\n{advice}"
            )
        self.nbytes += len(data)
        result = data if len(data) < LARGE_BYTES else self._shared(data)
        if self.nbytes >= self._request.most_bytes or self.nbytes - self._used > _MOST_SENT_BYTES:
            self.is_full = True
        return result

    def end_if_forked(self) -> None:
        """A child that `read` has forked, and that has come back out of it, must write nothing."""
        if os.getpid() != self._context.pid:
            end_forked_child()

    def _shared(self, data: bytes) -> bytes | Stored:
        self.end_if_forked()
        memory, start, end = self._memory, self._used, self._used + len(data)
        self.largest = max(self.largest, len(data))
        if memory is None or end > len(memory):
            return data
        memory[start:end], self._used = np.frombuffer(data, np.uint8), end
        self.is_full = end + self.largest > len(memory)
        return Stored(self._request.address, start, end)
