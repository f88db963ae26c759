"""What the rest of tfmpload needs from whatever decides which samples come next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

# A place between two batches. Only its plan looks inside; others may compare two with `==`.
Position = Any


class Span(NamedTuple):
    """Batches of one size that follow each other in one epoch."""

    position: Position
    epoch: int
    batches: int
    size: int  # The rows of each batch. A shard may get none of an epoch's last.
    indices: NDArray[Any]  # What to ask the source for, row by row: integers, or `items.Item`s.
    first_draw: int  # A row's number decides its random draws.
    draw_stride: int  # From the number of one batch's first row to that of the next batch's.
    ends_epoch: bool
    peers: Sequence[Any] = ()  # For the plan's own `stand_in`.

    def draw_number(self, row: int) -> int:
        batch, place = divmod(row, self.size)
        return self.first_draw + batch * self.draw_stride + place


class Identity(NamedTuple):
    """A sample, as an error tells of it."""

    name: str
    key: Any  # The error's `index`.
    epoch: int


class Plan(ABC):
    """All batches of all epochs, as a function of the position. It need not know its length."""

    seed: int
    batch_size: int
    start: Position
    steps: int | None = None  # The batches in an epoch.
    has_only_full_batches = False
    is_sharded = False
    is_endless = False  # Whether a pass goes on for ever.

    @abstractmethod
    def span(self, position: Position, most: int) -> Span:
        """The next batches: at least one, and at most so many. An epoch's last comes alone."""

    @abstractmethod
    def advance(self, position: Position, batches: int) -> Position:
        """The position after that many more batches. An epoch's end is the next one's start.

        A plan without a length is asked only about batches that `span` has given.
        """

    @abstractmethod
    def epoch_of(self, position: Position) -> int: ...

    @abstractmethod
    def batch_idx(self, position: Position) -> int:
        """The batches of its epoch that lie before the position."""

    @abstractmethod
    def next_epoch(self, position: Position) -> Position: ...

    @abstractmethod
    def stand_in(self, span: Span, row: int, bad: Collection[Any]) -> Any:
        """Another index for the row, but none of the `bad` ones tried there; or else None."""

    def is_known(self, position: Position) -> bool:
        """False while the batch there must not be planned, because the trainer may yet steer it."""
        return True

    def prepare(self, position: Position) -> None:  # noqa: B027
        """The consumer is asking for the batch there, so it is known from now on."""

    def unasked(self, position: Position) -> tuple[Plan, Position]:
        """The same place, as if the batch there had not been asked for."""
        return self, position

    def identify(self, index: Any, epoch: int) -> Identity:
        return Identity(f"sample {index}", index, epoch)

    def global_step(self, position: Position) -> int:
        """The batches of all epochs that lie before the position."""
        return self.epoch_of(position) * (self.steps or 0) + self.batch_idx(position)

    def remaining(self, position: Position) -> int | None:
        """The batches from here to the end of the epoch, if that is known."""
        return None

    def rows_of_every_batch(self) -> int | None:
        """None unless all batches are known to have the same number."""
        return self.batch_size if self.has_only_full_batches else None

    def distance(self, start: Position, end: Position) -> int | None:
        """The batches from one position to the other. None if that is no known way."""
        return 0 if start == end else None

    def example(self, position: Position) -> Span:
        """One batch with rows, to show what batches are like. It need not be delivered."""
        return self.span(position, 1)
