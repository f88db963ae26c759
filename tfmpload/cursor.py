"""The one record of where the consumer is. Readers report only how many batches they have got."""

from __future__ import annotations

import logging
import threading
import warnings
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tfmpload.batching.bad_samples import BadSample
from tfmpload.batching.group import Group
from tfmpload.errors import SampleError
from tfmpload.order.plan import Plan, Position
from tfmpload.status import Place, Status

logger = logging.getLogger("tfmpload")

_ABANDONED_PASSES_ALLOWED = 1
_MOST_ERRORS = 10_000
_MOST_ERROR_BYTES = 256 << 20
_MOST_EPOCHS = 1000  # No consumer lags so many epochs behind the loader's reader.


class DeliveryCounter(Protocol):
    """Counts the batches that leave their groups outside of Python."""

    def read(self, seek: int) -> int | None:
        """The batches since this seek, if one has been delivered since the last `clear`."""

    def clear(self) -> None: ...

    def restart(self, seek: int) -> None:
        """Ends the passes that were begun before this seek, also in the middle of a group."""


class _Leg:
    """The batches from one seek on. Each is known by how many come between the seek and it."""

    def __init__(self, seek: int, place: Place) -> None:
        self.seek, self.origin, self.plan = seek, place, place.plan
        self.start = 0  # Where the next pass begins.
        self.delivered = 0  # What the status says, unless a `DeliveryCounter` knows better.
        self.read = 0  # Where the latest group ends.
        self.abandoned_passes = 0
        self.bad: dict[int, list[int]] = {}  # By epoch: for each bad sample, its batch.

    def position(self, count: int) -> Position:
        return self.plan.advance(self.origin.position, count)

    def place(self, count: int) -> Place:
        position = self.position(count)
        epoch = self.plan.epoch_of(position)
        earlier = self.origin.bad_samples * (epoch == self.plan.epoch_of(self.origin.position))
        return Place(self.plan, position, earlier + bisect_left(self.bad.get(epoch, ()), count))


class Bookmark:
    """The place of one reader, or of a consumer that the loader's reader runs ahead of.

    It begins where the loader's next pass does.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.leg = cursor.leg
        self.count = self.leg.start

    @property
    def is_current(self) -> bool:
        """False once anything else has set the loader's position."""
        return self.leg is self._cursor.leg

    @property
    def position(self) -> Position:
        return self.leg.position(self.count)

    @property
    def epoch(self) -> int:
        return self.leg.plan.epoch_of(self.position)

    @property
    def batch_idx(self) -> int:
        return self.leg.plan.batch_idx(self.position)

    @property
    def remaining(self) -> int | None:
        """The batches from here to the end of the epoch, if that is known."""
        return self.leg.plan.remaining(self.position)

    def advance(self, batches: int) -> None:
        self.count += batches

    def status(self) -> Status:
        return self._cursor.encode(self.leg.place(self.count))

    def undo_look(self) -> None:
        """`go_back`, after batches that were only looked at. A sampler is asked anew."""
        plan, position, bad_samples = self.leg.place(self.count)
        self.leg, self.count = self._cursor.seek(Place(*plan.unasked(position), bad_samples)), 0

    def go_back(self) -> None:
        """The loader's next pass will start here."""
        self.leg, self.count = self._cursor.seek(self.leg.place(self.count)), 0


