"""What `on_error` makes of the bad samples in one chunk."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from tfmpload.errors import Error, SampleError
from tfmpload.executor.failure import Failure, short_repr
from tfmpload.executor.protocol import ALL_ROWS
from tfmpload.order.plan import Plan, Span
from tfmpload.sources.columns import is_plain

_MOST_STAND_INS = 20
_UNDECIDED = (
    "As many samples so far are like this one as like the others, so on_error can't tell which "
    "are the bad ones. Pass output_signature, or raise an exception in load() for a bad sample."
)


class BadSample(NamedTuple):
    """A sample that was replaced or dropped."""

    key: tuple[int, ...]  # The same whenever this sample is read at this place of this epoch.
    error: SampleError
    nbytes: int  # What the error keeps alive, roughly.


class Fatal(NamedTuple):
    """The error that a batch raises. The row is negative if it is about the whole batch."""

    row: int
    error: Error


class BadSamples:
    """Its attributes are by the number of the batch. The chunk's lock guards them."""

    def __init__(self, source: Any, on_error: str, plan: Plan, span: Span) -> None:
        self.indices = span.indices  # With the stand-ins.
        self.tolerated: dict[int, dict[int, BadSample]] = {}  # And then by row.
        self.fatal: dict[int, Fatal] = {}
        self._source, self._on_error, self._plan, self._span = source, on_error, plan, span
        self._tried: dict[int, set[int]] = {}

    def name(self, row: int) -> str:
        if row < 0:
            return f"the batch of samples {short_repr(self._batch_indices(ALL_ROWS - row))}"
        index = int(self.indices[row])
        return f"sample {index}" + "".join(f" ({short_repr(item)})" for item in self._item(index))

    def add(self, row: int, failure: Failure, *, is_undecided: bool = False) -> bool:
        """Returns whether the row has got a stand-in, which is now to be loaded.

        `is_undecided` is for a misfit that may just as well be one of the good samples.
        """
        span = self._span
        if row < 0:
            indices = self._batch_indices(ALL_ROWS - row)
            self.give_up(ALL_ROWS - row, failure.to_error(self.name(row), indices, span.epoch))
            return False
        batch, index = row // span.size, int(self.indices[row])
        error = failure.to_error(f"sample {index}", index, span.epoch, *self._item(index))
        if self._on_error == "raise" or failure.is_fatal:
            self.give_up(batch, error, row)
            return False
        if is_undecided:
            self.give_up(batch, error.with_note(_UNDECIDED), row)
            return False
        key = self._plan.seed, span.epoch, span.draw_number(row), index
        nbytes = len(failure.item or b"") + len(failure.traceback)
        tolerated = self.tolerated.setdefault(batch, {})
        tolerated.setdefault(row, BadSample(key, error, nbytes))
        if self._on_error == "replace":
            return self._replace(row, tolerated[row].error)
        if len(tolerated) == span.size:
            reason = "Every sample of this batch is bad, so on_error='drop' would leave it empty."
            self.give_up(batch, tolerated[min(tolerated)].error.with_note(reason), max(tolerated))
        return False

    def give_up(self, batch: int, error: Error, row: int = ALL_ROWS) -> None:
        """Of several bad rows the first is reported, whichever failed first."""
        if batch not in self.fatal or row < self.fatal[batch].row:
            self.fatal[batch] = Fatal(row, error)

    def _replace(self, row: int, first_error: SampleError) -> bool:
        span, tried = self._span, self._tried.setdefault(row, set())
        tried.add(int(self.indices[row]))
        stand_in = self._plan.stand_in(span.draw_number(row), int(span.indices[row]), tried)
        if stand_in is None or len(tried) > _MOST_STAND_INS:
            reason = (
                f"It can't be replaced: the {len(tried) - 1} others that were tried are bad too."
            )
            self.give_up(row // span.size, first_error.with_note(reason), row)
            return False
        if self.indices is span.indices:
            self.indices = span.indices.copy()
        self.indices[row] = stand_in
        return True

    def _batch_indices(self, batch: int) -> list[int]:
        size = self._span.size
        return self.indices[batch * size : (batch + 1) * size].tolist()  # type: ignore[no-any-return]

    def _item(self, index: int) -> tuple[Any, ...]:
        """`(source[index],)`, or nothing if that would run the user's code in the parent."""
        if is_plain(self._source):
            with contextlib.suppress(IndexError):  # The source has shrunk, which is told elsewhere.
                return (self._source[index],)
        return ()
