"""Opens a part of a stream in a worker: under its seeds, and as the earlier passes have left it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfmpload.checks import is_a
from tfmpload.errors import shown
from tfmpload.executor.functions import Function
from tfmpload.plans.streams import hugging_face
from tfmpload.plans.streams.comparing import Leaves, Likeness, leaves_of, likeness
from tfmpload.plans.streams.replica import Carried, Changes, Replica
from tfmpload.plans.streams.seeds import UserSeeds
from tfmpload.plans.streams.stream import itself
from tfmpload.samples import draws
from tfmpload.samples.items import DRAW, Item
from tfmpload.script import files
from tfmpload.script.generators import Generators
from tfmpload.script.kinds import SEED_BYTES
from tfmpload.script.walk import Reach
from tfmpload.sources.columns import is_sized

_COMPARED_ITEMS = 32
_WATCHED_ITEMS = 4
_NOT_ITEMS = (str, bytes, Mapping, set, frozenset, type(None))
_TORCH_WORKER = "torch.utils.data._utils.worker"


class Unrepeatable(Exception):
    """The part doesn't give the items that it has to. The text goes on from "Reading item 3"."""


class StreamCode:
    """One stream as a worker has it. Without `generators`, `read` is not seeded."""

    def __init__(
        self,
        name: str,
        parts: Sequence[Any],
        read: Function,
        generators: Generators | None = None,
        seeds: UserSeeds | None = None,
    ) -> None:
        self.name, self.parts, self.read = name, parts, read
        self.generators, self.seeds = generators, seeds

    def outlasts_a_pass(self, iterable: Any) -> bool:
        """Whether `read` has returned an object that it keeps, and will return again."""
        if len(self.parts) > 1 or is_sized(iterable):
            return False
        if files.is_standard(type(iterable).__module__):
            return False
        return any(visit.value is iterable for visit in Reach({"read": self.read}).visits)


