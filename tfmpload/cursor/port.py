"""All that an adapter for a framework may ask of a `Loader`, beyond its public members."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tfmpload.chunks.layout import Group
from tfmpload.chunks.profile import Profile
from tfmpload.cursor.cursor import Cursor
from tfmpload.cursor.params import Params
from tfmpload.cursor.passes import Bookmark
from tfmpload.cursor.pipeline import Pipeline
from tfmpload.cursor.status.fields import Status
from tfmpload.plans.exclusions import Excluded
from tfmpload.plans.plan import Positions
from tfmpload.samples.spec import Spec
from tfmpload.sources.hooks import EpochHooks


class Delivery(NamedTuple):
    """A group, and what a `DeliveryCounter` is to report for its batches."""

    group: Group
    number: int  # Of its pass.
    end: int  # The count after the group's last batch.
    is_open: Callable[[], bool]  # False once a seek has ended the pass.


class Port:
    """`loader.port_of` gives it. It doesn't keep the loader alive, and so neither its workers."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._checker = pipeline, pipeline.batcher.checker

    @property
    def pipeline(self) -> Pipeline:
        """For giving the loader another shard."""
        return self._pipeline

    @property
    def spec(self) -> Spec | None:
        """What every batch is held to. A shape or a size of None allows any."""
        return self._checker.expected

    @property
    def first_spec(self) -> Spec | None:
        """That of the first batch, once there has been one."""
        return self._checker.first

    @property
    def profile(self) -> Profile:
        return self._pipeline.prefetcher.profile

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def steps(self) -> float | None:
        """The batches in a pass: infinity if it has no end, and None if that is not known."""
        return math.inf if self._plan.is_endless else self._plan.steps

    @property
    def likely_steps(self) -> int | None:
        """The same by the `len` of an iterable, which may be an estimate. No pass is cut to it."""
        return None if self._plan.is_steered else self._plan.expected_steps()

    @property
    def is_sharded(self) -> bool:
        return self._plan.is_sharded

    @property
    def on_error(self) -> str:
        return self._pipeline.policy.on_error

    @property
    def excluded(self) -> Excluded | None:
        """It is another object after each change."""
        return self._pipeline.exclusions.current

    def take_back_excluded(self, restart: Callable[[], bool]) -> None:
        """After a change of `excluded`. `restart` opens the consumer's iterator anew, if it can."""
        if self._pipeline.is_read_ahead() and not restart():
            self._pipeline.warn_of_held_samples()

    def keep_batches_full(self) -> None:
        """From now on, a stand-in takes the row of an excluded sample."""
        self._pipeline.exclusions.fill_rows()

    @property
    def may_have_no_rows(self) -> bool:
        return self.is_sharded or not self._pipeline.options.is_rowwise

    @property
    def hooks(self) -> EpochHooks | None:
        return self._pipeline.prefetcher.hooks

    @property
    def cursor(self) -> Cursor:
        return self._pipeline.cursor

    @property
    def borrows_generators(self) -> bool:
        """Whether the user's code runs in this process, on its global generators."""
        return self._pipeline.prefetcher.executor.borrows_generators

    @property
    def is_steered(self) -> bool:
        """Whether a sampler of the user's own decides the order."""
        return self._plan.is_steered

    @property
    def parts(self) -> dict[str, object]:
        """The user's code and data, by the names of their arguments."""
        return self._pipeline.options.parts

    @property
    def params(self) -> Params:
        return self._pipeline.params

    def say(self, text: str) -> None:
        """Logs a warning, once for this loader."""
        self._pipeline.notices.say(text)

    @property
    def batch_bytes(self) -> int | None:
        """Of a usual batch, if that can be told from the spec or from the first batch."""
        if (spec := self.spec) is not None and self._pipeline.options.is_rowwise:
            shapes = [shape[1:] if shape else (None,) for shape in spec.shapes]
            if not any(None in shape for shape in shapes):
                return spec.with_shapes(shapes).nbytes(self._plan.batch_size)
        return self._pipeline.batcher.batch_bytes

    def likely_spec(self, *, looks_ahead: bool = False) -> Spec:
        """The declared spec, or else the first batch's without its number of rows.

        With `looks_ahead`, a size is also None if it differs in the next few batches.
        """
        if self._checker.declared is not None and self.spec is not None:
            return self.spec
        first, rows = self._pipeline.first_spec(looks_ahead=looks_ahead), self._plan.batch_size
        is_static = (
            self._plan.has_only_full_batches and not self._pipeline.options.items_are_batches
        )
        shapes = [
            shape and (rows if is_static and shape[0] == rows else None, *shape[1:])
            for shape in first.shapes
        ]
        return first.with_shapes(shapes)

    def infer_spec(self, *, looks_ahead: bool = False) -> Spec:
        """Holds every batch to the `likely_spec`."""
        spec = self.likely_spec(looks_ahead=looks_ahead)
        if self._checker.declared is None:
            self._pipeline.batcher.expect(spec, is_declared=False)
        return spec

    def declare_spec(self, spec: Spec) -> None:
        """Holds every batch to the user's own signature."""
        rows = (
            None if self._pipeline.policy.on_error == "drop" else self._plan.rows_of_every_batch()
        )
        for shape in spec.shapes if self._pipeline.options.is_rowwise else ():
            if shape is not None and shape[:1] not in ((None,), (rows,)):
                raise ValueError(
                    f"output_signature has the shape {shape}. It describes batches, so each shape "
                    "starts with None, or with batch_size if drop_remainder=True."
                )
        if not self._pipeline.options.items_are_batches and any(
            shape and shape[0] == rows and rows is not None for shape in spec.shapes
        ):
            self.keep_batches_full()
        self._pipeline.batcher.expect(spec, is_declared=True)

    def follow_caller(self) -> None:
        """Has the loading code get this thread's per-thread values, whichever thread reads."""
        self._pipeline.prefetcher.executor.script_thread.follow_caller()

    def start_workers(self) -> None:
        """They load nothing yet, because a restore may follow."""
        self._pipeline.start(loads=False)

    def status_at(self, mark: Bookmark) -> Status:
        return self._pipeline.status_at(mark.place)

    def check_resumable(self, mark: Bookmark) -> None:
        """Raises if a status at some step from here on would be refused."""
        self._pipeline.check_resumable(mark.place, anywhere=True)

    def batches(self) -> Iterator[Any]:
        """One epoch of the current pass."""
        return self._pipeline.batches()

    def deliveries(self, most: int) -> Iterator[Delivery]:
        """The same, in groups of up to so many batches. The status moves as the counter says."""
        if (mark := self.cursor.begin_epoch()) is not None:
            is_open = functools.partial(self.cursor.is_open, mark.own)
            for group in self._pipeline.one_epoch(mark, most):
                yield Delivery(group, mark.own.number, mark.count, is_open)
                del group  # Its slot may be needed for the next one.

    @property
    def _plan(self) -> Positions:
        return self._pipeline.plan
