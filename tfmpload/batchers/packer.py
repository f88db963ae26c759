"""The parent's side of `Pack`: a batcher that joins the samples of bundles into rows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batchers.bundles import Bundles
from tfmpload.batchers.pack import Pack, unflattened
from tfmpload.batchers.rows import Bundle, Rows, Slices, fillers_of, items_in, joined
from tfmpload.chunks.checker import Checker
from tfmpload.chunks.chunk import no_room
from tfmpload.chunks.layout import SMALL_BYTES, Group
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.errors import Error, SampleError, StatusError
from tfmpload.executor import resources
from tfmpload.executor.executor import GivesUp
from tfmpload.executor.failure import BadSample, ErrorPolicy
from tfmpload.executor.forks import ProcessLock
from tfmpload.plans.plan import At, HistoryPlan, Plan, Positions
from tfmpload.plans.streams.config import StreamConfig
from tfmpload.plans.streams.plan import StreamPlan
from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Branch, Spec, flatten

_BUNDLE = 64  # Statuses count in these.
_MOST_IN_GROUP = 16
_LEAST_TOKEN_BYTES = 9  # With its segment and its position.


class PackProgress(NamedTuple):
    """The inside of a position."""

    bundle: At  # The first one that is not used up.
    used: Callable[[], dict[int, int]] = dict  # By key: the used tokens of samples from there on.


class PackedPlan(HistoryPlan):
    """The positions between packed batches. `bundles` is the plan by which samples are loaded."""

    kept = 1024

    def __init__(self, config: StreamConfig, policy: ErrorPolicy) -> None:
        self.config, self.policy = config, policy
        in_bundles = dataclasses.replace(config, batch_size=_BUNDLE, drop_remainder=False)
        self.bundles = StreamPlan(in_bundles, policy, leaves_blanks=True)
        self.seed, self.batch_size = config.seed, config.batch_size
        self.is_endless, self.is_sharded = config.is_endless, config.shard_count > 1
        self.has_only_full_batches = config.drop_remainder or config.is_endless
        self.start = self.begin(0, 0, 0, PackProgress(self.bundles.start))

    def next_epoch(self, position: At) -> At:
        bundle = self.bundles.next_epoch(position.inner.bundle)
        return self.begin(position.step, bundle.epoch, 0, PackProgress(bundle))

    def copy(self) -> PackedPlan:
        return PackedPlan(self.config, self.policy)

    def lasting(self, position: At) -> At:
        inner = position.inner._replace(bundle=self.bundles.lasting(position.inner.bundle))
        return self.begin(position.step, position.epoch, position.batch_idx, inner)

    def epoch_start(self, position: At) -> At | None:
        bundle = self.bundles.epoch_start(position.inner.bundle)
        step = position.step - position.batch_idx
        return bundle and self.begin(step, position.epoch, 0, PackProgress(bundle))

    def loaded_from(self, position: At) -> tuple[Plan, At]:
        return self.bundles, position.inner.bundle

    def is_within_a_batch(self, position: At) -> bool:
        return bool(position.inner.used())


class _GaveUp(Exception):
    pass


class _Batch(NamedTuple):
    position: At
    rows: int
    pieces: list[Slices]
    bad: list[BadSample]
    after: PackProgress
    ends_epoch: bool = False

    @property
    def comes_alone(self) -> bool:
        return self.ends_epoch or bool(self.bad)


class _Pass:
    """The batches from one position to the end of its epoch."""

    def __init__(self, packer: Packer, plan: PackedPlan, position: At) -> None:
        self.plan, self._position, self._packer = plan, position, packer
        self.gives_up: GivesUp = lambda: False
        self.version = packer.prefetcher.version
        self.next_bundle: At = position.inner.bundle
        self.is_over = False  # The epoch's last bundle has come.
        self._rows = Rows(packer.pack, self._bundle, position.inner.used())
        self._filled_epoch = position.epoch  # The latest in which a sample had tokens.
        self._ahead: _Batch | Error | None = None
        self._held: _Batch | None = None  # It did not fit into the latest group.

    @property
    def position(self) -> At:
        return self._held.position if self._held else self._position

    @property
    def tokens(self) -> int:
        return self._rows.tokens

    def take(self, most: int) -> list[_Batch]:
        """The next batch, and up to `most` in all, as long as their samples have been loaded."""
        batches, self._held = [self._held or self._next()], None
        while len(batches) < most and not batches[0].comes_alone and not self._held:
            if not self._packer.prefetcher.is_ready:
                break
            try:
                batch = self._next()
            except (SampleError, StatusError) as error:
                self._ahead = error
                break
            if batch.comes_alone:
                self._held = batch
            else:
                batches.append(batch)
        return batches

    def _next(self) -> _Batch:
        """We know that a batch is the epoch's last only after trying to fill the next."""
        made, self._ahead = self._ahead or self._make(), None
        if isinstance(made, Error):
            raise made
        if not self._is_batch(made):
            made = self._instead_of(made)
        position, ends_epoch, after = self._position, False, made.after
        try:
            self._ahead = ahead = None if self.plan.is_endless else self._make()
            if ahead is not None and not self._is_batch(ahead):
                ends_epoch, after = True, PackProgress(self.next_bundle)
                made.bad.extend(ahead.bad)
        except (SampleError, StatusError) as error:
            self._ahead = error
        epoch = after.bundle.epoch if ends_epoch or self.plan.is_endless else position.epoch
        self._position = position.followed_by(epoch, after, ends_epoch=ends_epoch)
        return made._replace(position=position, ends_epoch=ends_epoch)

    def _instead_of(self, made: _Batch) -> _Batch:
        """A status from a run with smaller batches may have left too little of its epoch."""
        if (start := self._position).batch_idx:
            bundle, self.is_over = self.next_bundle, False
            self._position = At(start.history, start.step, bundle.epoch, 0, PackProgress(bundle))
            self._filled_epoch, made = bundle.epoch, self._make()
        if not self._is_batch(made):
            raise Error(
                f"Pack has {made.rows} rows left in the epoch, which is no batch. Check that "
                "load() gives tokens, and that drop_remainder=True leaves enough of them."
            )
        return made

    def _is_batch(self, made: _Batch) -> bool:
        return made.rows >= (self.plan.batch_size if self.plan.config.drop_remainder else 1)

    def _make(self) -> _Batch:
        rows, pieces = self._rows.fill(self.plan.batch_size)
        bad, self._rows.bad = self._rows.bad, []
        first, used = self._rows.place()
        return _Batch(
            self._position, rows, pieces, bad, PackProgress(first or self.next_bundle, used)
        )

    def _bundle(self) -> Bundle | None:
        if self.is_over:
            return None
        plan, position, packer = self.plan.bundles, self.next_bundle, self._packer
        if (group := packer.prefetcher.take(plan, position, self.gives_up)) is None:
            raise _GaveUp
        bundle = packer.bundles.of(group, plan, plan.span(position, 1))
        self.is_over, self.next_bundle = group.ends_epoch, plan.advance(position, 1)
        packer.note(tokens := int(bundle.lengths.sum()))
        self._check_progress(position.epoch, tokens > 0)
        return bundle

    def _check_progress(self, epoch: int, has_tokens: bool) -> None:
        """An endless source without a token would otherwise be read for ever."""
        self._filled_epoch = epoch if has_tokens else self._filled_epoch
        if len(bad := self._rows.bad) > (most := self.plan.policy.max_errors):
            raise bad[most].too_many(most, epoch)
        if epoch > self._filled_epoch + 1 and not has_tokens and not self._rows.awaits_used:
            raise Error(
                "Pack has got no token from a whole epoch. Check what load() returns, and that not "
                "every sample is excluded."
            )


