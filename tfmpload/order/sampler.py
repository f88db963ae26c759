"""What a plan needs from whatever decides an epoch's order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfmpload.checks import Settled
from tfmpload.order.permutation import Indices, permute

EpochOrder = Callable[[Indices], Indices]
OwnOrder = Callable[[int], Iterable[Any]] | Iterable[Any]  # What a user may pass for a sampler.


class Sampler(Settled, ABC):
    """Maps positions in an epoch to indices in the source, as a pure function of a key.

    `length` is always the source's, and `batch_size` the global one, over all shards.
    """

    depends_on_batch_size = False
    is_slow = False  # Whether `epoch_order` takes long enough to be called ahead.

    def check(self, length: int) -> None:
        """Raises ValueError if the sampler doesn't fit a source of this length."""

    def epoch_length(self, length: int, batch_size: int) -> int:
        return length

    @abstractmethod
    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        """The order of the epoch that has this key."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A short text that differs if the order does. Statuses store it: it may never change."""

    def peers(self, index: int, length: int) -> Sequence[int] | Indices:
        """The samples that may stand in for a bad one."""
        return range(length)

    def _remedy(self, name: str) -> str | None:
        return super()._remedy(name) and (
            "For an order that changes during training, pass sampler=function, which takes the "
            "epoch and returns its indices."
        )


class InOrder(Sampler):
    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        return lambda positions: positions

    def fingerprint(self) -> str:
        return "in order"


class Shuffled(Sampler):
    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        return lambda positions: permute(key, length, positions)

    def fingerprint(self) -> str:
        return "shuffled"
