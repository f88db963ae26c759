"""`batch_at`: the batch of any step, from a copy of the loader's stages with a worker of its own.

So the pass that is running keeps its buffer, its open parts and its count of bad samples.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tfmpload.chunks.layout import Group
from tfmpload.cursor.history import Landmark, Settings
from tfmpload.errors import Error
from tfmpload.executor.forks import ProcessLock
from tfmpload.plans.exclusions import Excluded, ids_of, public_index
from tfmpload.plans.plan import Position, Positions

if TYPE_CHECKING:
    from tfmpload.cursor.pipeline import Pipeline

_IDLE_SECONDS = 30.0  # Then the worker stops.


class StepBatch:
    """What `Loader.batch_at` returns.

    Attributes:
        batch: The batch, as iterating the loader gives it.
        indices: The index of each of its samples, in the form that `exclude` takes.
        step: Its `global_step`.
        epoch: Its epoch.
    """

    def __init__(
        self, batch: Any, indices: list[Any], step: int, epoch: int, items: Callable[[], list[Any]]
    ) -> None:
        self.batch, self.indices, self.step, self.epoch = batch, indices, step, epoch
        self._items = items

    @functools.cached_property
    def items(self) -> list[Any]:
        """What `load` got for each sample. A source's own `[i]` runs in this process for that."""
        return self._items()

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}, in epoch {self.epoch}: indices {self.indices!r:.200}>"


class _Left(NamedTuple):
    """Where the latest call has ended. The next goes on from there, if nothing else is nearer."""

    basis: object
    plan: Positions
    position: Position


class _Stages:
    """Its worker stops when it is dropped."""

    def __init__(self, pipeline: Pipeline) -> None:
        count = 0 if pipeline.prefetcher.executor.in_caller else 1
        workers = dataclasses.replace(pipeline.workers, count=count, capacity=None)
        self.prefetcher = pipeline.prefetcher.another(workers)
        self.prefetcher.most_ahead = 0
        self.batcher = pipeline.batcher.behind(self.prefetcher)
        self.left: _Left | None = None
        self.is_repeatable = False
        self.prefetcher.executor.close_when_dropped(self, self.prefetcher.close)


class Replay:
    """Any thread may call it. It holds no reference to its pipeline."""

    def __init__(self) -> None:
        self._stages: _Stages | None = None
        self._timer: threading.Timer | None = None
        self._lock = ProcessLock()

    def batch_at(self, pipeline: Pipeline, step: int) -> StepBatch:
        with self._lock():
            stages = self._stages or _Stages(pipeline)
            self.close()
            try:
                found = _Lookup(pipeline, stages).batch_at(step)
            except BaseException:
                stages.prefetcher.close()  # The traceback would keep its worker alive.
                raise
            self._stages = stages
            if not stages.prefetcher.executor.in_caller:
                self._timer = threading.Timer(_IDLE_SECONDS, self.close)
                self._timer.name, self._timer.daemon = "tfmpload-replay", True
                self._timer.start()
        return found

    def close(self) -> None:
        timer, self._timer, self._stages = self._timer, None, None
        if timer is not None:
            timer.cancel()


