"""The record of one pass over a loader: where it began, who reads it, and how far."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfmpload.cursor.status.fields import Place
from tfmpload.plans.plan import Position
from tfmpload.samples.spec import Shapes


@dataclass(eq=False)
class Consumer:
    """What is known of the loop that reads a pass. tf.data may hold batches on the way there."""

    repeats: bool = False  # It goes on through the epochs.
    taken: int | None = None  # The batches that it has got, if it counts them.
    holder: str | None = None  # The name of a step on the way that holds batches.
    is_training: bool = False  # Even a single batch is then more than a look.
    has_claim: bool = False  # The next iterator that is opened is its own.
    is_open: Callable[[], bool] = lambda: False
    restart: Callable[[], bool] | None = None  # Has its iterator begin anew here, if it can.
    at_once: int = 0  # The batches that it has got last.

    def count(self, batches: int) -> None:
        if self.taken is not None:
            self.taken, self.at_once = self.taken + batches, batches


class ReadBatch(NamedTuple):
    """A batch that the consumer has just got, or is about to get."""

    before: int  # The pass's count.
    shapes: Shapes
    indices_of: Callable[[int], Any]  # As in a `Group`.
    number: int


class Pass:
    """Its counts are of the batches since `origin`. The cursor's lock guards them."""

    def __init__(self, number: int, origin: Place, consumer: Consumer) -> None:
        self.number, self.origin, self.plan, self.consumer = number, origin, origin.plan, consumer
        self.read = 0  # Where the latest group ends.
        self.delivered = 0  # TensorFlow takes batches out of a group one by one.
        self.epoch_end = 0  # The latest that the reader has come to.
        self.given_up = 0  # `read`, when another pass last took over.
        self.bad: dict[int, list[int]] = {}  # By epoch: for each bad sample, its batch's step.
        self.empty: list[int] = []  # For each batch that lost all its samples, the count before it.
        self.before: Pass | None = None  # The latest earlier one that was more than a look.
        self.restarted: tuple[int, Pass] | None = None  # From this count on, it is that one.
        self.evaluated_to: Place | None = None  # By passes that have left this one's place alone.
        self.is_aside = False  # It leaves the loader's place alone.
        # For each group that the consumer may not be done with: the fields of its `ReadBatch`es.
        self.recent: deque[tuple[int, list[Shapes], Any, range]] = deque()
        self._latest = 0, origin.position

    @property
    def consumed(self) -> int:
        taken = self.consumer.taken
        return self.delivered if taken is None else min(taken, self.delivered)

    @property
    def is_untouched(self) -> bool:
        """Whether it has read nothing, and any kind of pass would begin where it does."""
        return not self.read and self.before is None

    @property
    def is_look(self) -> bool:
        """Whether it was left at its first batch, without learning that the epoch ends there."""
        if not self.steps(self.consumed):
            return True
        return self.consumed == 1 and self.epoch_end != 1 and not self.consumer.is_training

    def batches_in(self, start: int, stop: int) -> Iterator[ReadBatch]:
        """The recent ones between these counts."""
        for first, shapes, indices_of, numbers in self.recent:
            for place in range(max(start - first, 0), min(stop - first, len(shapes))):
                yield ReadBatch(first + place, shapes[place], indices_of, numbers[place])

    def steps(self, count: int) -> int:
        """The plan's batches, which include the empty ones."""
        return count + bisect_right(self.empty, count)

    def position(self, count: int) -> Position:
        """A stream forgets positions that lie far back, so the latest is kept here."""
        steps, (known, position) = self.steps(count), self._latest
        if steps < known:
            return self.plan.advance(self.origin.position, steps)
        self._latest = steps, (position := self.plan.advance(position, steps - known))
        return position

    def place(self, count: int) -> Place:
        position = self.position(count)
        epoch = self.plan.epoch_of(position)
        earlier = self.origin.bad_samples * (epoch == self.plan.epoch_of(self.origin.position))
        own = bisect_left(self.bad.get(epoch, ()), self.steps(count))
        return Place(self.plan, position, earlier + own)

    def after_whole_epochs(self) -> Place | None:
        """The end of the last epoch that has been consumed, if any has."""
        plan, position, left = self.plan, self.origin.position, self.steps(self.consumed)
        place = None
        while (remaining := plan.remaining(position)) and remaining <= left:
            position, left = plan.advance(position, remaining), left - remaining
            place = Place(plan, position)
        return place


class Bookmark:
    """A place in a pass: that of its reader, or of a consumer that the reader runs ahead of."""

    def __init__(self, own: Pass, count: int = 0) -> None:
        self.own, self.count = own, count

    @property
    def place(self) -> Place:
        return self.own.place(self.count)

    @property
    def position(self) -> Position:
        return self.own.position(self.count)

    @property
    def epoch(self) -> int:
        return self.own.plan.epoch_of(self.position)

    @property
    def batch_idx(self) -> int:
        return self.own.plan.batch_idx(self.position)

    @property
    def remaining(self) -> int | None:
        """The batches from here to the end of the epoch, if that is known.

        It is too many by those that will yet turn out to have no good sample.
        """
        own, left = self.own, self.own.plan.remaining(self.position)
        if not left or not own.empty:
            return left
        first, end = bisect_right(own.empty, self.count), own.steps(self.count) + left
        return left - sum(at + n < end for n, at in enumerate(own.empty[first:], first))

    def advance(self, batches: int) -> None:
        self.count += batches
        while (restarted := self.own.restarted) and self.count >= restarted[0]:
            self.own, self.count = restarted[1], self.count - restarted[0]
