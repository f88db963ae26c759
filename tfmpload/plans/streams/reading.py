"""The worker's side of a stream: it keeps a lane's part open, and sends its items in blocks.

A lane is every so-manyth part of one epoch's order. Each step of it gives an item or a part's end.
"""

from __future__ import annotations

import collections
import io
import os
import pickle
import time
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np

from tfmpload.executor.failure import Failure, end_forked_child, pause_before_retry
from tfmpload.executor.protocol import ALL_ROWS, MESSAGE_SECONDS, Task, WorkerContext
from tfmpload.plans.streams.block import Block, Read, ReadOffset, Segment, Stored
from tfmpload.plans.streams.comparing import Likeness
from tfmpload.plans.streams.opening import Opener, StreamCode, Unrepeatable
from tfmpload.plans.streams.part import BEHIND, END, HOW_TO_REPEAT, NEW_BITS, OpenPart
from tfmpload.samples.items import Item
from tfmpload.script.notices import Notices
from tfmpload.script.walk import Reach, is_importable

LARGE_BYTES = 1 << 15  # An item of this size goes through shared memory.

_MOST_SENT_BYTES = 1 << 20


class OpenLanes:
    """The lanes that are open in one worker. One thread at a time has each of them."""

    def __init__(self, streams: dict[int, StreamCode], retries: int, names: dict[int, str]) -> None:
        self.streams, self.retries, self.names = streams, retries, names
        self.notices = Notices()
        self._open: dict[int, _OpenLane] = {}
        self._oldest: dict[int | None, int] = {}  # By source.

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Block]]:
        request: Read = task.body
        if request.oldest > self._oldest.get(source := request.route.source, 0):
            self._oldest[source] = request.oldest
            self._close(source, request.oldest)
        reader = self._open.pop(request.lane, None)
        if reader is None or reader.offset[:2] != request.offset[:2]:
            reader = _OpenLane(request, self)
        result = reader.read(task, context)
        if request.route.is_trial and not reader.has_read_a_copy:
            # It may have moved a file or a list that they read, so they seek their place again.
            self._close(source, request.lane)
        if reader.offset[0] < request.route.parts:
            self._open[request.lane] = reader
        yield result

    def _close(self, source: int | None, below: int) -> None:
        for lane, reader in list(self._open.items()):
            if reader.route.source == source and lane < below:
                self._open.pop(lane, None)


class _OpenLane:
    def __init__(self, request: Read, owner: OpenLanes) -> None:
        self.offset, self.route = request.offset, request.route
        self._code, self._notices = owner.streams[request.route.source or 0], owner.notices
        self._carried, self.has_read_a_copy = request.route.carried, False
        self._retries, self._failures = owner.retries, 0
        self._part: OpenPart | None = None
        self._pickler = ItemPickler(owner.names)
        self._at: list[Any] = []  # The context, the task and the row of the current step.

    def read(self, task: Task, context: WorkerContext) -> tuple[int, Block]:
        """Stops at the task's last row, and once its time or its room is used up."""
        block, done = _Writer(task.body, context), 0
        if self._part is not None:
            self._part.resume()
        while done < len(task.rows) and self.offset[0] < self.route.parts and block.room > 0:
            done += self._steps(task, context, task.rows[done:], block)
            if time.monotonic() > block.deadline or (task.body.stops_after_part and not self._part):
                break
        block.end_if_forked()
        if self._part is not None:
            self._part.pause()
        state = self.offset, block.largest, done > 0 or not self._is_behind, self._carried
        return done, Block(block.segments, block.stored, *state)

    @property
    def _is_behind(self) -> bool:
        return self.offset[1] > (self._part.number if self._part else 0)

    def _steps(self, task: Task, context: WorkerContext, rows: list[int], block: _Writer) -> int:
        """Reads on in one part. Returns how far it has got: an item that is read again is no step.

        The loop runs for every item, so it looks up nothing that a local variable can hold.
        """
        place, number, seek_point = self.offset
        if (part := self._part) is None:
            self._head = self.route.head(place)
            part = self._part = OpenPart(self._opener(place), self._notices, number, seek_point)
        at, begin, task_id, read, clock = (
            self._at,
            context.begin,
            task.id,
            part.next,
            time.monotonic,
        )
        at[:], dumps, deadline = (context, task_id, None), self._pickler.dumps, block.deadline
        first, data, room, item = number, list[Any](), block.room, BEHIND
        try:
            for row in [ALL_ROWS] if self._is_behind else rows:
                at[2] = row
                begin(task_id, row)
                if self.route.is_trial:
                    self._try(part.opener)
                    return 1
                if (item := read(context)) is BEHIND or item is END:
                    break
                if part.seek_point is not seek_point:
                    block.add(self._head, (place, number, seek_point), data)
                    number, seek_point, data = number + len(data), part.seek_point, []
                try:
                    pickled: Any = dumps(item)
                except Exception as error:
                    block.add(self._head, (place, number, seek_point), data)
                    number, data = number + len(data), [block.unpicklable(error)]
                    break
                if (size := len(pickled)) >= LARGE_BYTES:
                    data.append(block.shared(pickled))
                    break
                data.append(pickled)
                if (room := room - size) <= 0 or clock() > deadline:
                    break
            if item is END:
                self._carried = part.opener.carried_on()
        except BaseException as error:
            count = self._note(block, (place, number, seek_point), data) - first
            return count + self._fail(error, context, block)
        count = self._note(block, (place, number, seek_point), data) - first
        if item is END:
            self._part, self.offset, self._failures = None, self.route.next_part(self.offset), 0
        return count + (item is END)

    def _note(self, block: _Writer, offset: ReadOffset, data: list[Any]) -> int:
        """Returns the number of the item after these."""
        block.add(self._head, offset, data)
        if data:
            self.offset, self._failures = (offset[0], offset[1] + len(data), offset[2]), 0
        return self.offset[1]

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

    def _try(self, opener: Opener) -> None:
        likeness, self.has_read_a_copy = opener.repeats(), opener.replica is not None
        if likeness is Likeness.OTHER_ITEMS:
            raise Unrepeatable(
                "and those after it twice gave other items, so a resume would lose some and "
                f"repeat others. {HOW_TO_REPEAT}"
            )
        if likeness is Likeness.OTHER_BITS:
            self._notices.say(NEW_BITS)
        self._part, self.offset = None, (self.route.parts, 0, None)

    def _fail(self, error: BaseException, context: WorkerContext, block: _Writer) -> int:
        failure, self._part = Failure.of(error, context), None
        if isinstance(error, Unrepeatable):
            failure = Failure(str(error), is_fatal=True)
        elif self._failures < self._retries:
            context.rest()
            pause_before_retry(self._failures)
            self._failures += 1
            return 0
        block.segments.append(self.route.failed_at(self.offset, failure))
        self._failures, self.offset = 0, self.route.next_part(self.offset)
        return 1