class _Lookup:
    """One call of `batch_at`."""

    def __init__(self, pipeline: Pipeline, stages: _Stages) -> None:
        self._pipeline, self._stages, self._history = pipeline, stages, pipeline.history
        self._prefetcher, self._batcher = stages.prefetcher, stages.batcher
        plan, position, _ = pipeline.cursor.place()
        self._now = Landmark(plan.global_step(position), plan, position)
        # `fit` takes back what it has read ahead, if that is outdated. Other loops may not.
        consumer = pipeline.cursor.current.consumer
        is_held = consumer.holder and not consumer.is_training and consumer.is_open()
        self._first_unread = max(self._now.step, self._history.end if is_held else 0)

    def batch_at(self, step: int) -> StepBatch:
        """A batch that has lost all its samples is never delivered, so the next one counts."""
        pipeline, excluded = self._pipeline, self._pipeline.exclusions.current
        if pipeline.prefetcher.keeps_empty:
            self._prefetcher.keep_empty_batches()
        self._batcher.begin_pass()
        self._batcher.checker.follow(pipeline.batcher.checker)
        most = pipeline.policy.max_errors + (len(excluded.samples) if excluded else 0)
        for own in range(step, step + most + 1):
            basis, plan, position = self._place_of(own)
            group = self._take(plan, position)
            self._stages.left = _Left(basis, plan, plan.advance(position, 1))
            if group.shapes:
                indices = group.indices(0)
                public = list(map(public_index, ids_of(indices)))
                items = self._prefetcher.job.items_at(indices, pipeline.options.source)
                return StepBatch(group.first(), public, own, plan.epoch_of(position), items)
        raise Error(f"Every sample of the steps {step} to {step + most} is bad or excluded.")

    def _place_of(self, step: int) -> _Left:
        now, pipeline = self._now, self._pipeline
        known = now if step >= now.step else self._history.landmark_for(step) or now
        plan, position = known.plan.towards(known.position, step, now.step)
        self._check_repeatable(plan, position)
        self._learn_first_batch(plan)
        if step < known.step and not plan.knows_every_place:
            known, end = self._confirmed(plan, position, known), known.step
            plan, position = plan.towards(position, step, end)
        basis = known, now.step, pipeline.params.latest, pipeline.exclusions.current
        if (left := self._stages.left) is not None and left.basis == basis:
            is_nearer = plan.global_step(position) <= left.plan.global_step(left.position) <= step
            plan, position = (left.plan, left.position) if is_nearer else (plan, position)
        return _Left(basis, plan, self._walked(plan, position, step))

    def _walked(self, plan: Positions, position: Position, step: int) -> Position:
        while plan.global_step(position) < step:
            prepare = functools.partial(self._use_settings, plan, position)
            position = self._batcher.pass_over(plan, position, prepare)
        return position

    def _confirmed(self, plan: Positions, start: Position, known: Landmark) -> Landmark:
        """The run may have skipped or changed something, so the way must lead to a known place."""
        end = self._walked(plan, start, known.step)
        own, position = known.plan.towards(known.position, known.step, known.step)
        if self._signature(plan, end) != self._signature(own, position):
            raise Error(
                f"The stream's place is known only from step {known.step} on, and reading it from "
                "the start leads elsewhere: the run has left an epoch early, or has changed its "
                "batch size, weights or hosts. Restore an earlier status, and ask again."
            )
        earliest = Landmark(plan.global_step(start), known.plan, plan.lasting(start))
        self._history.add_earliest(earliest)
        return earliest

    def _signature(self, plan: Positions, position: Position) -> object:
        indices = self._prefetcher.planned(*plan.loaded_from(position)).indices
        return plan.epoch_of(position), plan.batch_idx(position), ids_of(indices).tolist()

    def _check_repeatable(self, plan: Positions, position: Position) -> None:
        if not self._stages.is_repeatable:
            own, start = plan.loaded_from(position)
            own.check_resumable(start, self._started, anywhere=True)
            self._stages.is_repeatable = True

    @contextlib.contextmanager
    def _started(self) -> Iterator[Any]:
        yield self._prefetcher.executor, self._prefetcher.executor.start()

    def _learn_first_batch(self, plan: Positions) -> None:
        """It decides what counts as a bad sample, and whether whole numbers become floats."""
        if self._batcher.checker.first is None and not self._pipeline.prefetcher.hooks:
            params = self._pipeline.params.at(self._now.plan, self._now.position)
            self._prefetcher.use_params(params)
            self._prefetcher.use_exclusions(self._pipeline.exclusions.current)
            if plan.is_steered and not plan.remaining(plan.start):
                return  # The sampler must not be asked for this.
            with contextlib.suppress(Error):  # It is not the batch that is asked for.
                self._batcher.first_spec(plan, plan.lasting(plan.start) or plan.start)

    def _take(self, plan: Positions, position: Position) -> Group:
        calls = self._use_settings(plan, position).hook_calls
        calls = (2 * plan.epoch_of(position) if calls is None else calls) | 1
        with self._pipeline.prefetcher.source_after(plan.seed, calls):
            group = self._batcher.take(plan, position, lambda: False)
        assert group is not None
        return group

    def _use_settings(self, plan: Positions, position: Position) -> Settings:
        settings, excluded = self._held_at(plan.global_step(position), plan.epoch_of(position))
        self._prefetcher.use_params(settings.params)
        self._prefetcher.use_exclusions(excluded)
        return settings

    def _held_at(self, step: int, epoch: int) -> tuple[Settings, Excluded | None]:
        pipeline, (now, plan, position) = self._pipeline, self._now
        if step < self._first_unread:
            if (settings := self._history.settings_at(step)) is None:
                raise Error(
                    f"This needs the params and hook calls of step {step}, and the status keeps "
                    "only later ones. Restore a status from there or before, and ask again."
                )
            return settings, pipeline.exclusions.at(step)
        calls = pipeline.prefetcher.hook_calls
        if calls is not None and step > now:
            raise Error(
                f"Under steps_per_epoch, fit decides when the PyDataset's hooks run, so step "
                f"{step} is not known yet. The loader is at step {now}."
            )
        is_this_pass = plan.is_endless or epoch == plan.epoch_of(position)
        params = pipeline.params.at(plan, position) if is_this_pass else pipeline.params.latest
        return Settings(params, calls), pipeline.exclusions.current