class Opener:
    """Opens one part for one epoch, as often as it is asked to.

    `head_of` gives the part as an item, for an epoch's draws. `beat` tells the worker's watcher
    that a step is done.
    """

    def __init__(
        self,
        code: StreamCode,
        part: Callable[[], Any],
        seeding: tuple[int, int, Callable[[int], Item]],
        carried: Carried,
        beat: Callable[[], object],
    ) -> None:
        self.code, self.carried, self.beat = code, carried, beat
        self._part, (self.loader_seed, self._epoch, self._head_of) = part, seeding
        self.replica: Replica | None = None  # Of the latest `open`.

    def seed(self, epoch: int | None = None) -> None:
        if self.code.generators is not None:
            self._enter(self.code.generators, self._epoch if epoch is None else epoch)
        if self.code.seeds is not None:
            self.code.seeds.undo_seeding()

    def open(self) -> Any:
        """The iterable, with the generators seeded for it."""
        self.seed()
        if isinstance(iterable := self.code.read(self._part()), _NOT_ITEMS):
            raise TypeError(
                f"read() must yield items, or return a list of them, not {shown(iterable)}."
            )
        if not self.code.outlasts_a_pass(iterable):
            return iterable
        self._original = iterable
        self.replica = self._replica(self._changes(), self._epoch)
        return self.replica.iterable

    def items_of(self, iterable: Any) -> Iterator[Any]:
        """A torch `IterableDataset` is told that it is the only worker."""
        is_torch = is_a(iterable, "torch.utils.data", "IterableDataset")
        if is_torch and not hugging_face.is_dataset(iterable):
            return OnlyWorker(iterable, self._head_of(self._epoch)[DRAW] % 2**31)
        return iter(iterable)  # type: ignore[no-any-return]

    def repeats(self) -> Likeness:
        """Reads the first items twice."""
        return likeness(self._first(self.open()), self._first(self.open()))

    def starts_afresh(self) -> bool:
        """For a pass without an item. True if an earlier one has only used the iterable up."""
        if self.replica is None or not self._epoch or self.carried[:2] == (self._epoch, "{}"):
            return False
        self.carried = self.carried._replace(epoch=self._epoch, changes="{}")
        return True

    def carried_on(self) -> Carried:
        """For the next epoch, once the latest `open` has been read to its end."""
        if (replica := self.replica) is None:
            return self.carried
        changes, is_whole = replica.changes()
        is_known = self.carried.epoch and _counters(changes) == json.loads(self.carried.changes)
        if not is_whole and (is_known or self.carried.reseeds):
            changes = _counters(changes)
        elif not is_whole:
            if (found := self._carriable(replica, changes, self._epoch + 1)) is None:
                raise Unrepeatable(
                    "found that a pass changes the iterable in a way that decides the next pass, "
                    "and that can't be taken to another worker or a resume. Count the epochs in a "
                    "plain attribute, or take the epoch from tfmpload.sample_info().epoch."
                )
            changes = found
        return self.carried._replace(epoch=self._epoch + 1, changes=json.dumps(changes))

    def _carriable(self, used: Replica, changes: Changes, epoch: int) -> Changes | None:
        """Those with which a new copy begins this epoch as the used one does, if any.

        They are not all that has changed. A flag must not say that a cache is full, for one.
        """

        def first_with(own: Changes) -> list[Leaves] | None:
            with contextlib.suppress(Exception):
                return self._first(self._replica(own, epoch).iterable)
            return None

        self.seed(epoch)
        self._tell_epoch(used.iterable, epoch)
        if not (expected := self._first(used.iterable)):
            return {}
        for own in (counters := _counters(changes), changes, {}):
            if first_with(own) == expected:
                return own
        return None if first_with(counters) == first_with(counters) else counters

    def _changes(self) -> Changes:
        """Those of the passes before this one. A pass that was left counts as begun."""
        epoch, text, _ = self.carried if self.carried.epoch <= self._epoch else Carried()
        changes, step = json.loads(text), None
        while epoch < self._epoch:
            before, changes, epoch = changes, self._begun(changes, epoch), epoch + 1
            earlier_step, step = step, _step(before, changes)
            if step is not None and (not step or step == earlier_step):
                left = self._epoch - epoch  # Only counters move, so the rest is arithmetic.
                return changes | {path: changes[path] + left * by for path, by in step.items()}
        return changes  # type: ignore[no-any-return]

    def _begun(self, changes: Changes, epoch: int) -> Changes:
        """With what changes as a pass begins. A value that moves on with each item is a cursor."""
        replica = self._replica(changes, epoch)
        items, seen = self.items_of(replica.iterable), [changes]
        for _ in itertools.islice(items, _WATCHED_ITEMS):
            seen.append(replica.changes()[0])
            self.beat()
        first, last = seen[min(1, len(seen) - 1)], seen[-1]
        moving = {path for path in last if last[path] != first.get(path)}
        for path in moving.intersection(replica.generators):  # It must not give its draws again.
            seed = f"{self._head_of(epoch)[DRAW]} {path}".encode(errors="replace")
            replica.seed(path, hashlib.blake2b(seed, digest_size=SEED_BYTES).digest())
        cursors, (now, is_whole) = moving.difference(replica.generators), replica.changes()
        now = changes | {path: each for path, each in now.items() if path not in cursors}
        if is_whole or now == changes:
            return now
        found = self._carriable(replica, now, epoch + 1)
        return _counters(now) if found is None else found

    def _replica(self, changes: Changes, epoch: int) -> Replica:
        self.seed(epoch)
        replica, is_reseeded = Replica(self._original), self.carried.reseeds
        if is_reseeded:
            roots = {self.code.name: functools.partial(itself, replica.iterable)}
            self._enter(Generators(roots), epoch)
            self.seed(epoch)
        replica.apply({p: c for p, c in changes.items() if not is_reseeded or type(c) is not dict})
        self._tell_epoch(replica.iterable, epoch)
        return replica

    def _tell_epoch(self, iterable: Any, epoch: int) -> None:
        """Hugging Face's `set_epoch` changes the user's seeds, so only the user calls it."""
        if hasattr(iterable, "set_epoch"):
            is_own = not hugging_face.is_dataset(iterable) or (
                self.carried.reseeds and hugging_face.is_shuffled(iterable)
            )
            if is_own and not any(map(hugging_face.is_split, hugging_face.datasets_in(iterable))):
                iterable.set_epoch(epoch)

    def _first(self, iterable: Any) -> list[Leaves]:
        found = []
        for item in itertools.islice(self.items_of(iterable), _COMPARED_ITEMS):
            found.append(leaves_of(item))
            self.beat()
        return found

    def _enter(self, generators: Generators, epoch: int) -> None:
        head = self._head_of(epoch)
        generators.enter(draws.draws_for(self.loader_seed, "read"), head[DRAW], head, epoch)


class OnlyWorker:
    """Iterates while torch's `get_worker_info()` says "worker 0 of 1"."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._module: Any = sys.modules[_TORCH_WORKER]
        self._info = self._module.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)
        self.iterator = self._call(iter, dataset)

    def __iter__(self) -> OnlyWorker:
        return self

    def __next__(self) -> Any:
        return self._call(next, self.iterator)

    def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        before, self._module._worker_info = self._module._worker_info, self._info
        try:
            return function(argument)
        finally:
            if not draws.has_several_threads():  # Another thread may be reading too.
                self._module._worker_info = before


def _counters(changes: Changes) -> Changes:
    """With the generators and the orders, and without flags and names."""
    return {path: each for path, each in changes.items() if type(each) in (int, float, dict)}


def _step(before: Changes, after: Changes) -> dict[str, int] | None:
    """By how much each counter has moved. None if anything else has."""
    moved = [path for path in after if after[path] != before.get(path)]
    if all(type(before.get(path)) is type(after[path]) is int for path in moved):
        return {path: after[path] - before[path] for path in moved}
    return None
