"""The plan for a stream or a `Mix`. Its batches are cut from the items as those are read."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.plans.plan import At, HistoryPlan, Identity, Plan, Span, rows_of_shard
from tfmpload.plans.sampler import with_every_sample
from tfmpload.plans.streams.config import (
    BLANK,
    LanePlace,
    LazyPlace,
    Places,
    Progress,
    StreamConfig,
    known,
    worked_out,
)
from tfmpload.plans.streams.cutter import MOST_AHEAD, Batch, Track, check_repeatable
from tfmpload.plans.streams.reader import PartReader
from tfmpload.samples.hashing import derive_key
from tfmpload.samples.items import DRAW, EPOCH, OWN_EPOCH, SOURCE, Item, Items, index_of


class StreamPlan(HistoryPlan, Plan):
    """With `leaves_blanks`, a bad item's stand-in is no other item, but `BLANK`."""

    kept = 4 * MOST_AHEAD

    def __init__(
        self, config: StreamConfig, policy: ErrorPolicy, *, leaves_blanks: bool = False
    ) -> None:
        self.config, self.policy, self.leaves_blanks = config, policy, leaves_blanks
        self.seed, self.batch_size = config.seed, config.batch_size
        self.is_endless, self.is_sharded = config.is_endless, config.shard_count > 1
        self.has_only_full_batches = config.drop_remainder
        self.stride = config.batch_size * config.hosts_of_a_batch
        self.length = config.length  # The items that an epoch delivers.
        if config.length is not None:
            self.length = config.length - config.length % self.stride * config.drop_remainder
            self.steps = -(-self.length // self.stride)
        self.start = self.begin(0, 0, 0, self.afresh(0))
        self._track: Track | None = None
        self._has_read = False
        self._repeatable: set[int] = set()  # The sources that have been tried.

    @property
    def item_bytes(self) -> int:
        return track.batch_bytes if (track := self._track) else 0

    def expected_steps(self) -> int | None:
        """An iterable's `len` may be an estimate, so it decides nothing else."""
        if self.config.is_mix or (length := self.config.streams[0].stated_length()) is None:
            return super().expected_steps()
        return length // self.stride if self.config.drop_remainder else -(-length // self.stride)

    def attach(self, position: At, buffer: Buffer) -> bool:
        if is_new := self._track is None or not self._track.reaches(position, buffer):
            self.detach()
            for lane in list(buffer.pinned):  # Ctrl-C may have left one behind.
                buffer.unpin(lane)
            self._track = Track(self, position, buffer)
        assert self._track is not None
        self._track.move_to(position.step)
        return is_new

    def detach(self) -> None:
        track, self._track = self._track, None
        if track is not None:
            track.close()

    def awaited(self, position: At) -> PartReader | None:
        track, self._has_read = self._track, True
        assert track is not None
        if (lane := track.cut_up_to(position.step + 1)) is None and track.end <= position.step:
            error, buffer = track.error, track.buffer
            self.detach()  # The next read tries again.
            if error is not None:
                raise error
            self.attach(position, buffer)  # The epoch is over, and this is the next one.
            return self.awaited(position)
        return lane

    def is_known(self, position: At) -> bool:
        if (track := self._track) is not None:
            track.cut_up_to(position.step + 1)
        return track is not None and position.step < track.end

    def check_resumable(
        self, position: At, running: Callable[[], AbstractContextManager[Any]], *, anywhere: bool
    ) -> None:
        """Only a status asks for this, as a second reading would take items away from a queue."""
        if len(self._repeatable) == len(self.config.streams):
            return
        for source, lanes in enumerate(self.places(position.inner).sources):
            places = [each for each in lanes.values() if isinstance(each, LanePlace)]
            begun = [each for each in places if self._has_read and (each.offset[1] or each.share)]
            if source not in self._repeatable and (own := begun or places * anywhere):
                with running() as (executor, buffer):
                    check_repeatable(self.config, source, own[0], executor, buffer)
                self._repeatable.add(source)

    def afresh(self, epoch: int, earlier: LazyPlace | None = None) -> Progress:
        """An iterable is then as it was at the `earlier` place."""
        start = self.config.start_of(epoch)
        before = self.places(Progress(earlier)) if earlier else start
        for lanes, old in zip(start.sources, before.sources, strict=True):
            if isinstance(old.get(0), LanePlace):
                lanes[0] = lanes[0]._replace(carried=old[0].carried)
        return Progress(known(start))

    def copy(self) -> StreamPlan:
        return StreamPlan(self.config, self.policy, leaves_blanks=self.leaves_blanks)

    def epoch_start(self, position: At) -> At | None:
        if self.is_endless or self.config.carries_on:
            return None
        inner = self.afresh(position.epoch, position.inner.place)
        return self.begin(position.step - position.batch_idx, position.epoch, 0, inner)

    def whole_epoch(self, position: At, policy: ErrorPolicy) -> tuple[Plan, At]:
        plan = StreamPlan(with_every_sample(self.config), policy)
        return plan, plan.start

    def places(self, progress: Progress) -> Places:
        place = worked_out(progress.place)
        return place if isinstance(place, Places) else Places((place,))

    def left(self, progress: Progress) -> float:
        """The items that the epoch has still to deliver, where a `Mix` has a length."""
        if self.length is None:
            return float("inf")
        left = max(self.length - progress.samples, 0)
        return left - left % self.stride * self.config.drop_remainder

    def is_midway(self, position: At) -> bool:
        return position.batch_idx > 0 or (position.inner.samples > 0 and not self.is_endless)

    def remaining(self, position: At) -> int | None:
        if self.length is None:
            return super().remaining(position)
        return -(-int(self.left(position.inner)) // self.stride)

    def next_epoch(self, position: At) -> At:
        config, progress, epoch = self.config, position.inner, position.epoch + 1
        if config.is_mix and config.is_endless:
            raise TypeError("A Mix without a length has no epoch to skip. Give it a length.")
        if config.carries_on:
            inner = progress._replace(samples=0, skip=progress.skip + int(self.left(progress)))
        else:
            inner = self.afresh(epoch, progress.place)
        return self.begin(position.step, epoch, 0, inner)

    def span(self, position: At, most: int) -> Span:
        """Only for a position that is known."""
        assert self._track is not None
        self._track.cut_up_to(position.step + most)
        batches = [(planned := self._track.batches)[position.step]]
        while len(batches) < most and not batches[0].comes_alone:
            following = planned.get(position.step + len(batches))
            if following is None or following.comes_alone:
                break
            batches.append(following)
        del batches[1 << len(batches).bit_length() - 1 :]  # So that slots have few sizes.
        hosts = self.config.hosts_of_a_batch
        own = rows_of_shard(len(batches[0].items), self.config.shard_index % hosts, hosts)
        return self._span(batches, *own)

    def items_at(self, position: At) -> Items | None:
        """Those of a global batch that has just been delivered, if they are still held."""
        batch = self._track and self._track.batches.get(position.step)
        return batch.items if batch else None

    def example(self, position: At) -> Span:
        assert self._track is not None
        span = self._span([self._track.batches[position.step]], 0, 1)
        return span._replace(ends_epoch=False, unread=())

    def rows_of_every_batch(self) -> int | None:
        is_full = self.is_endless or (self.length is not None and self.length % self.stride == 0)
        return self.batch_size if is_full else super().rows_of_every_batch()

    def stand_in(self, span: Span, row: int, bad: Collection[Item]) -> Item | None:
        """A later item, or one of the same batch. It is from the same source if that has any."""
        own = span.indices.item(row)
        if self.leaves_blanks:
            return (*own[:-1], BLANK)
        tried = {(item[SOURCE], index_of(item)) for item in bad}
        peers = span.peers[row // span.size].tolist()
        peers = [peer for peer in peers if (peer[SOURCE], index_of(peer)) not in tried]
        peers = [peer for peer in peers if peer[SOURCE] == own[SOURCE]] or peers
        key = derive_key(self.seed, "replace", own[DRAW], len(bad))
        return (own[DRAW], *peers[key % len(peers)][1:]) if peers else None

    def identify(self, index: Item, epoch: int) -> Identity:
        epoch = index[EPOCH] if epoch == OWN_EPOCH else epoch
        return Identity(self.config.name(index), index_of(index), epoch)

    def _span(self, batches: list[Batch], first: int, size: int) -> Span:
        position, config = batches[0].position, self.config
        items = Items.joined([each.items[first : first + size] for each in batches])
        # The items bring their own draws. These are for `collate`.
        if config.is_endless:
            epoch, key = OWN_EPOCH, derive_key(self.seed, "host", config.shard_index)
        else:
            epoch = position.epoch
            key = derive_key(self.seed, "epoch", 0 if config.same_each_epoch else epoch)
        number = (key >> 2) + position.inner.samples + first
        ends_epoch, peers = batches[0].ends_epoch, [each.peers or each.items for each in batches]
        rows = len(batches), size, items, number, self.stride
        return Span(position, epoch, *rows, ends_epoch, peers, batches[0].unread)
