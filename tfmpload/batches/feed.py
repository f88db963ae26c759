"""A loader's way to its batches: starts and stops the workers, and lets in one reader at a time."""

from __future__ import annotations

import dataclasses
import os
import threading

from tfmpload.batches.direct import direct_gatherer, gather
from tfmpload.batches.job import BatchJob, Faults, Recipe
from tfmpload.batches.pending import Batch
from tfmpload.batches.stream import Stream
from tfmpload.batches.window import AnyBuffer, GivesUp, Window
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.contract import Contract
from tfmpload.samples.layout import Layout
from tfmpload.samples.packed import packed
from tfmpload.samples.sources import guarded, map_columns
from tfmpload.workers import resources
from tfmpload.workers.backends import open_buffer
from tfmpload.workers.parcel import Parcel, pack
from tfmpload.workers.protocol import Workers


class Feed:
    """Gives the batch at any position of any plan."""

    def __init__(self, recipe: Recipe, faults: Faults, workers: Workers, batch_size: int) -> None:
        self.recipe, self.faults, self.workers = recipe, faults, workers
        self.stream = Stream(recipe, faults)
        self.gatherer = direct_gatherer(recipe, workers, batch_size)
        if self.gatherer is not None:
            self.stream.adopt(self.gatherer.layout.batched(batch_size))
        self._reset()

    def _reset(self) -> None:
        self.buffer: AnyBuffer | None = None
        self._pid = os.getpid()
        self._reading = threading.Lock()
        self._opening = threading.RLock()

    def start(self, plan: Plan, position: Position, *, loads: bool = True) -> None:
        if self.gatherer is not None:
            return
        buffer = self._open()
        if loads and self._reading.acquire(blocking=False):  # If not, it is being filled already.
            try:
                Window(buffer, self.stream).load_from(plan, position)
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
            with self._opening:
                if gives_up():
                    return None
                buffer = self._open()
            return Window(buffer, self.stream).take(plan, position, gives_up, most)

    def first_layout(self, plan: Plan, position: Position) -> Layout:
        """The layout of the first batch. This loads no other, and keeps that one for `take`."""
        self._notice_fork()
        with self._reading:
            if self.stream.first is None:
                Window(self._open(), self.stream).learn_layout(plan, position, lambda: False)
        assert self.stream.first is not None
        return self.stream.first

    def require(self, contract: Contract) -> None:
        self._notice_fork()
        with self._reading:
            self.stream.contract = contract
            if self.gatherer and contract.objection(self.gatherer.layout, batched=False):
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
            buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.close()

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():  # A forked child starts workers of its own.
            self._reset()

    def _open(self) -> AnyBuffer:
        self._notice_fork()
        with self._opening:
            if self.buffer is not None and self.buffer.error is not None:
                self.close()
            if self.buffer is None:
                memory = resources.available_memory()
                recipe = self.recipe
                if recipe.load is not None or recipe.collate is not None:
                    recipe = dataclasses.replace(recipe, source=map_columns(recipe.source, guarded))
                self.buffer = open_buffer(
                    BatchJob(recipe, self.faults, memory),
                    lambda: _parcel(recipe, self.faults, memory),
                    self.workers,
                )
            return self.buffer


def _parcel(recipe: Recipe, faults: Faults, memory: int) -> Parcel:
    shipped = dataclasses.replace(recipe, source=map_columns(recipe.source, packed))
    try:
        return pack(BatchJob(shipped, faults, memory), "The loading code")
    except TypeError:
        for name in ("source", "load", "collate", "setup"):  # Name the part that is at fault.
            try:
                pack(getattr(shipped, name), name)
            except TypeError as error:
                raise error from error.__cause__
        raise
