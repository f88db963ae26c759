"""Positions that are only known once their items have been read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tfmpload.errors import Error
from tfmpload.plans.plan import Positions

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
