"""Asks a sampler of the user's own for an epoch's order, under that epoch's random draws."""

from __future__ import annotations

import copy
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
from tfmpload.plans.steered import Drawn
from tfmpload.samples.draws import draws_for, restoring_generators
from tfmpload.samples.hashing import Indices, derive_key, permute
from tfmpload.script.generators import Generators

_MOST_SAMPLES = 10**8  # From an iterator, which may have no end.
_BLOCK = 1 << 16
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
            first = self._seeded(lambda: next(iter(copy.copy(self._given)), 0), 0, 0)
            self._forms_batches = not _is_index(first)
        length = len(self._given)
        if not self._forms_batches:
            return length // batch_size if drop_remainder else -(-length // batch_size)
        is_exact = not drop_remainder or getattr(self._given, "drop_last", False)
        return length if is_exact else None

    def draw(self, seed: int, epoch: int) -> Drawn:
        drawn: Drawn = self._seeded(lambda: self._drawn(epoch), seed, epoch)
        self._forms_batches = drawn.sizes is not None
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

    def _seeded(self, function: Callable[[], Any], seed: int, epoch: int) -> Any:
        if self.is_list:
            return function()
        generators, results = Generators({"sampler": self._given}, _is_not_the_models), []

        def call() -> None:
            generators.enter(draws_for(seed, "sampler"), epoch, None, epoch)
            try:
                results.append(function())
            except StopIteration as error:  # It would end the epoch in silence.
                raise Error(f"The sampler raised StopIteration in epoch {epoch}.") from error

        with _sampling():
            restoring_generators(generators.restored_after, call)
        return results[0]

    def _drawn(self, epoch: int) -> Drawn:
        given, whose = self._given, f"The sampler's order for epoch {epoch}"
        for each in _with_inner(given):  # A BatchSampler passes it not on.
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
                break
        ids, sizes = _read(given(epoch) if self._is_function else given, whose)
        if not len(ids):
            raise ValueError(f"{whose} is empty. To end the training, set model.stop_training.")
        if sizes is not None and not sizes.all():
            raise ValueError(f"{whose} has an empty batch, number {sizes.argmin()}. Leave it out.")
        if sizes is not None and not self._allows_batches:
            raise ValueError(
                f"{whose} has batches of indices, and batch_size=None says that the items are "
                "batches already. Pass the sampler's batch size as batch_size."
            )
        if (outside := np.flatnonzero((ids < 0) | (ids >= self._length))).size:
            raise ValueError(
                f"{whose} has the index {ids[outside[0]]} at place {outside[0]}, which is out of "
                f"range: the source has {self._length} items, from 0 to {self._length - 1}."
            )
        return Drawn(ids, sizes)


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


def _read(order: Any, whose: str) -> Drawn:
    if isinstance(order, (str, bytes, Mapping)) or not hasattr(order, "__iter__"):
        raise TypeError(f"{whose} is {shown(order)}, not a list of indices or of batches of them.")
    if hasattr(order, "__array__") and (array := np.asarray(order)).dtype != object:
        ids = _indices(array.reshape(-1) if array.ndim == 2 else array, whose)
        return Drawn(ids, np.full(len(array), array.shape[1]) if array.ndim == 2 else None)
    entries, blocks, sizes, count = iter(order), list[Indices](), list[int](), 0
    for first in entries:
        block = [first, *itertools.islice(entries, _BLOCK)]
        if sizes or (not blocks and not _is_index(first)):
            batches = [_indices(batch, whose) for batch in block]
            sizes += map(len, batches)
            blocks.append(np.concatenate(batches))
        else:
            blocks.append(_indices(block, whose))
        if (count := count + len(blocks[-1])) > _MOST_SAMPLES:
            raise ValueError(
                f"{whose} has over {_MOST_SAMPLES:,} indices. If it has no end, give it one, as "
                "with itertools.islice. Otherwise return a NumPy array."
            )
    ids = np.concatenate(blocks) if blocks else np.empty(0, np.int64)
    return Drawn(ids, np.array(sizes, np.int64) if sizes else None)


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
