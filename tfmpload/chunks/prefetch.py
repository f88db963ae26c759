"""Keeps the executor's buffer filled with the chunks that follow the batch last asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any, cast

from tfmpload.chunks.bad_samples import no_batch_left
from tfmpload.chunks.checker import Checker
from tfmpload.chunks.chunk import Chunk, Shared
from tfmpload.chunks.job import BatchJob
from tfmpload.chunks.layout import SMALL_BYTES, Forecast, Group
from tfmpload.chunks.probe import Probes
from tfmpload.chunks.profile import Profile
from tfmpload.errors import Error, SampleError, StatusError
from tfmpload.executor.backends import executor_for
from tfmpload.executor.buffer import Buffer, Size
from tfmpload.executor.executor import Executor, GivesUp
from tfmpload.executor.failure import BadSample
from tfmpload.executor.forks import ProcessLock
from tfmpload.executor.inline import InlineExecutor
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.plans.exclusions import Excluded
from tfmpload.plans.plan import Plan, Position, Span
from tfmpload.samples.spec import Shapes, Spec
from tfmpload.script.state import StateWatch
from tfmpload.sources.columns import SHRUNK, is_plain, shortest_length
from tfmpload.sources.gather import Gatherer
from tfmpload.sources.hooks import EpochHooks

_CHUNKS_PER_BUFFER = 3  # One is being read, one is being loaded, and one waits for a worker.


def _never() -> bool:
    return False


class Prefetcher:
    """Gives the batches at any position of any plan, to one consumer thread at a time."""

    as_sample: Callable[[Any], Any] | None = None

    def __init__(self, job: BatchJob, workers: WorkerOptions, batch_size: int) -> None:
        options, policy = job.options, job.policy
        self.checker = Checker(is_rowwise=options.is_rowwise)
        self._forecast = Forecast(is_rowwise=options.is_rowwise)
        runs_code = len(options.parts) > 1 or not is_plain(options.source)
        self._probes = Probes(is_wanted=runs_code and workers.count not in (0, 1))
        self.profile = Profile()
        self._shared = Shared(
            options, policy, self.checker, self._forecast, self._probes, self.profile
        )
        self.job, self._options, self._batch_size = job, options, batch_size
        self.excluded: Excluded | None = None
        self.drops_samples = policy.on_error == "drop"
        self.executor, gatherer = executor_of(job, workers, batch_size)
        self._gathers = gatherer is not None
        if gatherer is not None:
            self.checker.adopt(gatherer.spec.batched(batch_size))
            self._forecast.observe(gatherer.spec, gatherer.spec.shapes)
        self.hooks = EpochHooks.of(options.source)
        self._hooks_version = 0
        self._may_have_changed = False  # The user's code or data, since the workers got them.
        self._has_delivered = False  # Since the latest look for such a change.
        self._compares_all = self.hooks is not None  # Before a pass, however long that takes.
        self._length, self._is_plain = length_hint(options.source), is_plain(options.source)
        self._checks_length = True
        self._reading = ProcessLock()
        self._most: int | None = None  # What the latest `take` has asked for.
        self._until_refill = 0
        # False from the start of a call until its end. So after an exception at any point, also
        # from Ctrl-C, the next call knows not to trust what is in the buffer.
        self._is_intact = True
        self._plan: Plan | None = None  # The one that reads through the buffer.
        self._is_plan_stale = False  # What it has read may come from older code.
        self._after_look: StateWatch | None = None  # The reading code, after a single batch.
        self.version = 0  # Goes up whenever the batches that it has given may be outdated.
        self.most_ahead: int | None = None  # A limit of the batcher's, beside the capacity.

    @property
    def hook_calls(self) -> int | None:
        return self.hooks.calls if self.hooks else None

    @property
    def keeps_empty(self) -> bool:
        return self._shared.keeps_empty

    @property
    def params(self) -> str:
        return self._shared.params

    @property
    def is_ready(self) -> bool:
        """Whether the next batch has been loaded."""
        front = self.executor.buffer and self.executor.buffer.front
        return bool(front and front.is_ready)

    @property
    def batch_bytes(self) -> int | None:
        return self._forecast.batch_bytes(self._batch_size)

    def take(
        self, plan: Plan, position: Position, gives_up: GivesUp, most: int | None = None
    ) -> Group | None:
        """The batch at this position, with those after it that are ready, up to `most` in all.

        Without `most` it is one batch that shares its memory with no other. Returns None if
        `gives_up` says so, which it is asked at first and after each `nudge` of the executor.
        """
        with self._reading():
            if not gives_up():
                plan.prepare(position)
            if (buffer := self._open(plan, position, gives_up)) is None:
                return None
            self._most, group = most, None
            try:
                if self.checker.first is not None or self._learn(buffer, plan, position, gives_up):
                    if self.checker.first is None and plan.is_sharded:  # It needs shapes anyway.
                        self._learn_after_dropped(buffer, plan, position)
                        self._is_intact = True
                        return self.take(plan, position, gives_up, most)
                    group = self._take(buffer, plan, position, gives_up)
            except KeyboardInterrupt:
                buffer.changed.release_fully()
                raise
            if group is not None and self._is_stale(waits=group.ends_epoch):
                return self.take(plan, position, gives_up, most)
            is_look = self.executor.in_caller and plan.item_bytes and not self._has_delivered
            self._after_look = StateWatch(self._options.reads) if is_look else None
            self._is_intact = self._has_delivered = True
            if group is not None and group.ends_epoch:
                self._checks_length = self._may_have_changed = True
                if self.hooks is not None:
                    self.hooks.end(plan.seed, plan.epoch_of(position))
            return group

    def begin_pass(self) -> None:
        """Has the next batch come from the user's code and data as they are now."""
        self._may_have_changed = True

    def take_up_changes(self) -> None:
        """Gives the workers the job as it is now. `version` tells whether that was another."""
        with self._reading():
            was_intact, self._is_intact = self._is_intact, False
            was_stale, self._is_plan_stale = self._is_plan_stale, True
            if has_changed := self.executor.update(waits=self._compares_all):
                self.version += 1
                self._probes.forget()
                self._compares_all = True  # Code that changes once will do so again.
            else:
                self._is_intact = was_intact
            self._is_plan_stale = was_stale or (has_changed and self._reads_other_items())
            self._may_have_changed = self._has_delivered = False

    def keep_empty_batches(self) -> None:
        """For a consumer that can take any of a shard's batches without rows."""
        if not self._shared.keeps_empty:
            self._load_with(keeps_empty=True)

    def use_params(self, params: str) -> bool:
        """True if they are new. What has been loaded with others is then thrown away."""
        if are_new := params != self._shared.params:
            self._load_with(params=params)
        return are_new

    def use_exclusions(self, excluded: Excluded | None) -> None:
        if excluded is not self.excluded:
            self._load_with(excluded=excluded)
            drops_rows = excluded is not None and not excluded.fills_rows
            self.drops_samples = drops_rows or self._shared.policy.on_error == "drop"
            self.excluded = excluded

    def another(self, workers: WorkerOptions, job: BatchJob | None = None) -> Prefetcher:
        """One with workers of its own. It runs no hooks, so use it within `source_after`."""
        other = Prefetcher(job or self.job, workers, self._batch_size)
        other.hooks, other._compares_all = None, True
        return other

    @contextlib.contextmanager
    def source_after(self, seed: int, calls: int) -> Iterator[None]:
        """Meanwhile a `PyDataset` is as after so many calls of its hooks, and this one waits."""
        if self.hooks is None:
            yield
            return
        with self._reading(), self.hooks.as_after(seed, calls):
            yield

    def behind(self, prefetcher: Prefetcher) -> Prefetcher:
        return prefetcher

    def planned(self, plan: Plan, position: Position) -> Span:
        """The batch at this position. Its items are read, and not loaded."""
        with self._reading():
            self._open(plan, position, _never)
            self._is_intact = True
            return plan.span(position, 1)

    def pass_over(self, plan: Plan, position: Position, prepare: Callable[[], object]) -> Position:
        self.planned(plan, position)
        return plan.advance(position, 1)

    def start(self, plan: Plan, position: Position, *, loads: bool = True) -> None:
        """Starts the workers, and unless told otherwise has them load ahead from here."""
        lock = self._reading()
        if not lock.acquire(blocking=False):  # A consumer has done all this.
            return
        try:
            if (buffer := self._open(plan, position, _never, waits=False)) is not None:
                if loads and plan.is_known(position):
                    self._refill(buffer, self._front(buffer, plan, position))
                self._is_intact = True
        finally:
            lock.release()

    def close(self) -> None:
        self.executor.close()
        self.version += 1
        lock = self._reading()
        if self._plan and lock.acquire(blocking=False):  # If not, a consumer is to get an error.
            try:
                self._plan.detach()
                self._probes.forget()
            finally:
                lock.release()

    @contextlib.contextmanager
    def running(self) -> Iterator[tuple[Executor, Buffer | None]]:
        """For work beside the batches. Workers that it has to start are stopped again."""
        with self._reading():
            was_closed = self.executor.buffer is None
            try:
                yield self.executor, self.executor.start()
            finally:
                if was_closed:
                    self.close()

    def take_if_dropped(self, plan: Plan, position: Position, gives_up: GivesUp) -> Group | None:
        """Waits for the batch, and takes it only if `on_error` has left none of its samples.

        An error of that batch is left for `take` to raise.
        """
        with self._reading(), contextlib.suppress(SampleError, StatusError):
            if (buffer := self._open(plan, position, gives_up)) is None:
                return None
            try:
                if not (chunk := self._front(buffer, plan, position)).is_ready:
                    self._refill(buffer, chunk)
                is_dropped = self._checked(buffer, chunk, gives_up, 1) and chunk.is_dropped
            except KeyboardInterrupt:
                buffer.changed.release_fully()
                raise
            self._is_intact = True
            if is_dropped:
                return self.take(plan, position, gives_up, self._most)
        return None

    def first_spec(self, plan: Plan, position: Position) -> Spec:
        """The spec of the first batch. This loads no other, and keeps that one for `take`."""
        with self._reading():
            if self.checker.first is None and (buffer := self._open(plan, position, _never)):
                if not plan.is_known(position):
                    self._learn_aside(buffer, plan, position)
                if self.checker.first is None:
                    plan.prepare(position)
                    self._learn(buffer, plan, position, _never, loads_ahead=False)
                if self.checker.first is None:
                    self._learn_after_dropped(buffer, plan, position)
                self._is_intact = True
        assert self.checker.first is not None
        return self.checker.first

    def spans_after(self, plan: Plan, position: Position, count: int) -> list[Span]:
        """Up to so many single batches of the same epoch. A sampler is not asked for them."""
        spans: list[Span] = []
        with self._reading(), contextlib.suppress(Error):  # It is raised in its turn.
            buffer = self._open(plan, position, _never)
            assert buffer is not None
            if not plan.is_known(position):
                span = plan.example(position)
                starts = range(span.size, self._length, span.size)[:count]
                spans = [span._replace(indices=(span.indices + n) % self._length) for n in starts]
            else:
                span = plan.span(position, 1)
                while len(spans) < count and not span.ends_epoch:
                    position = plan.advance(position, 1)
                    while (work := plan.awaited(position)) is not None:
                        self.executor.wait(buffer, work, _never)
                    if not plan.is_known(position):
                        break
                    spans.append(span := plan.span(position, 1))
            self._is_intact = True
        return spans

    def shapes_of(self, plan: Plan, position: Position, spans: list[Span]) -> list[Shapes]:
        """Of these single batches, which the user's code makes whole. Bad ones are left out."""
        with self._reading():
            buffer = self._open(plan, position, _never)
            assert buffer is not None
            chunks, found = [Chunk(self._shared, plan, span) for span in spans if span.size], []
            buffer.rearrange([*chunks, *buffer.entries()])
            while chunks:
                self.executor.wait(buffer, chunk := chunks.pop(0), _never)
                found.append(chunk.loaded_shapes)
                buffer.remove(chunk)
            self._probes.forget()
            self._is_intact = True
        return list(filter(None, found))

    def take_aside(self, plan: Plan, span: Span) -> Group:
        """Loads a span of one batch that the plan has not given so. The buffer stays as it is."""
        with self._reading():
            buffer = self._open(plan, span.position, _never)
            assert buffer is not None
            buffer.rearrange([chunk := Chunk(self._shared, plan, span), *buffer.entries()])
            self._checked(buffer, chunk, _never, 1)
            try:
                return chunk.take(1, can_share=False)
            finally:
                buffer.remove(chunk)
                self._probes.forget()
                self._is_intact = True

    def expect(self, spec: Spec, *, is_declared: bool) -> None:
        with self._reading():
            self.checker.expect(spec, is_declared=is_declared)
            if is_declared and (buffer := self.executor.buffer) is not None:
                buffer.rearrange([])  # Python's numbers may now get other dtypes.

    def fill(self) -> tuple[int, int]:
        """The batches that are ready, and the capacity. Any thread may ask."""
        if self.executor.in_caller or (buffer := self.executor.buffer) is None:
            return 0, 0
        with buffer.lock:
            ready = sum(chunk.ready_batches() for chunk in _chunks(buffer))
        return ready, self._capacity()

    def _load_with(self, **changes: Any) -> None:
        """What has been loaded ahead is thrown away."""
        with self._reading():
            self._shared, self._is_intact = self._shared._replace(**changes), False
            self.version += 1
            self._probes.forget()

    def _open(
        self, plan: Plan, position: Position, gives_up: GivesUp, *, waits: bool = True
    ) -> Buffer | None:
        """The buffer of running workers that have the source as it is in this epoch.

        With `waits`, the items of the batch at this position have been read.
        """
        if self.hooks is not None and not gives_up():
            self.hooks.begin(plan.seed, plan.epoch_of(position))
            self._may_have_changed |= self.hooks.version != self._hooks_version
            self._hooks_version = self.hooks.version
        if self._may_have_changed and not gives_up():
            self.take_up_changes()
        if self._checks_length:
            self._check_length()
        if (buffer := self.executor.start(gives_up)) is None:
            return None
        was_intact, self._is_intact = self._is_intact, False
        if self._plan is not None and (self._is_plan_stale or plan is not self._plan):
            self._plan.detach()
        self._plan, self._is_plan_stale = plan, False
        if plan.attach(position, buffer):
            self._probes.forget()
            was_intact = False
        if not was_intact:
            buffer.rearrange([])
        while waits and (work := plan.awaited(position)) is not None:
            if not self.executor.wait(buffer, work, gives_up):
                return None
        return buffer

    def _reads_other_items(self) -> bool:
        """After an update. In the caller, only a look leaves items for the next pass."""
        if not self.executor.in_caller:
            return True
        return self._after_look is not None and self._after_look.has_changed()

    def _is_stale(self, *, waits: bool) -> bool:
        """Whether a change in a file or in large data has come to light. Raises if too late."""
        if self.executor.has_read_old_files():
            self._is_plan_stale = True
            return True
        if (changed := self.executor.missed_change(waits=waits)) is None:
            return False
        self._may_have_changed = self._compares_all = True
        if self._has_delivered:
            raise Error(
                f"{changed} that the loading code uses has been changed in a few places, and that "
                "came to light only after this pass had delivered batches with the old values. "
                "Call the loader's close() after such a change."
            )
        return True

    def _check_length(self) -> None:
        """The `len` of the user's own class may be slow, so that is asked once in each epoch."""
        length = self._length
        with contextlib.suppress(Exception):  # As from a closed file. Loading will name the cause.
            length = shortest_length(self._options.source)
        if length < self._length:
            raise Error(f"The source has shrunk from {self._length} items to {length}. {SHRUNK}")
        self._checks_length = self._is_plain

    def _take(
        self, buffer: Buffer, plan: Plan, position: Position, gives_up: GivesUp
    ) -> Group | None:
        chunk = self._front(buffer, plan, position)
        if not chunk.is_ready:
            self._refill(buffer, chunk)
        if not (count := self._checked(buffer, chunk, gives_up, self._most or 1)):
            return None
        if self._until_refill <= 0:
            self._refill(buffer, chunk, leaving=1)
        group = chunk.take(count, can_share=self._most is not None)
        self._until_refill -= count
        if not chunk.left:
            buffer.remove(chunk)
        return group

    def _learn(
        self,
        buffer: Buffer,
        plan: Plan,
        position: Position,
        gives_up: GivesUp,
        loads_ahead: bool = True,
    ) -> bool:
        """Has the checker see a first batch, which stays in the buffer. False if it gave up."""
        chunk = front = self._front(buffer, plan, position)
        if loads_ahead:
            self._refill(buffer, front)
        if not front.size:  # A shard's batch without rows shows nothing.
            chunk = Chunk(self._shared, plan, plan.example(position))
            buffer.rearrange([chunk, *buffer.entries()])
        if not self._checked(buffer, chunk, gives_up, 1):
            buffer.rearrange([])
            return False
        if self.checker.first is None and not chunk.is_dropped:
            chunk.take(1, can_share=False)  # No sample has loaded, so this raises.
        if chunk is not front:
            buffer.remove(chunk)
        return True

    def _learn_after_dropped(self, buffer: Buffer, plan: Plan, position: Position) -> None:
        """From the first batch with a good sample. It raises where reading up to there would."""
        bad: list[BadSample] = []  # Those of one epoch.
        most, is_whole_epoch = self._shared.policy.max_errors, not plan.batch_idx(position)
        room = most + (len(self.excluded.samples) if self.excluded else 0)
        while self.checker.first is None:
            group = self._front(buffer, plan, position).take(1, can_share=False)
            buffer.rearrange([])
            if len(bad := [*bad, *group.bad_samples]) > most:
                raise bad[most].too_many(most, plan.epoch_of(position))
            room -= plan.is_endless  # It has no epoch's end to stop at.
            if (group.ends_epoch and is_whole_epoch) or room < 0:
                raise no_batch_left(bad)
            if group.ends_epoch:
                bad, is_whole_epoch = [], True
            plan.prepare(position := plan.advance(position, 1))
            buffer = self._open(plan, position, _never) or buffer
            self._learn(buffer, plan, position, _never, loads_ahead=False)
        buffer.rearrange([])

    def _learn_aside(self, buffer: Buffer, plan: Plan, position: Position) -> None:
        """From the plan's example, unless none of that loads: the sampler may leave it out."""
        buffer.rearrange([chunk := Chunk(self._shared, plan, plan.example(position))])
        self._checked(buffer, chunk, _never, 1)
        buffer.rearrange([])

    def _checked(self, buffer: Buffer, chunk: Chunk, gives_up: GivesUp, most: int) -> int:
        """Waits until batches can be taken from the front chunk. Returns how many, or 0."""
        while self.executor.wait(buffer, chunk, gives_up):
            with buffer.lock:
                if count := chunk.check(most):
                    return count
        return 0

    def _front(self, buffer: Buffer, plan: Plan, position: Position) -> Chunk:
        """Makes the buffer start here. What it holds of the batches that follow is kept."""
        front = cast("Chunk | None", buffer.front)
        if front is not None and front.plan is plan and front.position == position:
            return front
        self._until_refill, capacity, length = 0, self._capacity(), self._chunk_length()
        kept = [chunk for chunk in _chunks(buffer) if chunk.plan is plan]
        self._probes.forget()
        while kept and (passed := plan.distance(kept[0].position, position)):
            if passed >= kept[0].left:
                del kept[0]
            else:
                with buffer.lock:
                    kept[0].skip(passed)
        gap = plan.distance(position, kept[0].position) if kept else None
        if gap is None or gap > capacity:
            chunks = [Chunk(self._shared, plan, plan.span(position, length))]
        else:
            chunks, room = self._planned(plan, position, gap, length), capacity - gap
            for chunk in kept:
                if (room := room - chunk.left) < 0 and chunks:
                    break
                chunks.append(chunk)
        buffer.rearrange(chunks)
        return chunks[0]

    def _refill(self, buffer: Buffer, front: Chunk, leaving: int = 0) -> None:
        """Adds chunks up to the capacity. A batch that is `leaving` no longer counts.

        The others of its group still do, as they are delivered only later.
        """
        if self.executor.in_caller:
            return
        chunks, length = _chunks(buffer) or [front], self._chunk_length()
        missing = self._capacity() + leaving - sum(chunk.left for chunk in chunks)
        last, fresh = chunks[-1], []
        # A `PyDataset` may be changed between epochs, by its hooks or by a callback.
        while missing >= length and not (self.hooks and last.span.ends_epoch):
            if (span := self._span_after(last, length)) is None:
                break
            fresh.append(last := Chunk(self._shared, last.plan, span))
            missing -= span.batches
        self._until_refill = length - (missing - leaving + 1)
        if fresh:
            buffer.extend(fresh)

    def _span_after(self, last: Chunk, most: int) -> Span | None:
        """None if that isn't known yet."""
        position = last.plan.advance(last.position, last.left)
        return last.plan.span(position, most) if last.plan.is_known(position) else None

    def _planned(self, plan: Plan, position: Position, batches: int, length: int) -> list[Chunk]:
        chunks = []
        while batches:
            span = plan.span(position, min(batches, length))
            chunks.append(Chunk(self._shared, plan, span))
            position, batches = plan.advance(position, span.batches), batches - span.batches
        return chunks

    def _capacity(self) -> int:
        options, rows = self._options, self._batch_size
        width = 1 if options.load_batches else rows
        if (nbytes := self.batch_bytes) is not None and self._plan is not None:
            nbytes += self._plan.item_bytes
        capacity = self.executor.capacity(Size(rows, width, options.is_rowwise, nbytes))
        return capacity if self.most_ahead is None else min(capacity, self.most_ahead)

    def _chunk_length(self) -> int:
        """A power of two, so that slots have few sizes and are reused."""
        if self._gathers:  # No code of the user's runs, so nobody can tell that it is early.
            room = self._most or 1
        else:
            room = self._capacity() // _CHUNKS_PER_BUFFER if self.executor.shares_memory else 1
        if room <= 1:
            return 1
        most = self._forecast.most_batches(self._batch_size, can_share=self._most is not None)
        return 1 << min(room, most).bit_length() - 1


def _chunks(buffer: Buffer) -> list[Chunk]:
    return cast("list[Chunk]", buffer.entries())


def executor_of(
    job: BatchJob, workers: WorkerOptions, batch_size: int
) -> tuple[Executor, Gatherer | None]:
    """Small batches of arrays in memory need no worker: a message would cost more than they do.

    If the caller is to gather them, this also returns the gatherer.
    """
    options = job.options
    if not workers.count and workers.backend == "processes" and options.setup is None:
        gatherer = options.gatherer() if job.examine is None else None
        if gatherer and gatherer.is_in_memory and gatherer.spec.nbytes(batch_size) <= SMALL_BYTES:
            return InlineExecutor(job, runs_user_code=False), gatherer
    return executor_for(job, workers, can_drop=True), None
