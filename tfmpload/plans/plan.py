"""What the rest of tfmpload needs from whatever decides which samples come next."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfmpload.errors import Error
from tfmpload.executor.failure import ErrorPolicy

# A place between two batches. Only its plan looks inside; others may compare two with `==`.
Position = Any


class Span(NamedTuple):
    """Batches of one size that follow each other in one epoch."""

    position: Position
    epoch: int
    batches: int
    size: int  # The rows of each batch. A shard may get none of an epoch's last.
    indices: Any  # What to ask the source for, row by row: an array of integers, or `Items`.
    first_draw: int  # A row's number decides its random draws.
    draw_stride: int  # From the number of one batch's first row to that of the next batch's.
    ends_epoch: bool
    peers: Sequence[Any] = ()  # For the plan's own `stand_in`.
    unread: Sequence[Any] = ()  # A `BadSample` for each item before it that could not be read.

    def draw_number(self, row: int) -> int:
        batch, place = divmod(row, self.size)
        return self.first_draw + batch * self.draw_stride + place


class Identity(NamedTuple):
    """A sample, as an error tells of it."""

    name: str
    key: Any  # The error's `index`.
    epoch: int


class Positions(ABC):
    """The places between the batches of all epochs. It need not know how many there are."""

    seed: int
    batch_size: int
    start: Position
    steps: int | None = None  # The batches in an epoch.
    has_only_full_batches = False
    is_sharded = False
    is_endless = False  # Whether a pass goes on for ever.
    is_steered = False  # Whether a sampler of the user's own decides the order.
    knows_every_place = True  # If not, the way to a step is found by reading up to it.

    @abstractmethod
    def advance(self, position: Position, batches: int) -> Position:
        """The position after that many more batches. An epoch's end is the next one's start.

        Without a length, it is asked only about batches that have been made.
        """

    @abstractmethod
    def epoch_of(self, position: Position) -> int: ...

    @abstractmethod
    def batch_idx(self, position: Position) -> int:
        """The batches of its epoch that lie before the position."""

    @abstractmethod
    def next_epoch(self, position: Position) -> Position: ...

    @abstractmethod
    def loaded_from(self, position: Position) -> tuple[Plan, Position]:
        """The plan by which workers load the samples from here on, and the place in it."""

    @abstractmethod
    def towards(self, position: Position, step: int, now: int) -> tuple[Positions, Position]:
        """The place of a step, or the nearest before it, in a plan that disturbs no reader of this.

        `position` is a place of the same run, which has delivered the steps before `now`.
        """

    def after_epoch(self, position: Position) -> tuple[Positions, Position]:
        """The start of the next epoch, for a loader that leaves the rest of this one."""
        return self, self.next_epoch(position)

    def is_open_ended(self, position: Position) -> bool:
        """Whether its epoch has turned out to be so long that it may have no end."""
        return False

    def lasting(self, position: Position) -> Position | None:
        """The same place, in a form that is cheap to keep. None if its plan is not."""
        return position

    def expected_steps(self) -> int | None:
        """The loader's `len`, or None if it has none."""
        return None if self.is_endless else self.steps

    def is_midway(self, position: Position) -> bool:
        """Whether some of its epoch lies before it. After a resume, that may be no whole batch."""
        return self.batch_idx(position) > 0

    def is_within_a_batch(self, position: Position) -> bool:
        """Whether it lies after the start of what `loaded_from` gives."""
        return False

    def unasked(self, position: Position) -> tuple[Positions, Position]:
        """The same place, as if the batch there had not been asked for."""
        return self, position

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


class Plan(Positions):
    """Which samples the batch at each position has. Only the consumer asks for that."""

    leaves_blanks = False  # Whether a stand-in is a blank, and no other sample.

    @abstractmethod
    def whole_epoch(self, position: Position, policy: ErrorPolicy) -> tuple[Plan, Position]:
        """For `check`: a plan of its own for all shards and the remainder, and an epoch's start."""

    @abstractmethod
    def span(self, position: Position, most: int) -> Span:
        """The next batches: at least one, and at most so many. An epoch's last comes alone."""

    @abstractmethod
    def stand_in(self, span: Span, row: int, bad: Collection[Any]) -> Any:
        """Another index for the row, but none of the `bad` ones tried there; or else None."""

    def loaded_from(self, position: Position) -> tuple[Plan, Position]:
        return self, position

    def is_known(self, position: Position) -> bool:
        """False while the batch there can't be planned: it may yet be steered, or is being read."""
        return True

    def prepare(self, position: Position) -> None:
        """The consumer is asking for the batch there, so nothing can steer it any more."""

    def identify(self, index: Any, epoch: int) -> Identity:
        return Identity(f"sample {index}", index, epoch)

    def example(self, position: Position) -> Span:
        """One batch with rows, to show what batches are like. It need not be delivered."""
        return self.span(position, 1)

    # The rest is for a plan whose items workers have to read first.

    @property
    def item_bytes(self) -> int:
        """What the items of a batch take in memory, until it has been loaded."""
        return 0

    def attach(self, position: Position, buffer: Any) -> bool:
        """Reads through the executor's buffer from here on. True if its earlier spans are void."""
        return False

    def detach(self) -> None:
        """Lets go of all that it has read."""

    def awaited(self, position: Position) -> Any:
        """The work that has to be done before the batch there is known, or None."""
        return None

    def check_resumable(
        self, position: Position, running: Callable[[], Any], *, anywhere: bool
    ) -> None:
        """Raises if a resume from here, or from `anywhere`, would not find its place.

        `running` is a context manager that gives the executor and its buffer.
        """


