"""What a loader's reader takes its batches from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from tfmpload.chunks.checker import Checker
from tfmpload.chunks.layout import Group
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.executor.executor import GivesUp
from tfmpload.plans.plan import Position
from tfmpload.samples.spec import Spec


class Batcher(Protocol):
    """Workers stack, pad and collate, so for those the prefetcher is the batcher.

    `Pack` has one of its own behind the prefetcher, because a row needs the samples before it.
    """

    checker: Checker

    @property
    def as_sample(self) -> Callable[[Any], Any] | None:
        """If workers load samples in a form of this batcher's, the function that undoes that."""

    @property
    def batch_bytes(self) -> int | None: ...

    def begin_pass(self) -> None:
        """Has the next batch come from the user's code and data as they are now."""

    def take(
        self, plan: Any, position: Position, gives_up: GivesUp, most: int | None = None
    ) -> Group | None:
        """The batch at this position, with those after it that are ready, up to `most` in all."""

    def pass_over(self, plan: Any, position: Position, prepare: Callable[[], object]) -> Position:
        """The position after this batch. If that takes loading it, `prepare` is called first."""

    def behind(self, prefetcher: Prefetcher) -> Batcher:
        """One like this, for another prefetcher."""

    def first_spec(self, plan: Any, position: Position) -> Spec: ...

    def expect(self, spec: Spec, *, is_declared: bool) -> None: ...

    def fill(self) -> tuple[int, int]:
        """The batches that are ready, and the capacity. Any thread may ask."""