class _Writer:
    """Gathers a block. Each item is pickled at once, because `read` may go on to change it."""

    def __init__(self, request: Read, context: WorkerContext) -> None:
        self.segments: list[Segment] = []
        self.stored: list[Stored] = []
        self.largest = self._nbytes = self._used = 0
        self.deadline = time.monotonic() + MESSAGE_SECONDS
        self._request, self._context, self._is_slot_full = request, context, False
        self._memory = None if request.address is None else context.view(request.address)

    @property
    def room(self) -> int:
        """In bytes."""
        most = min(self._request.most_bytes, _MOST_SENT_BYTES + self._used)
        return 0 if self._is_slot_full else most - self._nbytes

    def add(self, head: Item, offset: ReadOffset, data: list[Any]) -> None:
        if data:
            self.segments.append(Segment(head, offset, data, sum(map(len, data))))
            self._nbytes += self.segments[-1].nbytes

    def unpicklable(self, error: Exception) -> Failure:
        failure = Failure.of(error, self._context)
        advice = "Yield data from read(), such as bytes, and not open files or generators."
        return failure._replace(
            summary=f"gave what can't be pickled: that {failure.summary}\n{advice}"
        )

    def end_if_forked(self) -> None:
        """A child that `read` has forked, and that has come back out of it, must write nothing."""
        if os.getpid() != self._context.pid:
            end_forked_child()

    def shared(self, data: bytes) -> bytes | Stored:
        self.end_if_forked()
        memory, start, end = self._memory, self._used, self._used + len(data)
        self.largest = max(self.largest, len(data))
        if memory is None or end > len(memory):
            return data
        memory[start:end], self._used = np.frombuffer(data, np.uint8), end
        self._is_slot_full = end + self.largest > len(memory)
        self.stored.append(Stored(self._request.address, start, end))
        return self.stored[-1]


_by_name = weakref.WeakValueDictionary[str, Any]()


def names_of_code(job: str, parts: Mapping[str, Any]) -> dict[int, str]:
    """Names the classes and functions that pickle can't find, and returns the names by their ids.

    `job` keeps several jobs of one process apart.
    """
    names, uses = dict[int, str](), collections.Counter[str]()
    for value, _, _ in Reach(parts).visits:
        if issubclass(type(value), (type, types.FunctionType)) and not is_importable(value):
            uses[value.__qualname__] += 1
            names[id(value)] = name = f"{job} {value.__qualname__} {uses[value.__qualname__]}"
            _by_name[name] = value
    return names


class ItemPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For one thread."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names, self._file = names, io.BytesIO()
        self._is_needed = False
        super().__init__(self._file, 5)

    def dumps(self, item: Any) -> bytes:
        if not self._is_needed:
            try:
                return pickle.dumps(item, 5)
            except (pickle.PicklingError, AttributeError):
                self._is_needed = True
        self._file.seek(0)
        self._file.truncate()
        try:
            self.dump(item)
        finally:
            self.clear_memo()
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if (name := self._names.get(id(value))) is not None and _by_name.get(name) is value:
            return _named, (name,)
        return super().reducer_override(value)


def _named(name: str) -> Any:
    return _by_name[name]
