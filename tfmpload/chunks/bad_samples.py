"""What `on_error` makes of the bad samples in one chunk, and the log of those it passed over."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from tfmpload.errors import Error, SampleError
from tfmpload.executor.failure import BadSample, Failure, short_repr
from tfmpload.executor.protocol import ALL_ROWS
from tfmpload.plans.plan import Identity, Plan, Span
from tfmpload.script.notices import logger
from tfmpload.sources.columns import is_plain, unwrapped

ALL_BAD = "Every sample of the epoch is bad, so on_error='drop' leaves no batch."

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


class BadSampleLog:
    """Keeps the latest errors. A sample that is read again at the same place is listed once."""

    def __init__(self) -> None:
        self.count = 0
        self._samples: OrderedDict[tuple[Any, ...], BadSample] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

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

    def __init__(self, source: Any, on_error: str, plan: Plan, span: Span) -> None:
        self.indices = span.indices  # With the stand-ins.
        self.tolerated: dict[int, dict[int, BadSample]] = {}  # And then by row.
        self.fatal: dict[int, Fatal] = {}
        self.must_keep_one = plan.is_sharded
        self._source, self._on_error, self._plan, self._span = source, on_error, plan, span
        self._tried: dict[int, set[Any]] = {}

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
        if len(tolerated) == span.size and self.must_keep_one:
            error = tolerated[min(tolerated)].error.with_note(_OUT_OF_STEP)
            self.give_up(batch, error, max(tolerated))
        return False

    def has_dropped_all(self, batch: int) -> bool:
        """Whether the batch is left out, because none of its samples is good."""
        is_whole = len(self.tolerated.get(batch, ())) == self._span.size > 0
        return is_whole and self._on_error == "drop" and batch not in self.fatal

    def pop_tolerated(self, batch: int) -> list[BadSample]:
        own = [each for _, each in sorted(self.tolerated.pop(batch, {}).items())]
        return [*self._span.unread, *own]

    def give_up(self, batch: int, error: Error, row: int = ALL_ROWS) -> None:
        """Of several bad rows the first is reported, whichever failed first."""
        if batch not in self.fatal or row < self.fatal[batch].row:
            self.fatal[batch] = Fatal(row, error)

    def _replace(self, row: int, first_error: SampleError) -> bool:
        span, tried = self._span, self._tried.setdefault(row, set())
        tried.add(self.indices.item(row))
        stand_in = self._plan.stand_in(span, row, tried)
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