class Packer:
    """A `Batcher`, for one consumer thread at a time. `capacity` counts packed batches."""

    as_sample = staticmethod(unflattened)

    def __init__(
        self, pack: Pack, prefetcher: Prefetcher, batch_size: int, capacity: int | None
    ) -> None:
        self.pack, self.prefetcher, self._batch_size = pack, prefetcher, batch_size
        self.checker = Checker(is_rowwise=True)
        self.bundles = Bundles(self.checker)
        self.batch_bytes: int | None = None
        self._capacity, self._bundle_tokens = capacity, 0.0
        self._fillers: list[Array] = []
        self._begins_pass = False
        self._most = 1  # In a group. Large batches would only be copied once more.
        self._pass: _Pass | None = None
        self._lock = ProcessLock()
        prefetcher.most_ahead = None if capacity is None else 0

    def begin_pass(self) -> None:
        self._begins_pass = True

    def take(
        self, plan: Positions, position: At, gives_up: GivesUp, most: int | None = None
    ) -> Group | None:
        with self._lock():
            own, self._pass = self._pass, None  # After any exception, the next call starts anew.
            if self._begins_pass:
                self._check_memory()
                self.prefetcher.take_up_changes()
            self._begins_pass = False
            is_same = own and own.version == self.prefetcher.version and own.plan is plan
            if own is None or not is_same or own.position != position:
                own = _Pass(self, plan, position)  # type: ignore[arg-type]
            own.gives_up = gives_up
            try:
                if gives_up():
                    return None
                batches = own.take(min(most or 1, self._most))
            except _GaveUp:
                return None
            spec, arrays = self._arrays([each for batch in batches for each in batch.pieces])
            first, count, own.version = batches[0], len(batches), self.prefetcher.version
            self._keep_to_capacity(own)
            self._pass = None if first.ends_epoch else own
            self._begins_pass |= first.ends_epoch
        shapes = [((first.rows, self.pack.length),) * len(arrays)] * count
        tables = [array.reshape(count, -1) for array in arrays]
        items = functools.partial(items_in, [batch.pieces for batch in batches])
        return Group(spec, tables, shapes, first.ends_epoch, first.bad, items, range(count))

    def pass_over(self, plan: Positions, position: At, prepare: Callable[[], object]) -> Any:
        prepare()
        self.take(plan, position, lambda: False)
        return plan.advance(position, 1)

    def behind(self, prefetcher: Prefetcher) -> Packer:
        return Packer(self.pack, prefetcher, self._batch_size, None)

    def first_spec(self, plan: Positions, position: At) -> Spec:
        if self.checker.first is None:
            self.begin_pass()
            self.take(plan, position, lambda: False)
        assert self.checker.first is not None
        return self.checker.first

    def expect(self, spec: Spec, *, is_declared: bool) -> None:
        with self._lock():
            self.checker.expect(spec, is_declared=is_declared)

    def fill(self) -> tuple[int, int]:
        (ready, capacity), own = self.prefetcher.fill(), self._pass
        if self.prefetcher.executor.in_caller or self.prefetcher.executor.buffer is None:
            return 0, 0
        size, tokens = self._batch_size * self.pack.length, self._bundle_tokens
        batches = int((ready * tokens + (own.tokens if own else 0)) / size)
        return batches, self._capacity or max(round(capacity * tokens / size), 1)

    def note(self, tokens: int) -> None:
        """Of a bundle."""
        self._bundle_tokens += (tokens - self._bundle_tokens) / (4 if self._bundle_tokens else 1)

    def _keep_to_capacity(self, own: _Pass) -> None:
        if self._capacity is not None:
            missing = self._capacity * self._batch_size * self.pack.length - own.tokens
            self.prefetcher.most_ahead = math.ceil(max(missing, 0) / max(self._bundle_tokens, 1))
            if missing > 0 and not own.is_over:
                self.prefetcher.start(own.plan.bundles, own.next_bundle)

    def _check_memory(self) -> None:
        nbytes = self.batch_bytes or self._batch_size * self.pack.length * _LEAST_TOKEN_BYTES
        if nbytes > SMALL_BYTES and 2 * nbytes > resources.available_memory():
            raise no_room(self._batch_size, nbytes)

    def _arrays(self, pieces: list[Slices]) -> tuple[Spec, list[Array]]:
        fields, checker = self.bundles.fields, self.checker
        self._fillers = self._fillers or fillers_of(self.pack, fields)
        batch = joined(self.pack.length, fields, self._fillers, pieces)
        if checker.declared is None and checker.first is not None and checker.expected is not None:
            return checker.expected, [batch[key] for key in checker.expected.tree.keys]  # type: ignore[union-attr]
        if checker.declared and isinstance(tree := checker.declared.tree, Branch):
            free = {"segment_ids", "positions", *(key for key, _, free in fields if free)}
            for key, leaf in zip(tree.keys, tree.children, strict=True):
                if key in free and not isinstance(leaf, Branch) and leaf.dtype.kind in "iuf":
                    cast = batch[key].astype(leaf.dtype)
                    batch[key] = cast if np.array_equal(cast, batch[key]) else batch[key]
        spec, arrays = flatten(batch)
        checker.adopt(spec)
        if objection := checker.objection(flatten({k: v[0] for k, v in batch.items()})[0]):
            raise SampleError(f"A packed row {objection}")
        self.batch_bytes = sum(array[0].nbytes for array in arrays) * self._batch_size
        self._most = _MOST_IN_GROUP if self.batch_bytes <= SMALL_BYTES else 1
        assert checker.expected is not None
        return checker.expected, arrays
