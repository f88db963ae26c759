"""The parent's side of `Pack`: an ordered stage behind the loading of bundles of samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tfmpload.batching.bad_samples import BadSample
from tfmpload.batching.checker import Checker
from tfmpload.batching.group import Group
from tfmpload.batching.layout import SMALL_BYTES
from tfmpload.errors import Error, SampleError, StatusError
from tfmpload.executor.executor import GivesUp
from tfmpload.executor.forks import ProcessLock
from tfmpload.order.plan import Plan, Span
from tfmpload.samples.arrays import Array
from tfmpload.samples.spec import Branch, Spec, flatten
from tfmpload.streams.flow import Flow
from tfmpload.streams.pack import Fields, Pack, fields_of
from tfmpload.streams.plan import FlowPlan, item_key
from tfmpload.streams.prefetch import FlowPrefetcher
from tfmpload.streams.rows import Bundle, Piece, Rows, Sample, joined
from tfmpload.streams.trail import At, TrailPlan

_BUNDLE = 64
_MOST_IN_GROUP = 16


class Packed(NamedTuple):
    """The inside of a position."""

    bundle: At  # The first one that is not used up.
    keys: tuple[int, ...] = ()  # The `item_key`s of the samples from there on that have been used,
    used: tuple[int, ...] = ()  # and how many of their tokens.


class PackedPlan(TrailPlan):
    """`bundles` is the plan by which the samples are loaded."""

    kept = 1024

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        in_bundles = dataclasses.replace(flow, batch_size=_BUNDLE, drop_remainder=False)
        self.bundles = FlowPlan(in_bundles, leaves_blanks=True)
        self.seed, self.batch_size = flow.seed, flow.batch_size
        self.is_endless, self.is_sharded = flow.is_endless, flow.shard_count > 1
        self.has_only_full_batches = flow.drop_remainder or flow.is_endless
        self.start = self.begin(0, 0, 0, Packed(self.bundles.start))

    def next_epoch(self, position: At) -> At:
        bundle = self.bundles.next_epoch(position.inner.bundle)
        return self.begin(position.step, bundle.epoch, 0, Packed(bundle))

    def span(self, position: At, most: int) -> NoReturn:
        raise NotImplementedError("Only bundles are loaded.")

    def stand_in(self, span: Span, row: int, bad: Collection[Any]) -> None:
        return None


class _GaveUp(Exception):
    pass


class _Made(NamedTuple):
    rows: list[list[Piece]]
    bad: list[BadSample]
    after: Packed


class _Batch(NamedTuple):
    position: At
    rows: list[list[Piece]]
    bad: list[BadSample]
    ends_epoch: bool

    @property
    def comes_alone(self) -> bool:
        return self.ends_epoch or bool(self.bad)


class _Pass:
    """The batches from one position to the end of its epoch."""

    def __init__(self, packing: Packing, plan: PackedPlan, position: At) -> None:
        self.plan, self._position = plan, position
        self.gives_up: GivesUp = lambda: False
        self._packing, self._rows = packing, Rows(packing.pack, self._bundle)
        self._next_bundle, keys, used = position.inner
        self._used = dict(zip(keys, used, strict=True))  # Of samples that have not come yet.
        self._is_over = False
        self._filled_epoch = position.epoch  # The latest in which a sample had tokens.
        self._ahead: _Made | Error | None = None
        self._held: _Batch | None = None  # It did not fit into the latest group.

    @property
    def position(self) -> At:
        return self._held.position if self._held else self._position

    def take(self, most: int) -> list[_Batch]:
        """The next batch, and up to `most` in all, as long as their samples have been loaded."""
        batches, self._held = [self._held or self._next()], None
        while len(batches) < most and not batches[0].comes_alone and not self._held:
            if not self._packing.bundles.is_ready:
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
        """Whether it ends the epoch, only the one after it shows."""
        made, self._ahead = self._ahead or self._make(), None
        if isinstance(made, Error):
            raise made
        if not self._is_batch(made):
            raise Error(
                f"Pack has {len(made.rows)} rows left in the epoch, which is no batch. Check that "
                "load() gives tokens, and that drop_remainder=True leaves enough of them."
            )
        position, ends_epoch, after = self._position, False, made.after
        try:
            self._ahead = ahead = None if self.plan.is_endless else self._make()
            if ahead is not None and not self._is_batch(ahead):
                ends_epoch, after = True, Packed(self._next_bundle)
                made.bad.extend(ahead.bad)
        except (SampleError, StatusError) as error:
            self._ahead = error
        epoch = after.bundle.epoch if ends_epoch or self.plan.is_endless else position.epoch
        self._position = position.followed_by(epoch, after, ends_epoch=ends_epoch)
        return _Batch(position, made.rows, made.bad, ends_epoch)

    def _is_batch(self, made: _Made) -> bool:
        return len(made.rows) >= (self.plan.batch_size if self.plan.flow.drop_remainder else 1)

    def _make(self) -> _Made:
        source, rows = self._rows, list[list[Piece]]()
        while len(rows) < self.plan.batch_size and (row := source.next_row()):
            rows.append(row)
        bad, source.bad = source.bad, []
        touched = [each for bundle in source.bundles for each in bundle.samples if each.used]
        keys = (*self._used, *[each.key for each in touched])
        used = (*self._used.values(), *[each.used for each in touched])
        first = source.bundles[0].position if source.bundles else self._next_bundle
        return _Made(rows, bad, Packed(first, keys, used))

    def _bundle(self) -> Bundle | None:
        if self._is_over:
            return None
        plan, position = self.plan.bundles, self._next_bundle
        if (group := self._packing.bundles.take(plan, position, self.gives_up)) is None:
            raise _GaveUp
        span = plan.span(position, 1)
        texts, data, lengths = (column.tolist() for column in group.first())
        for text in dict.fromkeys(filter(None, texts)):
            self._packing.check(text, plan, span, texts.index(text))
        keys, used = list(map(item_key, span.indices.tolist())), self._used
        counts = [used.pop(key, 0) for key in keys] if used else [0] * len(keys)
        samples = list(map(Sample, keys, data, lengths, counts))
        for bad in group.bad_samples:
            row = bad.key[2] - span.first_draw  # What could not be read has no row.
            sample = samples[row if 0 <= row < len(samples) else 0]
            sample.bad = [*sample.bad, bad]
        self._is_over, self._next_bundle = group.ends_epoch, plan.advance(position, 1)
        self._check_progress(position.epoch, any(lengths) or any(counts))
        return Bundle(position, samples)

    def _check_progress(self, epoch: int, has_tokens: bool) -> None:
        """An endless source without a token would otherwise be read for ever."""
        self._filled_epoch = epoch if has_tokens else self._filled_epoch
        if len(bad := self._rows.bad) > (most := self._packing.max_errors):
            raise bad[most].too_many(most, epoch)
        if epoch > self._filled_epoch + 1 and not has_tokens:
            raise Error("Pack has got no token from a whole epoch. Check what load() returns.")


class Packing:
    """Stands in a `Prefetcher`'s place, for one consumer thread at a time."""

    hooks = None

    def __init__(
        self, pack: Pack, bundles: FlowPrefetcher, max_errors: int, batch_size: int
    ) -> None:
        self._batch_size = batch_size
        self.pack, self.bundles, self.max_errors = pack, bundles, max_errors
        self.executor, self.fill = bundles.executor, bundles.fill
        self._may_have_changed = False  # The user's code or data, since `_pass` has loaded.
        self.checker = Checker(is_rowwise=True)
        self.batch_bytes: int | None = None
        self._most = 1  # In a group. Large batches would only be copied once more.
        self._fields: Fields = ()
        self._pass: _Pass | None = None
        self._lock = ProcessLock()

    def take(
        self, plan: Plan, position: At, gives_up: GivesUp, most: int | None = None
    ) -> Group | None:
        assert isinstance(plan, PackedPlan)
        with self._lock():
            own, self._pass = self._pass, None  # After any exception, the next call starts anew.
            if self._may_have_changed and self.bundles.take_up_changes():
                own = None
            self._may_have_changed = False
            if own is None or own.plan is not plan or own.position != position:
                own = _Pass(self, plan, position)
            own.gives_up = gives_up
            try:
                if gives_up():
                    return None
                batches = own.take(min(most or 1, self._most))
            except _GaveUp:
                return None
            spec, arrays = self._arrays([row for batch in batches for row in batch.rows])
            first, count = batches[0], len(batches)
            self._pass = None if first.ends_epoch else own
            self._may_have_changed |= first.ends_epoch
        shapes = [((len(first.rows), self.pack.length),) * len(arrays)] * count
        tables = [array.reshape(count, -1) for array in arrays]
        return Group(spec, tables, shapes, first.ends_epoch, first.bad)

    def begin_pass(self) -> None:
        self._may_have_changed = True

    def check_resumable(self, plan: Plan, position: At, *, anywhere: bool = False) -> None:
        assert isinstance(plan, PackedPlan)
        is_begun = anywhere or bool(position.inner.keys)
        self.bundles.check_resumable(plan.bundles, position.inner.bundle, anywhere=is_begun)

    def start(self, plan: Plan, position: At, *, loads: bool = True) -> None:
        assert isinstance(plan, PackedPlan)
        if self._pass is None or self.executor.buffer is None:
            self.bundles.start(plan.bundles, position.inner.bundle, loads=loads)

    def use_params(self, params: str) -> bool:
        if are_new := self.bundles.use_params(params):
            self._pass = None
        return are_new

    def close(self) -> None:
        self._pass = None
        self.bundles.close()

    def first_spec(self, plan: Plan, position: At) -> Spec:
        if self.checker.first is None:
            self.take(plan, position, lambda: False)
        assert self.checker.first is not None
        return self.checker.first

    def expect(self, spec: Spec, *, is_declared: bool) -> None:
        with self._lock():
            self.checker.expect(spec, is_declared=is_declared)

    def check(self, text: str, plan: FlowPlan, span: Span, row: int) -> None:
        """Raises unless the sample has the keys and dtypes of the first."""
        fields = fields_of(text)
        self._fields = self._fields or fields
        own, usual = (", ".join(f"{k} {t}" for k, t, _ in each) for each in (fields, self._fields))
        if own != usual:
            name, index, epoch = plan.identify(span.indices[row], span.epoch)
            message = f"{name} has {own}; the others have {usual}.\nReturn one kind from load()."
            raise SampleError(message, index, None, epoch)

    def _arrays(self, rows: list[list[Piece]]) -> tuple[Spec, list[Array]]:
        batch, checker = joined(self.pack, self._fields, rows), self.checker
        if checker.declared and isinstance(tree := checker.declared.tree, Branch):
            free = {"segment_ids", "positions", *(key for key, _, free in self._fields if free)}
            for key, leaf in zip(tree.keys, tree.children, strict=True):
                if key in free and not isinstance(leaf, Branch) and leaf.dtype.kind in "iuf":
                    cast = batch[key].astype(leaf.dtype)
                    batch[key] = cast if np.array_equal(cast, batch[key]) else batch[key]
        spec, arrays = flatten(batch)
        if checker.first is None or checker.declared is not None:
            checker.adopt(spec)
            if objection := checker.objection(flatten({k: v[0] for k, v in batch.items()})[0]):
                raise SampleError(f"A packed row {objection}")
        self.batch_bytes = sum(array[0].nbytes for array in arrays) * self._batch_size
        self._most = _MOST_IN_GROUP if self.batch_bytes <= SMALL_BYTES else 1
        assert checker.expected is not None
        return checker.expected, arrays
