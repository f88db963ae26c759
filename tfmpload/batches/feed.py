"""Keeps the buffer filled with the batches that follow the one last asked for."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import cast

import numpy as np

from tfmpload.batches.job import BatchJob, Faults, Recipe
from tfmpload.batches.pending import Batch, PendingBatch
from tfmpload.batches.stream import Stream
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.contract import Contract
from tfmpload.samples.layout import Layout
from tfmpload.samples.packed import packed
from tfmpload.samples.sources import guarded, map_columns
from tfmpload.workers import resources
from tfmpload.workers.backends import open_buffer
from tfmpload.workers.buffer import Buffer
from tfmpload.workers.inline import InlineBuffer
from tfmpload.workers.parcel import Parcel, pack
from tfmpload.workers.protocol import Workers

AnyBuffer = Buffer | InlineBuffer
GivesUp = Callable[[], bool]


class Feed:
    """Gives the batch at any position of any plan, and bets that the next one is wanted next."""

    def __init__(self, recipe: Recipe, faults: Faults, workers: Workers) -> None:
        self.recipe, self.faults, self.workers = recipe, faults, workers
        self.stream = Stream(recipe, faults)
        self._reset()

    def _reset(self) -> None:
        self.buffer: AnyBuffer | None = None
        self._pid = os.getpid()
        self._reading = threading.Lock()
        self._opening = threading.RLock()

    def start(self, plan: Plan, position: Position, *, loads: bool = True) -> None:
        buffer = self._open()
        if loads and self._reading.acquire(blocking=False):  # If not, it is being filled already.
            try:
                self._seek(buffer, plan, position)
                self._fill(buffer)
            finally:
                self._reading.release()

    def take(self, plan: Plan, position: Position, gives_up: GivesUp) -> Batch | None:
        """None if `gives_up` says so, which it is asked at first and after a `nudge`."""
        self._notice_fork()
        with self._reading:
            with self._opening:
                if gives_up():
                    return None
                buffer = self._open()
            pending = self._seek(buffer, plan, position)
            self._fill(buffer)
            if not pending.size and self.stream.first is None:
                self._learn_layout(buffer, pending, gives_up)
            if not self._settle(buffer, gives_up):
                return None
            self._fill(buffer, spare=1)
            with buffer.lock:
                buffer.window.popleft()
            return pending.finish() if pending.size else self._empty(pending)

    def first_layout(self, plan: Plan, position: Position) -> Layout:
        """The layout of the first batch. This loads no other, and keeps that one for `take`."""
        self._notice_fork()
        with self._reading:
            if self.stream.first is None:
                buffer = self._open()
                self._learn_layout(buffer, self._seek(buffer, plan, position), lambda: False)
        assert self.stream.first is not None
        return self.stream.first

    def require(self, contract: Contract) -> None:
        self._notice_fork()
        with self._reading:
            self.stream.contract = contract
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

    def _pending(self, plan: Plan, position: Position) -> PendingBatch:
        return PendingBatch(self.stream, plan, plan.step(position))

    def _seek(self, buffer: AnyBuffer, plan: Plan, position: Position) -> PendingBatch:
        """Makes the window start here. What it holds of the batches that follow is kept."""
        window = cast("list[PendingBatch]", buffer.window)
        if window and window[0].plan is plan and window[0].step.position == position:
            return window[0]
        known = {each.step.position: each for each in window if each.plan is plan}
        wanted = [known.get(position) or self._pending(plan, position)]
        for _ in range(buffer.capacity(wanted[0]) - 1 if known else 0):
            position = wanted[-1].step.following
            wanted.append(known.get(position) or self._pending(plan, position))
        buffer.rearrange(list(wanted))
        return wanted[0]

    def _fill(self, buffer: AnyBuffer, spare: int = 0) -> None:
        """`spare` entries are about to leave the window."""
        last = cast(PendingBatch, buffer.window[-1])
        fresh = []
        for _ in range(buffer.capacity(last) + spare - len(buffer.window)):
            fresh.append(last := self._pending(last.plan, last.step.following))
        if fresh:
            buffer.extend(fresh)

    def _settle(self, buffer: AnyBuffer, gives_up: GivesUp) -> bool:
        while (pending := cast("PendingBatch | None", buffer.front(gives_up))) is not None:
            with buffer.lock:
                pending.check()
                if pending.done:
                    return True
        return False

    def _learn_layout(self, buffer: AnyBuffer, pending: PendingBatch, gives_up: GivesUp) -> None:
        window = list(buffer.window)
        if not pending.size:  # A shard's part without rows shows nothing, so borrow a sample.
            epoch, offset = pending.step.position
            borrowed = pending.plan.indices(epoch, offset, offset + 1).tolist()
            step = pending.step._replace(first=offset, indices=borrowed)
            pending = PendingBatch(self.stream, pending.plan, step)
            buffer.rearrange([pending, *window])
        try:
            if self._settle(buffer, gives_up) and self.stream.first is None:
                window = []
                pending.finish()  # No sample has loaded, so this raises.
        finally:
            buffer.rearrange(window)

    def _empty(self, pending: PendingBatch) -> Batch:
        layout = self.stream.first
        assert layout is not None
        arrays = [
            np.zeros(shape and (0, *(size or 0 for size in shape[1:])), dtype)
            for dtype, shape in layout.leaves
        ]
        return Batch(pending.step, layout, arrays, {})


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
