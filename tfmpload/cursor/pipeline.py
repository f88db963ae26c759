"""Joins the cursor to the prefetcher. `Loader` and the adapters both stand on this."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batchers.batcher import Batcher
from tfmpload.chunks.layout import Group
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.cursor.cursor import Cursor
from tfmpload.cursor.exclusions import Exclusions
from tfmpload.cursor.history import EarlierParams, History, Settings
from tfmpload.cursor.params import Params
from tfmpload.cursor.passes import Bookmark, Pass
from tfmpload.cursor.replay import Replay
from tfmpload.cursor.stats import Meter
from tfmpload.cursor.status.envelope import Codec, Envelope
from tfmpload.cursor.status.fields import Place, Status
from tfmpload.errors import Error, SampleError
from tfmpload.executor.executor import GivesUp
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.plans.plan import Position, Positions, Span
from tfmpload.samples.spec import Spec
from tfmpload.script.notices import Notices
from tfmpload.system.locks import release_leaked

_BATCHES_TO_COMPARE = 8  # Keras looks at two, which may be equally long by chance.


class Stages(NamedTuple):
    """What differs between the pipelines of a sized source, a stream and `Pack`."""

    plan: Positions
    prefetcher: Prefetcher
    batcher: Batcher
    codec: Codec


class Pipeline:
    """Any thread may read. It knows nothing of a plan but the interface of `Positions`."""

    def __init__(
        self,
        stages: Stages,
        options: LoadOptions,
        policy: ErrorPolicy,
        workers: WorkerOptions,
        *,
        same_each_epoch: bool,
    ) -> None:
        plan, prefetcher, self.batcher, codec = stages
        self.options, self.policy, self.workers = options, policy, workers
        self.prefetcher, self.params = prefetcher, Params()
        checker = self.batcher.checker
        fills_rows = policy.on_error == "replace" or plan.has_only_full_batches
        fills_rows |= plan.loaded_from(plan.start)[0].leaves_blanks
        self.exclusions = Exclusions(options.source, fills_rows=fills_rows)
        self.history, self.replay = History(), Replay()
        self.envelope = Envelope(
            codec, self.params, self.exclusions, self.history, checker, options, prefetcher.hooks
        )
        self._noted: tuple[Pass, int] | None = None  # The pass and the version that it knows of.

        def on_move(undelivered: int) -> None:
            # How far a group has run ahead is a matter of timing, and must decide nothing.
            checker.count(-undelivered * plan.batch_size)
            prefetcher.executor.nudge()

        self.cursor = Cursor(plan, policy.max_errors, on_move, same_each_epoch=same_each_epoch)
        self.meter, self.notices = Meter(), Notices()
        self._closings = 0
        self._held: tuple[object, tuple[Group, list[Group]]] | None = None  # With its place.

    @property
    def plan(self) -> Positions:
        return self.cursor.current.plan

    def batches(self) -> Iterator[Any]:
        """One epoch of the current pass."""
        try:
            if (mark := self.cursor.begin_epoch()) is not None:
                yield from map(Group.first, self.one_epoch(mark))
        except KeyboardInterrupt:
            release_leaked()
            raise

    def one_epoch(self, mark: Bookmark, most: int | None = None) -> Iterator[Group]:
        """The rest of the mark's epoch. A seek ends it. `most` is as for `read`."""
        closings = self._closings
        self.begin_epoch(mark)
        # After a restore, a look at the first batch may be a look at the epoch's last. So the
        # epoch then ends only when the reader comes back for more.
        may_be_a_look = mark.batch_idx > 0
        while (group := self.read(mark, most, closings)) is not None:
            if group.ends_epoch and not may_be_a_look:
                mark.own.epoch_end = mark.count
            if group.shapes:
                yield group
            if group.ends_epoch:
                mark.own.epoch_end = mark.count
                return
            del group  # Its slot may be needed for the next one.
            may_be_a_look = False

    def begin_epoch(self, mark: Bookmark) -> None:
        """Has the batches from the mark on come from the code and the params as they are now."""
        self.batcher.begin_pass()
        self._noted = None
        self.prefetcher.use_params(self.params.begin_pass(mark.own.plan, mark.position))

    def read(
        self, mark: Bookmark, most: int | None = None, closings: int | None = None
    ) -> Group | None:
        """The batch at the mark, which moves on. None if a seek has come in between.

        With `most`, so many batches may come at once, and the cursor's counter sees them delivered.
        The group is empty if all of its samples are dropped or excluded.
        """
        closings, plan = self._closings if closings is None else closings, mark.own.plan

        def is_stale() -> bool:
            if closings != self._closings:
                raise Error("The loader was closed while this iterator was open.")
            return not self.cursor.is_open(mark.own)

        position = mark.position
        if plan.is_endless:  # It has no next epoch for new params to wait for.
            self.prefetcher.use_params(self.params.of_next_pass(plan, position))
        if self.exclusions.current is not self.prefetcher.excluded:
            self._use_exclusions()
        steps = mark.own.steps(mark.count) if mark.own.empty else mark.count
        with self.meter:
            group, dropped = self._take(mark, position, is_stale, most)
        if group is None or not self.cursor.hand_over(mark, group, is_counted=most is not None):
            return None
        if self._noted != (mark.own, self.prefetcher.version):
            self._note(mark.own, steps, position)
        self.meter.count(len(group.shapes), group.samples)
        with contextlib.suppress(SampleError):  # One too many, which is raised in its turn.
            for each in dropped:
                self.cursor.hand_over(mark, each, is_counted=most is not None)
                group = group._replace(ends_epoch=each.ends_epoch)
        return group

    def exclude(self, indices: Any) -> None:
        """`fit` takes back by itself what it has read ahead. For other loops that happens here."""
        is_new = self.exclusions.add(indices)
        consumer = self.cursor.current.consumer
        if is_new and not consumer.is_training and self.is_read_ahead():
            is_counted = consumer.taken is not None or not consumer.holder
            if not (is_counted and consumer.restart is not None and consumer.restart()):
                self.warn_of_held_samples()

    def is_read_ahead(self) -> bool:
        """Whether the loop under way may yet get batches that were loaded before now."""
        (plan, position, _), own = self.cursor.place(), self.cursor.current
        if (consumer := own.consumer).holder and consumer.taken is None:
            return own.read > 0 and (consumer.is_open() or consumer.is_training)
        has_more = consumer.repeats or plan.is_endless or plan.is_midway(position)
        may_be_reading = own.read > 0 and consumer.holder not in (None, "Keras")
        return has_more and (own.read > own.consumed or may_be_reading)

    def warn_of_held_samples(self) -> None:
        """Where batches that were read ahead can't be taken back."""
        consumer, excluded = self.cursor.current.consumer, self.exclusions.current
        held = (each.indices_of(each.number) for each in self.cursor.held_batches())
        is_unknown = consumer.holder and consumer.taken is None
        if excluded is not None and (is_unknown or any(map(excluded.rows_in, held))):
            self.notices.say(
                "Batches that were read ahead may still hold the excluded samples, and this loop "
                "can't give them back. Later batches are without them. For an exact step, call "
                "exclude between two passes, or let only map, prefetch and repeat() follow the "
                "dataset."
            )

    def restore(self, status: Any) -> None:
        earlier = EarlierParams.of(status)
        place = self.envelope.decode(status, self.cursor.place())
        settings = Settings(self.params.at(*place[:2]), self.prefetcher.hook_calls)
        self.cursor.seek(place)
        self.history.restore(place.plan, place.position, settings, earlier)

    def status_at(self, place: Place, *, ids: bool = False) -> Status:
        """Raises if it would not resume."""
        status = self.envelope.encode(place, ids=ids)
        self.check_resumable(place, anywhere=place.plan.is_within_a_batch(place.position))
        return status

    def check_resumable(self, place: Place, *, anywhere: bool) -> None:
        plan, position = place.plan.loaded_from(place.position)
        plan.check_resumable(position, self.prefetcher.running, anywhere=anywhere)

    def start(self, *, loads: bool = True) -> None:
        """Starts the workers, and has them load from where the next pass begins."""
        if self._is_between_passes():
            mark = self._ahead_of_a_pass()
            self.prefetcher.start(*mark.own.plan.loaded_from(mark.position), loads=loads)

    def close(self) -> None:
        self._closings, self._held = self._closings + 1, None
        self.cursor.forget_batches()
        self.replay.close()
        self.prefetcher.close()

    def first_spec(self, *, looks_ahead: bool = False) -> Spec:
        """The spec of the first batch, which is loaded if it has to be.

        As under Keras, a size is None if it differs in a `PyDataset`'s batch 0 or 1. With
        `looks_ahead`, so is one that differs in the next batches that the user's code has made.
        """
        mark, options = self._ahead_of_a_pass(), self.options
        spec = self.batcher.first_spec(mark.own.plan, mark.position)
        plan, position = mark.own.plan.loaded_from(mark.position)
        spans: list[Span] = []
        if looks_ahead and options.makes_own_batches:
            spans += self.prefetcher.spans_after(plan, position, _BATCHES_TO_COMPARE - 1)
        if self.prefetcher.hooks:
            first = plan.example(position)
            others = set(range(min(2, len(options.source)))) - {first.indices[0]}
            spans += [first._replace(indices=np.full_like(first.indices, n)) for n in others]
        for shapes in self.prefetcher.shapes_of(plan, position, spans) if spans else ():
            if len(shapes) == len(spec.shapes):
                spec = spec.with_shapes(list(map(_common_sizes, spec.shapes, shapes)))
        return spec

    def _use_exclusions(self) -> None:
        excluded, self._held = self.exclusions.current, None
        self.prefetcher.use_exclusions(excluded)
        self.cursor.excluded_count = len(excluded.samples) if excluded else 0

    def _note(self, own: Pass, steps: int, position: Position) -> None:
        """For the first batch of an epoch or a pass, and the first after any change."""
        prefetcher = self.prefetcher
        self._noted = own, prefetcher.version
        if own.is_aside:
            return
        # After an epoch's last batch, the hook that ends it has run as well.
        calls = prefetcher.hook_calls and (prefetcher.hook_calls - 1) | 1
        self.history.note(own, steps, position, Settings(prefetcher.params, calls))
        if prefetcher.excluded is not None:
            self.exclusions.note_read(own.plan.global_step(position), prefetcher.excluded)

    def _take(
        self, mark: Bookmark, position: Position, gives_up: GivesUp, most: int | None
    ) -> tuple[Group | None, list[Group]]:
        """A group, and the dropped batches that count as read with it.

        The batch before those comes alone, so that they are reported only with its delivery.
        """
        held, self._held, plan = self._held, None, mark.own.plan
        if held is not None and held[0] == (mark.own, mark.count) and not gives_up():
            return held[1]
        group = self.batcher.take(plan, position, gives_up, most)
        if group is not None and self._takes_next_params(plan, position, group):
            group = self.batcher.take(plan, position, gives_up, most)
        dropped = self._dropped_after(group, plan, position, gives_up)
        if group is None or not dropped or len(group.shapes) == 1:
            return group, dropped
        after = mark.own, mark.count + len(group.shapes) - 1
        self._held = after, (group.part(slice(-1, None)), dropped)
        return group.part(slice(-1)), []

    def _dropped_after(
        self, group: Group | None, plan: Positions, position: Position, gives_up: GivesUp
    ) -> list[Group]:
        """The batches without a good sample that follow, wherever they may be the epoch's last.

        An epoch must end with the last batch that is delivered. Otherwise a status from there
        would resume an epoch without a step, which Keras can't run.
        """
        prefetcher, dropped = self.prefetcher, list[Group]()
        if not prefetcher.drops_samples:
            return dropped
        if group is None or not group.shapes or plan.is_sharded or plan.is_endless:
            return dropped
        room = self.policy.max_errors + self.cursor.excluded_count
        left = plan.steps and plan.remaining(position)
        if left and (left - len(group.shapes) - 1) * plan.batch_size >= room:
            return dropped
        plan, position = plan.loaded_from(position)
        while not group.ends_epoch and room > 0:
            position = plan.advance(position, len(group.shapes) or 1)
            if (group := prefetcher.take_if_dropped(plan, position, gives_up)) is None:
                break
            dropped.append(group)
            room -= len(group.bad_samples)
        return dropped

    def _takes_next_params(self, plan: Positions, position: Position, group: Group) -> bool:
        """A resume with larger batches may find too little of a stream's epoch, and go on to the
        next. True if that has other params, with which the group is then to be loaded again.
        """
        if not self.params.is_resuming or plan.is_endless or plan.steps is not None:
            return False
        after = plan.advance(position, len(group.shapes) or 1)
        if (epoch := plan.epoch_of(after) - group.ends_epoch) == plan.epoch_of(position):
            return False
        return self.prefetcher.use_params(self.params.begin_epoch(epoch))

    def _is_between_passes(self) -> bool:
        own = self.cursor.current
        return self.prefetcher.executor.buffer is None or own.read == own.epoch_end

    def _ahead_of_a_pass(self) -> Bookmark:
        """Where the next pass begins. What is loaded for it early has its params."""
        mark = self.cursor.next_pass(repeats=True)
        if self.exclusions.current is not self.prefetcher.excluded:
            self._use_exclusions()
        if self.prefetcher.executor.buffer is None or self.cursor.current.is_untouched:
            self.prefetcher.use_params(self.params.of_next_pass(mark.own.plan, mark.position))
        return mark


def _common_sizes(shape: Any, other: Any) -> Any:
    if len(shape) != len(other):
        return shape
    return tuple(size if size == own else None for size, own in zip(shape, other, strict=True))
