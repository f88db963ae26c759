"""Keyed hashing and shuffling.

Saved statuses depend on every value computed here, so none may ever change. That is why
nothing here uses NumPy's generators, whose results may differ between versions.
"""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_SORTED_UP_TO = 4096  # A Feistel network over few bits is visibly uneven; a sort is not.
_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """A 64-bit key; unrelated for any two different lists of parts."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def hashed(key: int, values: NDArray[np.integer]) -> NDArray[np.uint64]:
    """64 random-looking bits for each value (SplitMix64); distinct for distinct values."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def permute(key: int, length: int, positions: Indices) -> Indices:
    """What stands at `positions` in a shuffle of `range(length)`, in constant memory."""
    if length <= _SORTED_UP_TO:
        return np.argsort(hashed(key, np.arange(length))).astype(np.int64)[positions]
    keys = [derive_key(key, turn) for turn in range(_ROUNDS)]
    width = (length - 1).bit_length()
    values = _feistel(keys, width, positions.astype(np.uint64))
    # The network shuffles a power of two. Walking on along a cycle leads back below `length`.
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(keys, width, values[outside])
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(keys: list[int], width: int, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    low_bits, high_bits = width // 2, width - width // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for high_key, low_key in zip(keys[::2], keys[1::2], strict=True):
        high ^= hashed(high_key, low) >> np.uint64(64 - high_bits)
        low ^= hashed(low_key, high) >> np.uint64(64 - low_bits)
    high <<= np.uint64(low_bits)
    high |= low
    return high
