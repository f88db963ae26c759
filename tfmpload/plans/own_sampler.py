"""Asks a sampler of the user's own for an epoch's order, under that epoch's random draws."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.errors import Error, shown
from tfmpload.executor.forks import ProcessLock
from tfmpload.plans.long_order import Drawn, LongOrder, joined
from tfmpload.samples import draws
from tfmpload.samples.hashing import Indices, derive_key, permute
from tfmpload.script.generators import Generators

# An iterator may have no end. If it gives so many indices, and so many times the source's length,
# it is read block by block.
_LONG, _LONG_FACTOR = 1 << 20, 4
_PIECE = 1 << 16
_FEWEST_TO_COMPARE = 16  # A shorter order may come twice by chance.

# Not the lock for loading in the caller: a sampler may wait for that, in `model.predict`.
_sampling = ProcessLock()


class OwnSampler:
    """A function of the epoch, a torch sampler, or a list. The consumer's thread calls it.

    Its order is no pure function, so it is no `Sampler`: `SteeredPlan` calls `draw`.
    """

    depends_on_batch_size = False

    def __init__(self, given: Any, *, shuffles: bool = False) -> None:
        is_iterable = hasattr(type(given), "__iter__") and not isinstance(given, type)
        if isinstance(given, Iterator):
            raise TypeError(
                "sampler is an iterator, which can't be started again for the next epoch. Pass a "
                "function that takes the epoch and returns it."
            )
        if isinstance(given, (str, bytes, Mapping, Set)) or not (
            is_iterable or _takes_epoch(given)
        ):
            raise TypeError(
                "sampler must be Balanced, Weighted, Buckets or Blocks, a function of the epoch, a "
                f"torch sampler or a list of indices, not {shown(given)}."
            )
        self._given, self._is_function = given, not is_iterable
        self.is_list = isinstance(given, (list, tuple, range, np.ndarray))
        self.is_fixed, self._shuffles = self.is_list and not shuffles, shuffles
        self._latest: tuple[int, int] | None = None  # An epoch, and a digest of its order.
        self._forms_batches: bool | None = None
        self._long: dict[tuple[int, int], LongOrder] = {}  # The latest, by seed and epoch.
        self._length, self._allows_batches = 0, True

    def fit_to(self, length: int, *, allows_batches: bool) -> None:
        self._length, self._allows_batches = length, allows_batches
        if self.is_list:  # Its faults can be told at once.
            self.draw(0, 0)

    @property
    def is_distributed(self) -> bool:
        """Whether it gives only this process's part of an epoch, by torch's own means."""
        return any(
            is_a(each, "torch.utils.data", "DistributedSampler") and each.num_replicas > 1
            for each in _with_inner(self._given)
        )

    def for_all(self, shards: int) -> OwnSampler:
        """In place of a plain `DistributedSampler` for so many: the order that it is a part of."""
        given = self._given
        is_plain = self.is_distributed and type(given).__module__ == "torch.utils.data.distributed"
        if not is_plain or given.num_replicas != shards:
            return self
        whole = type(given)(given.dataset, 1, 0, given.shuffle, given.seed)
        return OwnSampler(whole, shuffles=self._shuffles)

    def fingerprint(self) -> str:
        return "own"

    def steps(self, batch_size: int, *, drop_remainder: bool) -> int | None:
        """By the sampler's `len` as it is now. None if it has none."""
        if self._is_function or not hasattr(type(self._given), "__len__"):
            return None
        if self._forms_batches is None:
            first = self._seeded(0, 0)(lambda: next(iter(copy.copy(self._given)), 0))
            self._forms_batches = not _is_index(first)
        length = len(self._given)
        if not self._forms_batches:
            return length // batch_size if drop_remainder else -(-length // batch_size)
        is_exact = not drop_remainder or getattr(self._given, "drop_last", False)
        return length if is_exact else None

    def draw(self, seed: int, epoch: int) -> Drawn | LongOrder:
        """A long order is drawn only once, as an endless sampler may not be able to start over."""
        if (seed, epoch) in self._long:
            return self._long[seed, epoch]
        run, pieces, count = self._run(seed, epoch), [], 0
        for piece in run:
            pieces.append(piece)
            self._forms_batches, count = piece.sizes is not None, count + len(piece.ids)
            if piece.goes_on and count > max(_LONG, _LONG_FACTOR * self._length):
                order = LongOrder(joined(pieces), run, functools.partial(self._run, seed, epoch))
                self._long = {(seed, epoch): order}
                return order
        if not count:
            raise ValueError(
                f"The sampler's order for epoch {epoch} is empty. To end the training, set "
                "model.stop_training."
            )
        drawn = joined(pieces)
        if self._shuffles and self.is_list:
            return _shuffled(drawn, derive_key(seed, "list", epoch))
        if self._shuffles and len(np.unique(drawn.ids)) >= _FEWEST_TO_COMPARE:
            earlier, self._latest = self._latest, (epoch, zlib.crc32(drawn.ids.tobytes()))
            if earlier is not None and earlier[0] != epoch and earlier[1] == self._latest[1]:
                raise ValueError(
                    f"shuffle=True asks for a new order in each epoch, and the sampler gives epoch "
                    f"{epoch} that of epoch {earlier[0]}. Shuffle in the sampler, or pass its "
                    "indices as a list. To keep its order, leave out shuffle."
                )
        return drawn

    def _seeded(self, seed: int, epoch: int) -> Callable[[Callable[[], Any]], Any]:
        """Calls functions under the epoch's draws. Each goes on where the last has left off."""
        if self.is_list:
            return lambda function: function()
        generators, paused = Generators({"sampler": self._given}, _is_not_the_models), list[Any]()

        def call(function: Callable[[], Any], results: list[Any]) -> None:
            generators.enter(draws.draws_for(seed, "sampler"), epoch, None, epoch)
            if paused:
                own, restore = paused.pop()
                draws.come_back(own)
                restore()
            try:
                results.append(function())
            except StopIteration as error:  # It would end the epoch in silence.
                raise Error(f"The sampler raised StopIteration in epoch {epoch}.") from error
            paused.append((draws.leave(), generators.saved()))

        def seeded(function: Callable[[], Any]) -> Any:
            results: list[Any] = []
            with _sampling():
                draws.restoring_generators(generators.restored_after, call, function, results)
            return results[0]

        return seeded

    def _run(self, seed: int, epoch: int) -> Iterator[Drawn]:
        """The order in pieces. The sampler's code runs only while the next one is asked for."""
        seeded, whose = self._seeded(seed, epoch), f"The sampler's order for epoch {epoch}"
        pieces, count = seeded(lambda: _pieces(self._order(epoch), whose)), 0
        while (piece := seeded(lambda: next(pieces, None))) is not None:
            self._check(piece, whose, count)
            count += len(piece.ids)
            yield piece

    def _order(self, epoch: int) -> Any:
        for each in _with_inner(self._given):  # A BatchSampler passes it not on.
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
                break
        return self._given(epoch) if self._is_function else self._given

    def _check(self, piece: Drawn, whose: str, before: int) -> None:
        ids, sizes = piece[:2]
        if sizes is not None and not sizes.all():
            raise ValueError(f"{whose} has an empty batch, number {sizes.argmin()}. Leave it out.")
        if sizes is not None and not self._allows_batches:
            raise ValueError(
                f"{whose} has batches of indices, and batch_size=None says that the items are "
                "batches already. Pass the sampler's batch size as batch_size."
            )
        if (outside := np.flatnonzero((ids < 0) | (ids >= self._length))).size:
            raise ValueError(
                f"{whose} has the index {ids[outside[0]]} at place {before + outside[0]}, which is "
                f"out of range: the source has {self._length} items, from 0 to {self._length - 1}."
            )


