"""What a chunk asks of a worker, and what the worker answers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfmpload.chunks.layout import SlotLayout
from tfmpload.executor.failure import Failure
from tfmpload.samples.arrays import Array
from tfmpload.samples.hints import DtypeHints
from tfmpload.samples.spec import Shapes, Spec


class BatchRows(NamedTuple):
    """Those rows of a task that belong to one batch."""

    batch: int
    rows: list[int]
    indices: list[Any]
    draw_offset: int  # Added to a row, it gives the row's draw number.


class Probe(NamedTuple):
    """What a worker is to load again, as a check. See `probe.py`."""

    number: int
    epoch: int
    first_draw: int
    indices: list[Any]
    name: str


class Request(NamedTuple):
    """The body of a task. Rows and batches are counted from the start of the chunk."""

    seed: int
    epoch: int
    size: int  # The rows of each batch.
    first_draw: int  # See `Span`.
    draw_stride: int
    indices: Any  # As in a `Span`, one for each of the task's rows.
    address: Any  # Of the slot, if there is a `layout`.
    layout: SlotLayout | None
    declared: Spec | None  # From `output_signature`.
    hints: DtypeHints
    params: str  # As JSON.
    singly: frozenset[int]  # Batches of which each item is first to be tried alone,
    expected: Spec | None  # and held to these dtypes.
    probe: Probe | None
    is_traced: bool  # For a profile.
    allows_none: bool

    def parts(self, rows: list[int]) -> Iterator[BatchRows]:
        indices, size, start = self.indices.tolist(), self.size, 0
        while start < len(rows):
            batch = rows[start] // size
            stop = bisect_left(rows, (batch + 1) * size, start)
            offset = self.first_draw + batch * (self.draw_stride - size)
            yield BatchRows(batch, rows[start:stop], indices[start:stop], offset)
            start = stop


class Overflow(NamedTuple):
    """Stacked samples of one spec, or a whole batch, that did not go into the slot."""

    spec: Spec
    rows: list[int]
    arrays: list[Array]


class Loaded(NamedTuple):
    """The result for one part. A row that is in no piece or failure is in the slot.

    Where there is nothing else to say, the result is None.
    """

    pieces: Sequence[Overflow] = ()
    failures: Sequence[tuple[int, Failure]] = ()
    texts: Sequence[tuple[int, Array]] = ()  # The slot's leaves that are text, with their numbers.
    shapes: Shapes | None = None  # Of a batch that was made whole, and is in its cells.
    too_large: int = 0  # The bytes of a batch for which there is no room.
    profile: Any = None  # The times of a traced task. See `profile.py`.
