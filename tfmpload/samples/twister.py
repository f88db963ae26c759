"""Starts NumPy's global generator afresh for each sample, at a fraction of the cost of `seed`.

It stays a Mersenne Twister, so that `np.random.seed` and `get_state` work in `load` as anywhere.
But its 624 words don't follow one from the other: each is a hash of its place and the sample.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from numpy.typing import NDArray

from tfmpload.samples.hashing import hashed

_WORDS = 624
STATE_BYTES = 4 * (_WORDS + 1)  # The words, and then the place of the next draw among them.
_STATES_AT_ONCE = 16


def fill_state_with_numpy(memory: memoryview, key: int, number: int, /) -> None:
    block, place = divmod(number, _STATES_AT_ONCE)
    memory[:] = _states(key, block)[place * STATE_BYTES : (place + 1) * STATE_BYTES]


@functools.lru_cache(maxsize=4)
def _states(key: int, block: int) -> memoryview:
    count = _STATES_AT_ONCE * _WORDS // 2
    bits = hashed(key, np.arange(count, dtype=np.uint64) + np.uint64(block * count % 2**64))
    states = np.zeros((_STATES_AT_ONCE, _WORDS + 1), np.uint32)
    states[:, :_WORDS] = bits.view(np.uint32).reshape(-1, _WORDS)
    return states.data.cast("B")


fill_state: Callable[[memoryview, int, int], None]
try:
    from tfmpload.samples._speedups import fill_state
except ImportError:
    fill_state = fill_state_with_numpy


class Twister(NamedTuple):
    """Fill `memory` with a state, then call `install`."""

    memory: memoryview
    install: Callable[[], None]
    lies_in: object = None  # The bit generator, if `memory` is its own.


@functools.cache
def global_twister() -> Twister:
    generator: Any = get_bit_generator()
    if type(generator) is not np.random.MT19937:
        generator = np.random.MT19937(0)
    # This also drops the second of a pair of normal draws, which the last sample may have left.
    install = functools.partial(set_bit_generator, generator)
    if _state_lies_as_expected():
        memory = (ctypes.c_char * STATE_BYTES).from_address(generator.ctypes.state_address)
        return Twister(memoryview(memory).cast("B"), install, generator)
    words: NDArray[np.uint32] = np.empty(_WORDS + 1, np.uint32)

    def copy_and_install() -> None:
        install()
        np.random.set_state(("MT19937", words[:_WORDS], int(words[_WORDS]), 0, 0.0))

    return Twister(words.data.cast("B"), copy_and_install)


def saved_numpy() -> Callable[[], None]:
    """A function that sets NumPy's global generator to what it is now."""
    generator, twister = get_bit_generator(), global_twister()
    data = bytes(twister.memory)
    # `get_state` is slow, and adds only a normal draw that may be left over from the last pair.
    is_fresh = generator is twister.lies_in and not any(data[4 * _WORDS :])
    state = None if is_fresh else np.random.get_state(False)

    def restore() -> None:
        set_bit_generator(generator)
        if state is None:
            twister.memory[:] = data
        else:
            np.random.set_state(state)

    return restore


def _state_lies_as_expected() -> bool:
    """NumPy tells where a state lies, but doesn't promise how."""
    probe: Any = np.random.MT19937(0)
    state = probe.state["state"]
    expected = np.append(state["key"], state["pos"]).astype(np.uint32).tobytes()
    return ctypes.string_at(probe.ctypes.state_address, STATE_BYTES) == expected
