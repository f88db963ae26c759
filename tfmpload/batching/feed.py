"""A loader's way to its batches: starts and stops the workers, and lets in one reader at a time."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from tfmpload.batching.direct import direct_gatherer, gather
from tfmpload.batching.editions import RevisableJob, publish
from tfmpload.batching.job import BatchJob, ErrorPolicy, LoadOptions
from tfmpload.batching.pending import Batch
from tfmpload.batching.stream import Stream
from tfmpload.batching.window import AnyBuffer, GivesUp, Window
from tfmpload.executor import resources
from tfmpload.executor.backends import open_buffer
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.payload import Payload, pack
from tfmpload.executor.protocol import Job, WorkerOptions
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.contract import Contract
from tfmpload.samples.spec import Spec
from tfmpload.sources.columns import guarded, map_columns
from tfmpload.sources.hooks import EpochHooks
from tfmpload.sources.packed import packed


class Feed:
    """Gives the batch at any position of any plan."""

    def __init__(
        self, recipe: LoadOptions, faults: ErrorPolicy, workers: WorkerOptions, batch_size: int
    ) -> None:
        self.recipe, self.faults, self.workers = recipe, faults, workers
        self.stream = Stream(recipe, faults)
        self.gatherer = direct_gatherer(recipe, workers, batch_size)
        if self.gatherer is not None:
            self.stream.adopt(self.gatherer.spec.batched(batch_size))
        self.earlier_restarts = 0
        self._hooks = EpochHooks.of(recipe.source)
        self._shipped_edition = 0
        self.stream.changes_each_epoch = self._hooks is not None
        self._reset()

    def _reset(self) -> None:
        self.buffer: AnyBuffer | None = None
        self._open_window: Window | None = None
        self._pid = os.getpid()
        self._reading = threading.Lock()
        self._opening = threading.RLock()

    def start(self, plan: Plan, position: Position, *, loads: bool = True) -> None:
        if self.gatherer is not None:
            return
        self._notice_fork()
        if self._reading.acquire(blocking=False):  # If not, it has started already.
            try:
                window = self._window(plan, position)
                if loads and window is not None:
                    window.load_from(plan, position)
            finally:
                self._reading.release()

    def take(
        self, plan: Plan, position: Position, gives_up: GivesUp, most: int | None = None
    ) -> Batch | None:
        """None if `gives_up` says so, which it is asked at first and after a `nudge`.

        With `most`, it is a group: the arrays have one more axis, for this batch and for those
        after it that are ready, up to so many. The last batch of an epoch is a group by itself.
        """
        if self.gatherer is not None:
            return None if gives_up() else gather(self.gatherer, plan, position, most)
        self._notice_fork()
        with self._reading:
            window = self._window(plan, position, gives_up)
            batch = window.take(plan, position, gives_up, most) if window else None
            if self._hooks and batch and batch.step.following.epoch > position.epoch:
                self._hooks.end(plan.order.seed, position.epoch)
            return batch

    def first_spec(self, plan: Plan, position: Position) -> Spec:
        """The spec of the first batch. This loads no other, and keeps that one for `take`."""
        self._notice_fork()
        with self._reading:
            if self.stream.first is None and (window := self._window(plan, position)):
                window.learn_spec(plan, position, lambda: False)
        assert self.stream.first is not None
        return self.stream.first

    def require(self, contract: Contract) -> None:
        self._notice_fork()
        with self._reading:
            self.stream.contract = contract
            if self.gatherer and contract.objection(self.gatherer.spec, batched=False):
                self.gatherer = None  # The usual way leads to the usual error.
            if contract.declared and self.buffer is not None:  # Python's numbers may now differ.
                self.buffer.rearrange([])

    def nudge(self) -> None:
        self._notice_fork()
        if (buffer := self.buffer) is not None:
            buffer.nudge()

    def close(self) -> None:
        self._notice_fork()
        with self._opening:
            buffer, self.buffer, self._open_window = self.buffer, None, None
        if buffer is not None:
            buffer.close()
        if isinstance(buffer, Buffer):
            self.earlier_restarts += buffer.supervisor.restarts

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():  # A forked child starts workers of its own.
            self._reset()

    def _window(
        self, plan: Plan, position: Position, gives_up: GivesUp = lambda: False
    ) -> Window | None:
        """With workers that are running, and have the source as it is in this epoch."""
        with self._opening:
            if gives_up():
                return None
            if self.buffer is not None and self.buffer.error is not None:
                self.close()
            if self._hooks is not None:
                self._hooks.begin(plan.order.seed, position.epoch)
                self._revise(self._hooks.edition)
            if self.buffer is None:
                self.stream.edition = None
                job = functools.partial(self._job, self.recipe.source)
                buffer = open_buffer(job, self._first_parcel, self.workers)
                self._open_window, self.buffer = Window(buffer, self.stream), buffer
            return self._open_window

    def _revise(self, edition: int) -> None:
        if edition != self._shipped_edition and self.buffer is not None:
            self.buffer.rearrange([])
            if isinstance(self.buffer, Buffer):
                self.stream.edition = publish(self._parcel(), edition, self.buffer.pool.allocate)
                if self.stream.edition is None:
                    self.close()
        self._shipped_edition = edition

    def _job(self, source: Any) -> BatchJob:
        if self.recipe.load is not None or self.recipe.collate is not None:
            source = map_columns(source, guarded)
        recipe = dataclasses.replace(self.recipe, source=source)
        return BatchJob(recipe, self.faults, resources.available_memory())

    def _first_parcel(self) -> Payload:
        return self._parcel(RevisableJob) if self._hooks else self._parcel()

    def _parcel(self, wrap: Callable[[Job], Job] = lambda job: job) -> Payload:
        source = map_columns(self.recipe.source, packed)
        try:
            return pack(wrap(self._job(source)), "The loading code")
        except TypeError:
            for name in ("source", "load", "collate", "setup"):  # Name the part that is at fault.
                try:
                    pack(getattr(self.recipe, name), name)
                except TypeError as error:
                    raise error from error.__cause__
            raise
