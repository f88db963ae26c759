"""Where the consumer is, and where its next pass starts. Pure: it loads nothing."""

from __future__ import annotations

import logging
import threading
import warnings
from dataclasses import dataclass
from typing import Protocol

from tfmpload.errors import SampleError
from tfmpload.order.plan import Plan, Position
from tfmpload.order.sampler import InOrder
from tfmpload.status import Place

logger = logging.getLogger("tfmpload")

_ABANDONED_PASSES_ALLOWED = 1


@dataclass
class Cursor:
    """One reader's own place. A seek makes it stale."""

    plan: Plan
    position: Position
    generation: int
    may_be_a_look: bool = False


class Witness(Protocol):
    """Knows of batches that were handed over outside of Python, one by one out of a group."""

    def latest(self) -> Position | None:
        """The position after the last one, unless it has been forgotten."""

    def forget(self) -> None: ...

    def restart(self, generation: int, epoch: int) -> None:
        """Forgets, and ends the passes of all earlier generations in mid-group."""


class Progress:
    def __init__(self, plan: Plan, max_errors: int) -> None:
        self.generation = 0
        self.errors: dict[Position, SampleError] = {}
        self.witness: Witness | None = None
        self._max_errors = max_errors
        self._lock = threading.RLock()
        self._sought = Place(plan, Position(0, 0))
        self._start = self._position = self._sought.position
        self._bad_offsets: dict[int, set[int]] = {}  # By epoch, since the last seek.
        self._abandoned = 0
        self._has_warned = False

    @property
    def plan(self) -> Plan:
        return self._sought.plan

    @property
    def start(self) -> Position:
        return self._start

    @property
    def position(self) -> Position:
        return (self.witness and self.witness.latest()) or self._position

    def attach(self, witness: Witness) -> None:
        with self._lock:
            witness.restart(self.generation, self._sought.position.epoch)
            self.witness = witness

    def place(self, position: Position | None = None) -> Place:
        """What a status says of the consumer's position, or of one that it has passed."""
        with self._lock:
            position = position or self.position
            return Place(self.plan, position, self._bad_before(position))

    def seek(self, place: Place) -> None:
        with self._lock:
            self.generation += 1
            self._sought = place
            self._start = self._position = place.position
            if self.witness:
                self.witness.restart(self.generation, place.position.epoch)
            self._bad_offsets = {}
            self._abandoned = 0

    def cursor(self) -> Cursor:
        with self._lock:
            return Cursor(self.plan, self._start, self.generation)

    def rewind(self) -> None:
        """A new iterator sets the status back to the start of its pass."""
        with self._lock:
            # A look at the first batch is not what the warning is about.
            was_abandoned = self.position > self.plan.advance(self._start, 1)
            self._position = self._start
            if self.witness:
                self.witness.forget()
            self._abandoned += was_abandoned
        order = self.plan.order
        is_random = not isinstance(order.sampler, InOrder) and not order.same_each_epoch
        if was_abandoned and is_random and self._abandoned == _ABANDONED_PASSES_ALLOWED + 1:
            self._warn_of_repeats()

    def hand_over(
        self, cursor: Cursor, following: Position, errors: dict[int, SampleError], witnessed: bool
    ) -> bool:
        """Moves the cursor, and the status with it. False if a seek has come in between."""
        with self._lock:
            if cursor.generation != self.generation:
                return False
            for offset, error in errors.items():
                self._tolerate(Position(cursor.position.epoch, offset), error)
            cursor.position = following
            if not witnessed:
                self._position = following
                if self.witness:
                    self.witness.forget()
            if not cursor.may_be_a_look:
                self.move_on(cursor)
            cursor.may_be_a_look = False
            return True

    def move_on(self, cursor: Cursor) -> None:
        """If the cursor has read an epoch to its end, the next pass starts behind that."""
        with self._lock:
            if cursor.generation == self.generation and cursor.position.epoch > self._start.epoch:
                self._start, self._abandoned = Position(cursor.position.epoch, 0), 0

    def _tolerate(self, position: Position, error: SampleError) -> None:
        if self._bad_before(position) >= self._max_errors:
            raise error.with_note(
                f"That is more than max_errors={self._max_errors} bad samples in epoch "
                f"{position.epoch}. The earlier ones are in loader.errors."
            )
        self._bad_offsets.setdefault(position.epoch, set()).add(position.offset)
        if position not in self.errors:
            error.__cause__ = None  # It would keep the local variables of `load` for ever.
            self.errors[position] = error
            logger.warning("Going on without a bad sample: %s", error)

    def _bad_before(self, position: Position) -> int:
        _, sought, earlier = self._sought
        since = sum(
            offset < position.offset for offset in self._bad_offsets.get(position.epoch, ())
        )
        return since + (earlier if sought.epoch == position.epoch else 0)

    def _warn_of_repeats(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Epoch {self._start.epoch} keeps being left unfinished, as by dataset.take(n) or "
                "break, so every pass repeats the same samples. For shorter epochs, use "
                "dataset.repeat() with steps_per_epoch, or call skip_epoch() after each pass.",
                stacklevel=4,
            )
