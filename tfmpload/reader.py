"""Joins the cursor to the prefetcher. `Loader` and the adapters both stand on this."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tfmpload.batching.group import Group
from tfmpload.batching.options import ErrorPolicy, LoadOptions
from tfmpload.batching.prefetch import Prefetcher
from tfmpload.cursor import Bookmark, Cursor
from tfmpload.errors import Error
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.spec import Spec
from tfmpload.script.notices import Notices
from tfmpload.stats import Meter
from tfmpload.status import StatusCodec
from tfmpload.statuses import Statuses
from tfmpload.steering.params import Params
from tfmpload.streams.packing import Packing
from tfmpload.streams.status import FlowCodec


class Reader:
    """Any thread may read. It knows nothing of a plan but the interface of `Plan`."""

    def __init__(
        self,
        plan: Plan,
        prefetcher: Prefetcher | Packing,
        options: LoadOptions,
        policy: ErrorPolicy,
        workers: WorkerOptions,
        codec: StatusCodec | FlowCodec,
    ) -> None:
        self.options, self.policy, self.workers = options, policy, workers
        self.prefetcher, self.params = prefetcher, Params()
        self.statuses = Statuses(codec, self.params, prefetcher.checker)

        def on_move(undelivered: int) -> None:
            # How far a group has run ahead is a matter of timing, and must decide nothing.
            prefetcher.checker.count(-undelivered * plan.batch_size)
            prefetcher.executor.nudge()

        self.cursor = Cursor(plan, policy.max_errors, self.statuses.encode, on_move)
        self.meter, self.notices = Meter(), Notices()
        self._closings = 0

    @property
    def plan(self) -> Plan:
        return self.cursor.leg.plan

    def bookmark(self) -> Bookmark:
        return Bookmark(self.cursor)

    def one_pass(self, mark: Bookmark, most: int | None = None) -> Iterator[Group]:
        """The rest of the mark's epoch. A seek ends it. `most` is as for `read`."""
        closings = self._closings
        self.prefetcher.begin_pass()
        self.take_up_params(mark)
        # After a restore, a look at the first batch may be a look at the epoch's last. So the
        # epoch then ends only when the reader comes back for more.
        may_be_a_look = mark.batch_idx > 0
        while (group := self.read(mark, most, closings)) is not None:
            if group.ends_epoch:
                if not may_be_a_look:
                    self.cursor.end_epoch(mark)
                yield group
                self.cursor.end_epoch(mark)
                return
            yield group
            del group  # Its slot may be needed for the next one.
            may_be_a_look = False

    def take_up_params(self, mark: Bookmark) -> None:
        """For the pass that begins at the mark."""
        self.prefetcher.use_params(self.params.begin_pass(mark.leg.plan, mark.position))

    def read(
        self, mark: Bookmark, most: int | None = None, closings: int | None = None
    ) -> Group | None:
        """The batch at the mark, which moves on. None if a seek has come in between.

        With `most`, so many batches may come at once, and the cursor's counter sees them delivered.
        """
        closings = self._closings if closings is None else closings

        def is_stale() -> bool:
            if closings != self._closings:
                raise Error("The loader was closed while this iterator was open.")
            return not mark.is_current

        with self.meter:
            group = self.prefetcher.take(mark.leg.plan, mark.position, is_stale, most)
        if group is None or not self.cursor.hand_over(mark, group, is_counted=most is not None):
            return None
        self.meter.count(len(group.shapes), group.samples)
        return group

    def start(self, *, loads: bool = True) -> None:
        """Starts the workers, and has them load from where the next pass begins."""
        if self.prefetcher.executor.buffer is None or self.cursor.is_at_start:
            self.prefetcher.start(self.plan, self._ahead_of_a_pass(), loads=loads)

    def close(self) -> None:
        self._closings += 1
        self.prefetcher.close()

    def first_spec(self) -> Spec:
        """The spec of the first batch, which is loaded if it has to be.

        As under Keras, a size is None if it differs in a `PyDataset`'s batch 0 or 1.
        """
        position = self._ahead_of_a_pass()
        spec = self.prefetcher.first_spec(self.plan, position)
        if isinstance(self.prefetcher, Packing) or not self.prefetcher.hooks:
            return spec
        first_index = self.plan.example(position).indices[0]
        for index in range(min(2, len(self.options.source))):
            if index != first_index and (
                other := self.prefetcher.shapes_of(self.plan, position, index)
            ):
                spec = spec.with_shapes(list(map(_common_sizes, spec.shapes, other)))
        return spec

    def _ahead_of_a_pass(self) -> Position:
        """Where the next pass begins. What is loaded for it early has its params."""
        position = self.bookmark().position
        if self.prefetcher.executor.buffer is None or not self.cursor.leg.read:
            self.prefetcher.use_params(self.params.of_next_pass(self.plan, position))
        return position


def _common_sizes(shape: Any, other: Any) -> Any:
    if len(shape) != len(other):
        return shape
    return tuple(size if size == own else None for size, own in zip(shape, other, strict=True))