def rows_of_shard(rows: int, index: int, count: int) -> tuple[int, int]:
    """Where a shard's part of a global batch starts, and its size."""
    share, extra = divmod(rows, count)
    return index * share + min(index, extra), share + (index < extra)


_EPOCHS_KEPT = 1000


class PositionHistory:
    """The latest positions that follow from one start, and those at which their epochs end.

    The consumer adds to it, and any thread may look.
    """

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._latest: dict[int, At] = {}
        self.ends: dict[int, At] = {}  # By the epoch that has ended there.

    def add(self, position: At, ended_epoch: int | None) -> None:
        self._latest[position.step % self._kept] = position
        if ended_epoch is not None:
            self.ends[ended_epoch] = position
            self.ends.pop(ended_epoch - _EPOCHS_KEPT, None)

    def at(self, step: int) -> At:
        if (found := self._latest.get(step % self._kept)) is not None and found.step == step:
            return found
        for found in reversed(list(self.ends.values())):
            if found.step == step:
                return found
        raise Error(
            f"The place after batch {step} of the stream is not known: it has not been read, or "
            f"lies over {self._kept // 2} batches behind the loader. Use a shorter prefetch()."
        )


@dataclass(frozen=True, eq=False, slots=True)
class At:
    history: PositionHistory
    step: int  # The batches of all epochs before it.
    epoch: int
    batch_idx: int
    inner: Any  # The plan's own.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, At) and self.history is other.history and self.step == other.step

    def followed_by(self, epoch: int, inner: Any, *, ends_epoch: bool) -> At:
        """Notes the position after the next batch."""
        batch_idx = self.batch_idx + 1 if epoch == self.epoch else 0
        after = At(self.history, self.step + 1, epoch, batch_idx, inner)
        self.history.add(after, self.epoch if ends_epoch else None)
        return after


class HistoryPlan(Positions):
    """A plan that can tell only of the batches that have been made."""

    kept: int  # How many positions a history remembers.
    knows_every_place = False

    @abstractmethod
    def copy(self) -> HistoryPlan:
        """One that reads by itself."""

    @abstractmethod
    def epoch_start(self, position: At) -> At | None:
        """None if that depends on the epochs before."""

    def lasting(self, position: At) -> At:
        return self.begin(position.step, position.epoch, position.batch_idx, position.inner)

    def towards(self, position: At, step: int, now: int) -> tuple[Positions, At]:
        """For a step before the position, it takes the run to have skipped nothing."""
        if (ahead := min(step, now) - self.global_step(position)) < 0:
            position = (-ahead <= position.batch_idx and self.epoch_start(position)) or self.start
        else:
            with contextlib.suppress(Error):  # It lies too far back.
                position = self.advance(position, ahead)
        return self.copy(), self.lasting(position)

    def begin(self, step: int, epoch: int, batch_idx: int, inner: Any) -> At:
        """A position that follows from no other."""
        return At(PositionHistory(self.kept), step, epoch, batch_idx, inner)

    def advance(self, position: At, batches: int) -> At:
        return position.history.at(position.step + batches) if batches else position

    def epoch_of(self, position: At) -> int:
        return position.epoch

    def batch_idx(self, position: At) -> int:
        return position.batch_idx

    def global_step(self, position: At) -> int:
        return position.step if self.steps is None else super().global_step(position)

    def remaining(self, position: At) -> int | None:
        end = position.history.ends.get(position.epoch)
        return None if end is None else end.step - position.step

    def distance(self, start: At, end: At) -> int | None:
        return (
            end.step - start.step
            if start.history is end.history and start.step <= end.step
            else None
        )
