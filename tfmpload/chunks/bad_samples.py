"""What `on_error` makes of the bad samples in one chunk, and the log of those it passed over."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.errors import Error, SampleError
from tfmpload.executor.failure import BadSample, Failure, short_repr
from tfmpload.executor.protocol import ALL_ROWS
from tfmpload.plans.exclusions import Excluded
from tfmpload.plans.plan import Identity, Plan, Span
from tfmpload.script.notices import logger
from tfmpload.sources.columns import is_plain, unwrapped
from tfmpload.system.locks import new_lock

_ALL_BAD = "Every sample of the epoch is bad, so on_error='drop' leaves no batch."

_MOST_STAND_INS = 20
_MOST_ERRORS = 10_000
_MOST_ERROR_BYTES = 256 << 20
_OUT_OF_STEP = (
    "Every sample of this shard's batch is bad, and without that batch it would be a step ahead "
    "of the other shards. Pass on_error='replace'."
)
_UNDECIDED = (
    "As many samples so far are like this one as like the others, so on_error can't tell which "
    "are the bad ones. Pass output_signature, or raise an exception in load() for a bad sample."
)


def no_batch_left(bad: Sequence[BadSample]) -> Error:
    """For an epoch whose every batch has been left out."""
    if bad:
        return bad[0].error.with_note(_ALL_BAD)
    return Error("Every sample of the epoch is excluded, so no batch is left.")


class BadSampleLog:
    """Keeps the latest errors. A sample that is read again at the same place is listed once."""

    def __init__(self) -> None:
        self.count = 0
        self._samples: OrderedDict[tuple[Any, ...], BadSample] = OrderedDict()
        self._bytes = 0
        self._lock = new_lock()

    @property
    def errors(self) -> list[SampleError]:
        with self._lock:
            return [each.error for each in self._samples.values()]

    def note(self, sample: BadSample) -> None:
        with self._lock:
            if sample.key in self._samples:
                return
            sample.error.__cause__ = None  # It would keep the local variables of `load` for ever.
            self._samples[sample.key] = sample
            self._bytes += sample.nbytes
            self.count += 1
            while len(self._samples) > _MOST_ERRORS or self._bytes > _MOST_ERROR_BYTES:
                self._bytes -= self._samples.popitem(last=False)[1].nbytes
        logger.warning("Going on without a bad sample: %s", sample.error)


class Fatal(NamedTuple):
    """The error that a batch raises. The row is negative if it is about the whole batch."""

    row: int
    error: Error


class BadSamples:
    """Its attributes are by the number of the batch. The chunk's lock guards them."""

    def __init__(
        self, source: Any, on_error: str, plan: Plan, span: Span, excluded: Excluded | None = None
    ) -> None:
        self.indices = span.indices  # With the stand-ins.
        self.tolerated: dict[int, dict[int, BadSample]] = {}  # And then by row.
        self.fatal: dict[int, Fatal] = {}
        self.must_keep_one = plan.is_sharded
        self._source, self._on_error, self._plan, self._span = source, on_error, plan, span
        self._excluded = excluded
        self._left_out: dict[int, list[int]] = {}  # The rows that a batch goes without.
        self._tried: dict[int, set[Any]] = {}  # By row.
        self._failures: dict[int, int] = {}  # Also by row.

    def is_as_planned(self, batch: int) -> bool:
        return self.indices is self._span.indices and batch not in self._left_out

    def indices_in(self, batch: int) -> Any:
        """Those of the samples that a finished batch holds."""
        size = self._span.size
        rows = np.arange(batch * size, (batch + 1) * size)
        return self.indices[np.setdiff1d(rows, self._left_out.get(batch, rows[:0]))]

    def exclude(self) -> list[int]:
        """Gives excluded samples their stand-ins. Returns the rows that are not to be loaded."""
        excluded, plan, size = self._excluded, self._plan, self._span.size
        by_batch: dict[int, list[int]] = {}
        assert excluded is not None
        for row in excluded.rows_in(self.indices):
            by_batch.setdefault(row // size, []).append(row)
        keeps_one = self.must_keep_one
        for batch, rows in by_batch.items():
            # Without a row, a shard would be a step ahead of the others.
            filled = rows if excluded.fills_rows else rows[: keeps_one and len(rows) == size]
            lacking = [row for row in filled if not self._take_stand_in(row)]
            if left_out := [*lacking, *rows[len(filled) :]]:
                self._left_out[batch] = left_out
            if lacking and ((keeps_one and not plan.is_endless) or len(lacking) < size):
                text = f"{self.name(lacking[0])} is excluded, and so is all that could take its row"
                remedy = "Use larger batches or on_error='replace', or exclude fewer samples."
                self.give_up(batch, Error(f"{text}. {remedy}"))
        return [row for rows in self._left_out.values() for row in rows]

    def name(self, row: int) -> str:
        if row < 0:
            return f"the batch of samples {short_repr(self._batch_indices(ALL_ROWS - row))}"
        name, index, _ = self._identity(row)
        return name + "".join(f" ({short_repr(item)})" for item in self._item(index))

    def add(self, row: int, failure: Failure, *, is_undecided: bool = False) -> bool:
        """Returns whether the row has got a stand-in, which is now to be loaded.

        `is_undecided` is for a misfit that may just as well be one of the good samples.
        """
        span = self._span
        if row < 0:
            indices = self._batch_indices(ALL_ROWS - row)
            epoch = self._identity((ALL_ROWS - row) * span.size).epoch
            self.give_up(ALL_ROWS - row, failure.to_error(self.name(row), indices, epoch))
            return False
        batch, (name, index, epoch) = row // span.size, self._identity(row)
        error = failure.to_error(name, index, epoch, *self._item(index))
        if self._on_error == "raise" or failure.is_fatal:
            self.give_up(batch, error, row)
            return False
        if is_undecided:
            self.give_up(batch, error.with_note(_UNDECIDED), row)
            return False
        key = self._plan.seed, epoch, span.draw_number(row), index
        tolerated = self.tolerated.setdefault(batch, {})
        tolerated.setdefault(row, BadSample.of(key, error, failure))
        if self._on_error == "replace":
            return self._replace(row, tolerated[row].error)
        (left_out := self._left_out.setdefault(batch, [])).append(row)
        if len(left_out) == span.size and self.must_keep_one:
            error = tolerated[min(tolerated)].error.with_note(_OUT_OF_STEP)
            self.give_up(batch, error, max(tolerated))
        return False

    def has_dropped_all(self, batch: int) -> bool:
        """Whether the batch is left out, because each of its samples is bad or excluded."""
        is_whole = len(self._left_out.get(batch, ())) == self._span.size > 0
        return is_whole and batch not in self.fatal

    def pop_tolerated(self, batch: int) -> list[BadSample]:
        own = [each for _, each in sorted(self.tolerated.pop(batch, {}).items())]
        return [*self._span.unread, *own]

    def give_up(self, batch: int, error: Error, row: int = ALL_ROWS) -> None:
        """Of several bad rows the first is reported, whichever failed first."""
        if batch not in self.fatal or row < self.fatal[batch].row:
            self.fatal[batch] = Fatal(row, error)

    def _replace(self, row: int, first_error: SampleError) -> bool:
        self._failures[row] = failures = self._failures.get(row, 0) + 1
        if failures > _MOST_STAND_INS or not self._take_stand_in(row):
            reason = f"It can't be replaced: the {failures - 1} others that were tried are bad too."
            self.give_up(row // self._span.size, first_error.with_note(reason), row)
            return False
        return True

    def _take_stand_in(self, row: int) -> bool:
        """False, with the row as it was, if there is none left that is not excluded."""
        span, tried = self._span, self._tried.setdefault(row, set())
        excluded, own = self._excluded, self.indices[row : row + 1].copy()
        while True:
            tried.add(own.item(0))
            if (stand_in := self._plan.stand_in(span, row, tried)) is None:
                return False
            own[0] = stand_in
            if excluded is None or self._plan.leaves_blanks or not excluded.rows_in(own):
                break
        if self.indices is span.indices:
            self.indices = span.indices.copy()
        self.indices[row] = stand_in
        return True

    def _identity(self, row: int) -> Identity:
        return self._plan.identify(self.indices.item(row), self._span.epoch)

    def _batch_indices(self, batch: int) -> list[Any]:
        size = self._span.size
        return [self._identity(row).key for row in range(batch * size, (batch + 1) * size)]

    def _item(self, index: Any) -> tuple[Any, ...]:
        """`(source[index],)`, or nothing if that would run the user's code in the parent."""
        if is_plain(source := unwrapped(self._source)):
            with contextlib.suppress(IndexError):  # The source has shrunk, which is told elsewhere.
                return (source[index],)
        return ()
