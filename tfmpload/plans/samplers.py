"""`Balanced`, `Weighted`, `Buckets` and `Blocks`.

Saved statuses depend on every order and fingerprint here, so none may ever change. They use
integer arithmetic, and sorts that have only one right answer.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfmpload import checks
from tfmpload.errors import shown
from tfmpload.plans.sampler import EpochOrder, Sampler
from tfmpload.samples.hashing import Indices, derive_key, hashed, permute

_SWAP_ROUNDS = 24
_LENGTH_BITS = 28
_NOISE_BITS = 30
_SIMILAR_WITHIN = 16  # Lengths count as similar if they differ by less than one part in so many.
_FEWEST_PEERS = 8
_MANY = 100_000  # Sorting so many takes some 20 ms.


class Balanced(Sampler):
    """Equal shares of each class in every batch, and in every shard's part of it.

    An epoch covers the largest class once. Smaller ones cycle, reshuffled each time round.

    Args:
        labels: One class for each item of the source: numbers or strings.
    """

    depends_on_batch_size = True

    def __init__(self, labels: Any) -> None:
        self._classes = _class_numbers(labels)
        self._members = np.argsort(self._classes, kind="stable")
        self._sizes = np.bincount(self._classes)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._fingerprint = _fingerprint("balanced", self._classes)
        checks.settle(self)

    def check(self, length: int) -> None:
        _check_count("Balanced", "labels", len(self._classes), length)

    def epoch_length(self, length: int, batch_size: int) -> int:
        return len(self._sizes) * int(self._sizes.max())

    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        count = len(self._sizes)
        # The classes take turns, so any run of rows is balanced. Who follows whom may change
        # only where a round and a batch end together.
        period = math.lcm(count, batch_size)

        def order(positions: Indices) -> Indices:
            rounds, turns = np.divmod(positions, count)
            classes = _permute_each(derive_key(key, "classes"), positions // period, count, turns)
            sizes = self._sizes[classes]
            cycles, places = np.divmod(rounds, sizes)
            places = _permute_each(key, cycles * count + classes, sizes, places)
            return self._members[self._starts[classes] + places]

        return order

    def fingerprint(self) -> str:
        return self._fingerprint

    def peers(self, index: int, length: int) -> Indices:
        own = self._classes[index]
        return self._members[self._starts[own] :][: self._sizes[own]]


class Weighted(Sampler):
    """Draws with replacement, each item with a chance in proportion to its weight.

    Args:
        weights: One number for each item of the source. An item of weight 0 is never drawn.
        num_samples: Draws in an epoch, over all shards. None: as many as the source has items.
    """

    def __init__(self, weights: Any, num_samples: int | None = None) -> None:
        values = _amounts("weights", weights)
        if not values.any():
            raise ValueError("weights are all 0, so there is nothing to draw.")
        self._draws = checks.optional_integer("num_samples", num_samples, 1) or len(values)
        shares = _as_integers(values, 62 - len(values).bit_length())
        self._ends = np.cumsum(shares)
        self._drawable = np.flatnonzero(shares)
        self._fingerprint = _fingerprint(f"weighted {self._draws}", shares)
        checks.settle(self)

    def check(self, length: int) -> None:
        _check_count("Weighted", "weights", len(self._ends), length)

    def epoch_length(self, length: int, batch_size: int) -> int:
        return self._draws

    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        total = int(self._ends[-1])

        def order(positions: Indices) -> Indices:
            # A remainder would favour the first items, so a point beyond the total is drawn anew.
            points, missed, attempt = np.empty_like(positions), np.arange(len(positions)), 0
            while missed.size:
                attempt += 1
                points[missed] = _noise(
                    derive_key(key, attempt), positions[missed], (total - 1).bit_length()
                )
                missed = missed[points[missed] >= total]
            return np.searchsorted(self._ends, points, "right")

        return order

    def fingerprint(self) -> str:
        return self._fingerprint

    def peers(self, index: int, length: int) -> Indices:
        return self._drawable


class Buckets(Sampler):
    """Batches of similar length, in a random order. An epoch holds each sample once.

    Args:
        lengths: One length for each item of the source, in any unit.
    """

    depends_on_batch_size = True

    def __init__(self, lengths: Any) -> None:
        self._lengths = _as_integers(_amounts("lengths", lengths), _LENGTH_BITS) + 1
        self._fingerprint = _fingerprint("buckets", self._lengths)
        self.is_slow = len(self._lengths) >= _MANY
        checks.settle(self)

    def check(self, length: int) -> None:
        _check_count("Buckets", "lengths", len(self._lengths), length)

    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        # Each length is stretched a little at random, or every epoch would have the same batches.
        stretch = _noise(derive_key(key, "lengths"), np.arange(length), _NOISE_BITS)
        stretch += _SIMILAR_WITHIN << _NOISE_BITS
        ranked = np.argsort(self._lengths * stretch, kind="stable")
        # The short batch comes last, but from anywhere in the ranking: otherwise drop_remainder
        # would always cost the longest samples.
        whole, rest = divmod(length, batch_size)
        cut = derive_key(key, "rest") % (whole + 1) * batch_size
        short = slice(cut, cut + rest)
        batches = np.delete(ranked, short).reshape(whole, batch_size)
        order = np.append(batches[permute(key, whole, np.arange(whole))], ranked[short])
        return lambda positions: order[positions]

    def fingerprint(self) -> str:
        return self._fingerprint

    def peers(self, index: int, length: int) -> Indices:
        ranked, lengths = self._ranking
        own = self._lengths[index]
        margin = own // _SIMILAR_WITHIN
        start, stop = np.searchsorted(lengths, [own - margin, own + margin + 1]).tolist()
        wider = max(0, _FEWEST_PEERS - (stop - start) + 1) // 2
        return ranked[max(0, start - wider) : stop + wider]

    @functools.cached_property
    def _ranking(self) -> tuple[Indices, Indices]:
        ranked = np.argsort(self._lengths, kind="stable")
        return ranked, self._lengths[ranked]


class Blocks(Sampler):
    """Shuffles the blocks, then the samples within a few blocks at a time.

    Args:
        sizes: How many items each block has, such as each file. In the source, the items of
            one block follow each other.
        window: The most blocks that are in use at once.
    """

    def __init__(self, sizes: Any, window: int = 8) -> None:
        values = _amounts("sizes", sizes)
        _refuse("sizes", values, (values % 1 != 0) | (values > 2**53), "a number of items")
        self._window = checks.integer("window", window, 1)
        self._sizes = values[values > 0].astype(np.int64)
        self._ends = np.cumsum(self._sizes)
        self._fingerprint = _fingerprint(f"blocks {self._window}", self._sizes)
        checks.settle(self)

    def check(self, length: int) -> None:
        if (total := int(self._sizes.sum())) != length:
            raise ValueError(
                f"The sizes of Blocks add up to {total}, but the source has {length} items. "
                "Pass the number of items in each block, in the source's order."
            )

    def epoch_order(self, key: int, length: int, batch_size: int) -> EpochOrder:
        count = len(self._sizes)
        blocks = permute(derive_key(key, "blocks"), count, np.arange(count))
        ends = np.cumsum(self._sizes[blocks])
        shifts = self._ends[blocks] - ends
        # Windows of even size, so that the epoch doesn't end on one block that mixes with none.
        windows = -(-count // self._window)
        bounds = np.append(0, ends)[np.arange(windows + 1, dtype=np.int64) * count // windows]

        def order(positions: Indices) -> Indices:
            window = np.searchsorted(bounds, positions, "right") - 1
            starts, sizes = bounds[window], bounds[window + 1] - bounds[window]
            places: Indices = starts + _permute_each(key, window, sizes, positions - starts)
            places += shifts[np.searchsorted(ends, places, "right")]
            return places

        return order

    def fingerprint(self) -> str:
        return self._fingerprint

    def peers(self, index: int, length: int) -> Sequence[int]:
        block = np.searchsorted(self._ends, index, "right")
        return range(self._ends[block] - self._sizes[block], self._ends[block])


def _noise(key: int, values: Indices, bits: int) -> Indices:
    return (hashed(key, values) >> np.uint64(64 - bits)).astype(np.int64)


def _permute_each(key: int, groups: Indices, sizes: Indices | int, places: Indices) -> Indices:
    """What stands at each place in its own group's shuffle of `range(size)`.

    This is the swap-or-not shuffle. Unlike `permute`, it serves thousands of groups in one call.
    """
    seeds = _noise(key, groups, 62)
    for turn in range(_SWAP_ROUNDS):
        seeds = _noise(turn, seeds, 62)
        partners = (seeds - places) % sizes
        swaps = _noise(key, seeds + np.maximum(places, partners), 1)
        places = np.where(swaps, partners, places)
    return places


def _as_integers(values: NDArray[np.float64], bits: int) -> Indices:
    """Scaled to at most `2**bits`, with only 0 as 0. IEEE 754 fixes the result of each step."""
    scaled = np.ceil(values / (values.max() or 1.0) * float(1 << bits))
    return np.maximum(scaled, values > 0).astype(np.int64)


def _fingerprint(name: str, values: Indices) -> str:
    return f"{name} {hashlib.blake2b(values.astype('<i8').tobytes(), digest_size=8).hexdigest()}"


def _column(name: str, given: Any) -> NDArray[Any]:
    """A flat array from a list, an array, a tensor, or a column of pandas or `datasets`."""
    try:
        values = np.asarray(given)
    except ValueError:
        raise ValueError(f"{name} must be a list of single values, not of lists.") from None
    if values.ndim == 0:
        raise TypeError(f"{name} must be a list or an array, not {shown(given)}.")
    if values.dtype.kind in "SU" and not isinstance(given, np.ndarray):
        values = np.asarray(given, object)  # NumPy has turned any NaN or number into text.
    if values.size == 0:
        raise ValueError(f"{name} is empty.")
    if values.size != len(values):
        remedy = " For one-hot labels, pass labels.argmax(axis=1)." if name == "labels" else ""
        raise ValueError(f"{name} must be flat, but has the shape {values.shape}.{remedy}")
    return values.reshape(-1)


def _amounts(name: str, given: Any) -> NDArray[np.float64]:
    values = _column(name, given)
    if values.dtype.kind not in "biuf":
        wrong = [not isinstance(value, (int, float, np.integer, np.floating)) for value in values]
        _refuse(name, values, wrong, "a number")
    values = values.astype(np.float64)
    _refuse(name, values, ~np.isfinite(values) | (values < 0), "finite and not negative")
    return values


def _class_numbers(labels: Any) -> Indices:
    """Classes are numbered as they first appear, so what they are called makes no difference."""
    values = _column("labels", labels)
    numbers: dict[Any, int] = {}
    try:
        classes = np.array([numbers.setdefault(label, len(numbers)) for label in values.tolist()])
    except TypeError as error:
        raise TypeError(f"labels must be one number or string for each item: {error}.") from None
    missing = np.array([_is_missing(label) for label in numbers])
    _refuse("labels", values, missing[classes], "a class. Give that item one, or leave it out")
    return classes.astype(np.int64)


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself.
        return True


def _refuse(name: str, values: NDArray[Any], wrong: Any, expected: str) -> None:
    if (places := np.flatnonzero(wrong)).size:
        first = int(places[0])
        raise ValueError(f"{name}[{first}] is {shown(values.item(first))}, but must be {expected}.")


def _check_count(sampler: str, name: str, count: int, length: int) -> None:
    if count != length:
        raise ValueError(
            f"{sampler} has {count} {name}, but the source has {length} items. "
            "Pass one for each item, in the source's order."
        )