class Cursor:
    """Any thread may call it. It loads nothing.

    `on_move` is called after a seek and a rewind, with the number of batches that had been read
    in a group and will now never be delivered.
    """

    def __init__(
        self,
        plan: Plan,
        max_errors: int,
        encode: Callable[[Place], Status],
        on_move: Callable[[int], None],
    ) -> None:
        self.leg = _Leg(0, Place(plan, plan.start))
        self.encode = encode
        self.counter: DeliveryCounter | None = None
        self.bad_samples = 0
        self._errors: OrderedDict[tuple[Any, ...], BadSample] = OrderedDict()
        self._error_bytes = 0
        self._max_errors, self._on_move = max_errors, on_move
        self._lock = threading.RLock()
        self._has_warned = False

    @property
    def errors(self) -> list[SampleError]:
        """The latest ones. A sample that is read again at the same place is listed once."""
        with self._lock:
            return [each.error for each in self._errors.values()]

    def place(self) -> Place:
        with self._lock:
            return self.leg.place(self._delivered())

    @property
    def is_at_start(self) -> bool:
        """Whether the next pass will begin with the batch after the last one delivered."""
        with self._lock:
            return self._delivered() == self.leg.start

    def attach(self, counter: DeliveryCounter) -> None:
        with self._lock:
            counter.restart(self.leg.seek)
            self.counter = counter

    def seek(self, place: Place) -> _Leg:
        with self._lock:
            undelivered = self.leg.read - self._delivered()
            self.leg = leg = _Leg(self.leg.seek + 1, place)
            if self.counter:
                self.counter.restart(leg.seek)
        self._on_move(max(undelivered, 0))
        return leg

    def rewind(self) -> None:
        """A new iterator sets the status back to the start of its pass."""
        with self._lock:
            leg, delivered = self.leg, self._delivered()
            undelivered, leg.delivered, leg.read = leg.read - delivered, leg.start, leg.start
            if self.counter:
                self.counter.clear()
            # A look at the first batch is not what the warning is about.
            leg.abandoned_passes += delivered > leg.start + 1
        self._on_move(max(undelivered, 0))
        if leg.abandoned_passes > _ABANDONED_PASSES_ALLOWED and leg.plan.varies_by_epoch:
            self._warn_of_repeats(leg)

    def hand_over(self, reader: Bookmark, group: Group, *, is_counted: bool) -> bool:
        """Moves the reader past the group. False if a seek has come in between.

        The status moves too, unless the group `is_counted` by the `DeliveryCounter`.
        """
        with self._lock:
            if (leg := reader.leg) is not self.leg:
                return False
            if group.bad_samples:
                self._tolerate(reader, group.bad_samples)
            if self.counter and not is_counted:
                self.counter.clear()
            leg.read = reader.count = reader.count + len(group.shapes)
            if not is_counted:
                leg.delivered = reader.count
            return True

    def end_epoch(self, reader: Bookmark) -> None:
        """The reader has come to an epoch's end, so the next pass starts behind that."""
        with self._lock:
            if reader.count > reader.leg.start:
                reader.leg.start, reader.leg.abandoned_passes = reader.count, 0

    def _delivered(self) -> int:
        counted = self.counter.read(self.leg.seek) if self.counter else None
        return self.leg.delivered if counted is None else counted

    def _tolerate(self, reader: Bookmark, samples: Sequence[BadSample]) -> None:
        leg, batch, epoch = reader.leg, reader.count, reader.epoch
        room = max(self._max_errors - leg.place(batch).bad_samples, 0)
        for sample in samples[:room]:
            self._note(sample)
        if len(samples) > room:
            raise samples[room].too_many(self._max_errors, epoch)
        batches = leg.bad.setdefault(epoch, [])
        # If the batch has been read before, its samples count only once.
        batches[bisect_left(batches, batch) : bisect_left(batches, batch + 1)] = [batch] * len(
            samples
        )
        leg.bad.pop(epoch - _MOST_EPOCHS, None)

    def _note(self, sample: BadSample) -> None:
        if sample.key in self._errors:
            return
        sample.error.__cause__ = None  # It would keep the local variables of `load` for ever.
        self._errors[sample.key] = sample
        self._error_bytes += sample.nbytes
        self.bad_samples += 1
        while len(self._errors) > _MOST_ERRORS or self._error_bytes > _MOST_ERROR_BYTES:
            self._error_bytes -= self._errors.popitem(last=False)[1].nbytes
        logger.warning("Going on without a bad sample: %s", sample.error)

    def _warn_of_repeats(self, leg: _Leg) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if leg.plan.is_endless:
            text = (
                "Each new pass over an endless loader starts where the first did, and so repeats "
                "its samples. Keep one iterator, as one fit with steps_per_epoch does, or call "
                "loader.set_status(loader.get_status()) after each pass."
            )
        else:
            text = (
                f"Epoch {leg.plan.epoch_of(leg.position(leg.start))} keeps being left unfinished, "
                "as by dataset.take(n) or break, so every pass repeats the same samples. For "
                "shorter epochs, use dataset.repeat() with steps_per_epoch, or call skip_epoch() "
                "after each pass."
            )
        warnings.warn(text, stacklevel=4)
