"""The one record of where the consumer is, and the rules for where the next pass begins.

docs/reference.md has those rules as a table. Several passes may be open at once. The loader's
position is that of the one which has delivered last.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from tfmpload.chunks.bad_samples import BadSampleLog, no_batch_left
from tfmpload.chunks.layout import Group
from tfmpload.cursor.passes import Bookmark, Consumer, Pass, ReadBatch
from tfmpload.cursor.status.fields import Place
from tfmpload.errors import StatusError
from tfmpload.executor.failure import BadSample
from tfmpload.plans.plan import Positions
from tfmpload.system.locks import new_lock

_MOST_EPOCHS = 1000  # No consumer lags so many epochs behind the loader's reader.


class DeliveryCounter(Protocol):
    """Counts the batches that leave their groups outside of Python."""

    def read(self) -> tuple[int, int] | None:
        """The number of the pass that has delivered last since `clear`, and its batches."""

    def clear(self) -> None: ...

    def end_passes(self) -> None:
        """Ends all that have begun, also in the middle of a group."""


class Cursor:
    """Any thread may call it. It loads nothing.

    `on_move` is called when another pass takes over, with the number of batches that had been read
    in a group and not delivered.
    """

    PASS_NUMBERS = 1 << 19

    def __init__(
        self,
        plan: Positions,
        max_errors: int,
        on_move: Callable[[int], None],
        *,
        same_each_epoch: bool,
    ) -> None:
        self.counter: DeliveryCounter | None = None
        self.bad_samples = BadSampleLog()
        self._max_errors, self._on_move = max_errors, on_move
        self._same_each_epoch = same_each_epoch
        self._lock = new_lock()
        self._numbers = itertools.count()
        self._open = weakref.WeakValueDictionary[int, Pass]()  # Those that no seek has ended.
        self.is_halted = False
        self.excluded_count = 0  # Each may empty one more batch.
        self.current = self._new_pass(Place(plan, plan.start), Consumer())

    # Where the consumer is.

    def place(self) -> Place:
        with self._lock:
            return self._synced().place(self.current.consumed)

    def exact_place(self) -> Place:
        """Raises StatusError if batches may be on their way to a consumer that doesn't count."""
        with self._lock:
            place, consumer = self.place(), self.current.consumer
            is_uncertain = consumer.holder and consumer.taken is None and self.current.read
        if is_uncertain and (consumer.is_open() or place.plan.is_midway(place.position)):
            raise StatusError(
                f"The loader is read through {consumer.holder}, which holds batches that your loop "
                "has not got yet. A resume from here would skip them. After prefetch, map or a "
                "strategy, loop over dataset.trackable.follow(batches). To shuffle or batch, use "
                "the arguments of make_dataset."
            )
        return place

    def held_batches(self) -> list[ReadBatch]:
        """Those that have been read, and that the consumer has not got yet."""
        with self._lock:
            own = self._synced()
            return list(own.batches_in(own.consumed, own.read))

    def trained_batches(self) -> list[ReadBatch]:
        """Those of the latest step of `fit`. There are none if that can't be told."""
        with self._lock:
            consumer = self.current.consumer
            if not consumer.is_training or (taken := consumer.taken) is None:
                return []
            return list(self.current.batches_in(taken - consumer.at_once, taken))

    def step_of(self, batch: ReadBatch) -> int:
        with self._lock:
            return self.current.plan.global_step(self.current.position(batch.before))

    def forget_batches(self) -> None:
        """Their items may lie in shared memory."""
        with self._lock:
            for own in (self.current, *self._open.values()):
                own.recent.clear()

    def is_open(self, own: Pass) -> bool:
        return self._open.get(own.number) is own

    def next_pass(self, *, repeats: bool) -> Bookmark:
        """Where a pass would begin now. Nothing moves."""
        with self._lock:
            if self._synced().is_untouched:
                return Bookmark(self.current)
            return Bookmark(self._new_pass(self._next_place(repeats), Consumer()))

    # Beginning a pass.

    def open(self, consumer: Consumer) -> bool:
        """A new loop is about to read. False if it only serves a consumer that has a claim."""
        with self._lock:
            own = self._synced()
            if own.consumer.has_claim and not own.read and not consumer.has_claim:
                return False
            if own.is_untouched:
                own.consumer = consumer
            else:
                self._go_on(consumer)
            return True

    def return_to(self, own: Pass) -> None:
        """Its loop reads on, after others may have had a turn."""
        with self._lock:
            if self._synced() is not own and self.is_open(own):
                self._take_over(own)

    def begin_epoch(self) -> Bookmark | None:
        """For a reader: the first of a pass, or the next under `repeat`. None if it is to end."""
        with self._lock:
            if self.is_halted:
                return None
            own, consumer = self._synced(), self.current.consumer
            is_left = own.read > (own.epoch_end if consumer.repeats else 0)
            # Not every loop announces itself: one in a tf.function does so only as it is traced.
            if consumer.taken is None and not consumer.has_claim:
                own = self._go_on(dataclasses.replace(consumer)) if is_left else own
            elif is_left or not (consumer.has_claim or consumer.is_open()):
                own = self._go_on(Consumer())
            return Bookmark(own, own.epoch_end)

    @contextlib.contextmanager
    def aside(self, consumer: Consumer, *, is_look: bool) -> Iterator[None]:
        """For a pass that moves the loader only by the whole epochs that it reads.

        A look starts where the next pass would, and never moves it. Any other starts with an epoch,
        and leaves the place of a loop alone that may go on.
        """
        with self._lock:
            home, start = self._synced(), self._next_place(consumer.repeats or not is_look)
            plan, position, _ = start
            is_midway = plan.is_midway(position)
            keeps_place = is_look or is_midway or home.consumer.repeats or home.consumer.has_claim
            if not is_look and plan.is_endless:
                start = Place(plan, plan.start)
            elif not is_look and keeps_place:
                start = home.evaluated_to or (_next_epoch(start) if is_midway else start)
            own = self._take_over(self._new_pass(_unasked(start), consumer))
            own.is_aside = keeps_place
        try:
            yield
        finally:
            with self._lock:
                self._synced()
                if self._open.pop(own.number, None) is own:  # Otherwise a seek has come between.
                    end = None if is_look or plan.is_endless else own.after_whole_epochs()
                    if end is not None and keeps_place:
                        home.evaluated_to, end = end, None
                    self._take_over(home if end is None else self._new_pass(end, Consumer()))

    # Setting the position.

    def seek(self, place: Place) -> Bookmark:
        """Ends all open passes. A consumer that reads on under `repeat` goes on from here."""
        with self._lock:
            old, consumer = self._synced(), self.current.consumer
            if consumer.taken is not None:
                consumer.taken = 0 if consumer.taken >= old.delivered else None
            self._open.clear()
            if self.counter:
                self.counter.end_passes()
            return Bookmark(self._take_over(self._new_pass(place, consumer)))

    def restart(self, drain: Callable[[], object]) -> None:
        """Takes back what has been read ahead of a consumer that counts. A sampler is asked anew.

        `drain` reads the consumer's iterator to its end, as under `halted`.
        """
        with self.halted():
            with self._lock:
                old = self._synced()
                count = old.consumed
                old.restarted = count, self.seek(_unasked(old.place(count))).own
                old.consumer.taken = 0 if old.consumer.holder else None
            drain()

    @contextlib.contextmanager
    def halted(self) -> Iterator[None]:
        """No epoch begins meanwhile, so a `repeat` ends."""
        self.is_halted = True
        try:
            yield
        finally:
            self.is_halted = False

    # Reading.

    def hand_over(self, reader: Bookmark, group: Group, *, is_counted: bool) -> bool:
        """Moves the reader past the group. False if its pass has been ended meanwhile.

        The position moves too, unless the group `is_counted` by the `DeliveryCounter`.
        """
        with self._lock:
            if not self.is_open(reader.own):
                return False
            own = reader.own
            if group.bad_samples or not group.shapes:
                self._tolerate(reader, group)
            if own is not self.current or not is_counted:
                self._synced()
                self._switch_to(own)
            recent, taken = own.recent, own.consumer.taken
            done = reader.count if taken is None else taken - own.consumer.at_once
            while recent and recent[0][0] + len(recent[0][1]) <= done:
                recent.popleft()
            recent.append((reader.count, group.shapes, group.indices_of, group.numbers))
            own.read = reader.count = reader.count + len(group.shapes)
            if not is_counted:
                own.delivered = reader.count
                own.position(reader.count)  # While a stream still knows it.
            return True

    def _synced(self) -> Pass:
        """The current pass, after taking over what the counter knows."""
        latest = self.counter.read() if self.counter else None
        if latest is not None and (own := self._open.get(latest[0])) is not None:
            self.current, own.delivered = own, max(own.delivered, latest[1])
        return self.current

    def _next_place(self, repeats: bool) -> Place:
        last = self._last_pass()
        if last is None:
            return self.current.origin
        plan, position, _ = place = last.place(last.consumed)
        if plan.is_endless:
            return last.origin if self._same_each_epoch else place
        if not plan.is_midway(position):
            return _unasked(place) if last.read > last.consumed else place
        goes_on = repeats and last.consumer.repeats and not self._same_each_epoch
        return place if goes_on else _next_epoch(place)

    def _last_pass(self) -> Pass | None:
        return self.current.before if self.current.is_look else self.current

    def _go_on(self, consumer: Consumer) -> Pass:
        own = self._new_pass(self._next_place(consumer.repeats), consumer)
        if (last := self._last_pass()) is not None:
            own.before, last.before = last, None
        return self._take_over(own)

    def _new_pass(self, origin: Place, consumer: Consumer) -> Pass:
        own = Pass(next(self._numbers) % self.PASS_NUMBERS, origin, consumer)
        self._open[own.number] = own
        return own

    def _take_over(self, own: Pass) -> Pass:
        old = self.current
        undelivered, old.given_up = old.read - max(old.delivered, old.given_up), old.read
        self._switch_to(own)
        self._on_move(max(undelivered, 0))
        return own

    def _switch_to(self, own: Pass) -> None:
        self.current = own
        if self.counter:
            self.counter.clear()

    def _tolerate(self, reader: Bookmark, group: Group) -> None:
        own, samples, epoch = reader.own, group.bad_samples, reader.epoch
        room = max(self._max_errors - reader.place.bad_samples, 0)
        for sample in samples[:room]:
            self.bad_samples.note(sample)
        if len(samples) > room:
            raise samples[room].too_many(self._max_errors, epoch)
        if not group.shapes:
            self._check_empty(reader, samples, ends_epoch=group.ends_epoch)
        own.bad.setdefault(epoch, []).extend([own.steps(reader.count)] * len(samples))
        own.bad.pop(epoch - _MOST_EPOCHS, None)
        if not group.shapes:
            own.empty.append(reader.count)

    def _check_empty(
        self, reader: Bookmark, samples: Sequence[BadSample], *, ends_epoch: bool
    ) -> None:
        """A reader that goes on through the epochs must not look for a good sample for ever."""
        in_a_row = reader.own.steps(reader.count) - reader.own.steps(reader.count - 1)
        is_hopeless = (
            reader.own.plan.is_endless and in_a_row > self._max_errors + self.excluded_count
        )
        if is_hopeless or (ends_epoch and in_a_row > reader.batch_idx):
            raise no_batch_left(samples)


def _next_epoch(place: Place) -> Place:
    return Place(*place.plan.after_epoch(place.position))


def _unasked(place: Place) -> Place:
    return Place(*place.plan.unasked(place.position), place.bad_samples)
