"""What a plan needs from whatever decides an epoch's order."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tfmpload.checks import Settled
from tfmpload.samples.hashing import Indices, permute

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
        return np.asarray

    def fingerprint(self) -> str:
        return "in order"


class Shuffled(Sampler):
    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        return functools.partial(permute, key, length)

    def fingerprint(self) -> str:
        return "shuffled"


@dataclass(frozen=True)
class Order:
    """The arguments that decide which sample comes when, for any kind of source."""

    batch_size: int
    sampler: Any  # A `Sampler`, or for a `SteeredPlan` an `OwnSampler`.
    seed: int
    same_each_epoch: bool = False
    drop_remainder: bool = False
    shard_index: int = 0
    shard_count: int = 1
    is_seed_given: bool = True  # What the user has left open, the processes of a job agree on.
    is_shard_given: bool = True

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.shard_count


AnyOrder = TypeVar("AnyOrder", bound=Order)


def with_every_sample(order: AnyOrder) -> AnyOrder:
    return replace(order, drop_remainder=False, shard_index=0, shard_count=1)
