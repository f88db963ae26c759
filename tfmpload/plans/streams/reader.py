"""The parent's side of a lane: the items that a worker has read ahead."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

from tfmpload.executor.buffer import Allocate, Buffer, Work, task_ids
from tfmpload.executor.failure import Failure
from tfmpload.executor.protocol import ALL_ROWS, Slot, Task
from tfmpload.plans.streams.block import Block, LaneParts, Read, ReadOffset, Segment
from tfmpload.samples.items import Item

_SMALLEST_SLOT = 4 << 20
_SMALL_BLOCK_BYTES = 1 << 19
_ITEM_OVERHEAD = 50

_ids = itertools.count()


class PartReader(Work):
    """Work without end, one task at a time. Its rows are the next steps, so a crash has its item.

    The dispatcher adds what has been read, and the consumer takes that over all at once, both
    under the buffer's lock. `segments` is the consumer's alone. Each side holds up to `room`: so
    many items, or so many bytes. `oldest` is the id of the first lane that was opened with it.
    """

    is_pinned = True

    def __init__(
        self,
        buffer: Buffer,
        route: LaneParts,
        offset: ReadOffset,
        room: tuple[int, int],
        name: Callable[[Item], str],
        oldest: int | None,
    ) -> None:
        super().__init__(1)
        self.id, self.route = next(_ids), route
        self.carried = route.carried  # For the next epoch, once it is over.
        self.oldest = self.id if oldest is None else oldest
        self.segments: deque[Segment] = deque()
        self._buffer, self._spot, self._room, self._name = buffer, offset, room, name
        self._read: list[Segment] = []
        self._read_items = self._read_bytes = self._largest = 0
        self._row = 0  # That of the next step. Rows are counted on only while one has crashed.
        self._slot: Slot | None = None
        self._is_running = False
        self._update()

    def has_segment(self) -> bool:
        """Whether `segments` has one, after taking over what has been read."""
        if not self.segments and self._read:
            with self._buffer.lock:
                self.segments, self._read = deque(self._read), []
                self._read_items = self._read_bytes = 0
                self._update()
                self._buffer.offer()
        return bool(self.segments)

    def take(self, most: int) -> Segment:
        """The first segment, or so many items of it."""
        if most >= len(self.segments[0].data):
            return self.segments.popleft()
        front, self.segments[0] = self.segments[0].split(most)
        return front

    @property
    def is_over(self) -> bool:
        with self._buffer.lock:
            return self._is_read and not self._read and not self.segments

    @property
    def is_ready(self) -> bool:
        return bool(self._read) or self._is_read

    @property
    def nbytes(self) -> int:
        return self._read_bytes

    @property
    def can_move(self) -> bool:  # type: ignore[override]
        return self._spot[1] == 0

    @property
    def needs_idle_worker(self) -> bool:
        return bool(self.crashed)

    def name(self, row: int) -> str:
        return f"{self._name(self.route.item_at(self._spot))} or a later one"

    def claim(self, most: int, allocate: Allocate) -> Task:
        """Stops short of a step that has crashed, which then gets a task of its own."""
        steps = self._room[0] - self._read_items
        if crashed := [row for row in self.crashed if row >= self._row]:
            steps = min(steps, max(min(crashed) - self._row, 1))
        self._is_running, self.waiting = True, []
        return self.task_for(cast("list[int]", range(self._row, self._row + steps)), allocate)

    def task_for(self, rows: list[int], allocate: Allocate) -> Task:
        nbytes = max(_SMALLEST_SLOT, 1 << (2 * self._largest).bit_length())
        slot = allocate(nbytes) if self._largest else None
        # In the caller, a slot is no memory that the workers which load could see.
        self._slot = slot = slot if slot and slot.address is not slot.memory else None
        room = self._room[1] - self._read_bytes
        ids, address = (self.id, self.oldest), slot and slot.address
        request = Read(*ids, self.route, self._spot, address, room, self.is_crowded)
        return Task(next(task_ids), rows, request, in_place=True, alone=bool(self.crashed))

    def accept(self, rows: list[int], result: Block) -> None:
        for stored in result.stored:
            stored.slot = self._slot
        for segment in result.segments:
            self._read_items += len(segment.data)
            self._read_bytes += segment.nbytes
        self._read += result.segments
        if len(rows) >= self._room[0] // 2:
            self._widen(sum([each.nbytes for each in result.segments]) // len(rows))
        self.carried = result.carried
        self._spot, self._largest = result.offset, max(result.largest, self._largest * 7 // 8)
        self._row += len(rows)
        for row in list(self.crashed):
            if row < self._row if row >= 0 else result.has_caught_up:
                self.reset_crashes(row)
        self._row *= bool(self.crashed)

    def requeue(self, rows: Iterable[int]) -> None:
        """The task is over, with or without a result."""
        self._is_running = False
        self._update()

    def fail(self, row: int, failure: Failure) -> None:
        self._read.append(self.route.failed_at(self._spot, failure))
        self._spot, self._row = self.route.next_part(self._spot), 0
        for each in list(self.crashed):
            self.reset_crashes(each)
        self._update()

    def companions(self, row: int) -> Any:
        """While it reads a part again, it is at none of the task's rows, and so at any."""
        return range(self._row, self._row + 1) if row == ALL_ROWS else range(row, row + 1)

    @property
    def _is_read(self) -> bool:
        return self._spot[0] >= self.route.parts

    def _widen(self, item_bytes: int) -> None:
        """Items that are small and quick come in larger blocks, as each message has its cost."""
        most = min(_SMALL_BLOCK_BYTES, self._room[1]) // (item_bytes + _ITEM_OVERHEAD)
        self._room = max(self._room[0], min(2 * self._room[0], most)), self._room[1]

    def _update(self) -> None:
        has_room = 2 * self._read_items < self._room[0] and 2 * self._read_bytes < self._room[1]
        self.waiting = (
            [self._row] if has_room and not self._is_running and not self._is_read else []
        )