def _with_inner(sampler: Any) -> tuple[Any, Any]:
    return sampler, getattr(sampler, "sampler", None)


def _shuffled(drawn: Drawn, key: int) -> Drawn:
    """Batches stay whole."""
    count = len(drawn.ids if drawn.sizes is None else drawn.sizes)
    order = permute(key, count, np.arange(count))
    if drawn.sizes is None:
        return Drawn(drawn.ids[order])
    batches = np.split(drawn.ids, np.cumsum(drawn.sizes)[:-1])
    return Drawn(np.concatenate([batches[place] for place in order]), drawn.sizes[order])


def _pieces(order: Any, whose: str) -> Iterator[Drawn]:
    """An array or a list is one piece. Those of an iterator say that the order may go on."""
    if isinstance(order, (str, bytes, Mapping)) or not hasattr(order, "__iter__"):
        raise TypeError(f"{whose} is {shown(order)}, not a list of indices or of batches of them.")
    if hasattr(order, "__array__") and (array := np.asarray(order)).dtype != object:
        ids = _indices(array.reshape(-1) if array.ndim == 2 else array, whose)
        return iter([Drawn(ids, np.full(len(array), array.shape[1]) if array.ndim == 2 else None)])
    return _read(iter(order), whose, may_be_endless=not isinstance(order, (list, tuple, range)))


def _read(entries: Iterator[Any], whose: str, *, may_be_endless: bool) -> Iterator[Drawn]:
    forms_batches = None
    for first in entries:
        forms_batches = not _is_index(first) if forms_batches is None else forms_batches
        if not forms_batches:
            ids = _indices([first, *itertools.islice(entries, _PIECE)], whose)
            yield Drawn(ids, goes_on=may_be_endless)
            continue
        batches, count = list[Indices](), 0
        for batch in itertools.chain([first], entries):
            batches.append(_indices(batch, whose))
            if (count := count + max(len(batches[-1]), 1)) > _PIECE:
                break
        sizes = np.array(list(map(len, batches)), np.int64)
        yield Drawn(np.concatenate(batches), sizes, goes_on=may_be_endless)


def _indices(values: Any, whose: str) -> Indices:
    """A copy: the user may go on changing theirs."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        remedy = " For a mask, return np.flatnonzero(mask)." * (array.dtype == bool)
        raise TypeError(
            f"{whose} has {shown(values)}, but must be all integers, or all lists of them.{remedy}"
        )
    return array.astype(np.int64)


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _takes_epoch(function: Any) -> bool:
    try:
        inspect.signature(function).bind(0)
    except TypeError:
        return False
    except ValueError:  # It is built in, and has no signature.
        return True
    return not isinstance(function, type)


def _is_not_the_models(generator: Any) -> bool:
    """A sampler often reaches the model, whose dropout may be running."""
    return not is_a(generator, "keras.random", "SeedGenerator") and not inspect.ismodule(generator)
