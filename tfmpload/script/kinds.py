"""The kinds of generator that code can hold, and how each is seeded, read and put back.

Each keeps its class and its algorithm, so code that seeds it again draws what it always did.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator

from tfmpload.samples.draws import python_generator, torch_generator

SEED_BYTES = 32

_PCG = (np.random.PCG64, np.random.PCG64DXSM)
_KERAS_GLOBAL = "global_seed_generator"


class Kind(NamedTuple):
    seed: Callable[[Any, bytes], object]
    state: Callable[[Any], Any]  # Its `repr` is equal for equal states.
    restore: Callable[[Any, Any], object]


def _number(seed: bytes, bits: int = 8 * SEED_BYTES) -> int:
    return int.from_bytes(seed, "little") & (1 << bits) - 1


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _seed_bits(generator: Any, seed: bytes) -> None:
    if type(generator) not in _PCG:
        generator.state = type(generator)(_number(seed)).state
        return
    # The usual kind takes any 256 bits as they are, in a tenth of the time.
    state = {"state": _number(seed[:16]), "inc": _number(seed[16:]) | 1}
    name = type(generator).__name__
    generator.state = {"bit_generator": name, "state": state, "has_uint32": 0, "uinteger": 0}


def _seed_legacy(generator: Any, seed: bytes) -> None:
    try:
        generator.seed(np.frombuffer(seed, np.uint32))
    except (TypeError, ValueError):  # It is built on another bit generator than MT19937.
        fresh = getattr(np.random, generator.get_state(False)["bit_generator"])(_number(seed))
        generator.set_state({**fresh.state, "has_gauss": 0, "gauss": 0.0})


_BITS = Kind(_seed_bits, lambda g: _listed(g.state), lambda g, state: setattr(g, "state", state))
_LEGACY = Kind(_seed_legacy, lambda g: _listed(g.get_state(False)), lambda g, s: g.set_state(s))
_PYTHON = Kind(
    lambda g, seed: g.seed(_number(seed)), lambda g: g.getstate(), lambda g, s: g.setstate(s)
)
_TORCH = Kind(
    lambda g, seed: g.manual_seed(_number(seed, 63)),
    lambda g: g.get_state().numpy().tobytes(),
    lambda g, state: g.set_state(
        sys.modules["torch"].ByteTensor(np.frombuffer(state, "u1").copy())
    ),
)
_IN_VARIABLE = (lambda g: g.state.numpy().tolist(), lambda g, state: g.state.assign(state))
_TENSORFLOW = Kind(lambda g, seed: g.reset_from_seed(_number(seed, 63)), *_IN_VARIABLE)
_KERAS = Kind(lambda g, s: g.state.assign([_number(s, 30), _number(s[4:], 30)]), *_IN_VARIABLE)
# Given a seed, an `ImageDataGenerator`'s iterator seeds NumPy with that plus its count of batches.
_IMAGE_ITERATOR = Kind(
    lambda g, seed: setattr(g, "total_batches_seen", _number(seed, 30)),
    lambda g: (g.seed, g.total_batches_seen),
    lambda g, state: setattr(g, "total_batches_seen", state[1]),
)

# For the next two, the generator is the library's module.
# Keras makes its global generator again when it is needed, with a seed from `random`.
KERAS_GLOBAL = Kind(
    lambda state, seed: state.set_global_attribute(_KERAS_GLOBAL, None),
    lambda state: state.get_global_attribute(_KERAS_GLOBAL),
    lambda state, before: state.set_global_attribute(_KERAS_GLOBAL, before),
)
# OpenCV has no way to read its generator.
OPENCV = Kind(lambda cv2, seed: cv2.setRNGSeed(_number(seed, 31)), lambda _: 0, lambda *_: None)

_IMAGE_MODULES = ("keras.src.legacy.preprocessing.image", "tf_keras.src.preprocessing.image")
_IN_LIBRARIES = (
    ("torch", "Generator", _TORCH),
    ("tensorflow.python.ops.stateful_random_ops", "Generator", _TENSORFLOW),
    ("keras.random", "SeedGenerator", _KERAS),
    *[(module, "Iterator", _IMAGE_ITERATOR) for module in _IMAGE_MODULES],
)


class Kinds:
    """Knows the kinds of those libraries that have been imported."""

    def __init__(self) -> None:
        self._kinds: dict[type, Kind] = {
            np.random.BitGenerator: _BITS,
            np.random.RandomState: _LEGACY,
            random.Random: _PYTHON,
        }
        for module, name, kind in _IN_LIBRARIES:
            if isinstance(found := getattr(sys.modules.get(module), name, None), type):
                self._kinds[found] = kind
        self._types = (np.random.Generator, *self._kinds)
        # These are seeded for each sample anyway, in a way that stored runs depend on.
        self._globals = [get_bit_generator(), np.random.rand.__self__, torch_generator()]  # type: ignore[attr-defined]
        self._globals.append(python_generator())

    def of(self, value: Any) -> tuple[Any, Kind] | None:
        """What has to be seeded for this value, if it is a generator."""
        if not issubclass(type(value), self._types) or isinstance(value, random.SystemRandom):
            return None
        if isinstance(value, np.random.Generator):
            value = value.bit_generator
        if any(value is each for each in self._globals):
            return None
        return value, next(kind for base, kind in self._kinds.items() if isinstance(value, base))


def is_seeded_by_the_system(generator: Any) -> bool:
    """Whether it was made without a seed. A `random.Random` shows that until its first draw."""
    if isinstance(generator, random.Random):
        *words, position = generator.getstate()[1]
        return position == len(words) and len(set(_twister_key(words))) > len(words) // 2
    bits = getattr(generator, "_bit_generator", generator)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if not isinstance(entropy, int) or not 96 < entropy.bit_length() <= 128:
        return False
    # Before NumPy 2, a copy has the original's state beside new entropy.
    own = bits.state["state"].get("inc")
    return own is None or bool(own == type(bits)(bits.seed_seq).state["state"]["inc"])


def _twister_key(words: list[int]) -> Any:
    """Undoes the Mersenne Twister's two rounds of seeding, which repeat a short key many times."""

    def spread(values: Any, factor: int) -> Any:
        return (values ^ values >> 30) * np.uint32(factor)

    second = np.array(words, np.uint32)
    first = (second + np.arange(len(words), dtype=np.uint32))[1:] ^ spread(second[:-1], 1566083941)
    start = np.random.RandomState(19650218).get_state(False)["state"]["key"]
    return (first[1:] - (start[2:] ^ spread(first[:-1], 1664525))).tolist()


def is_image_iterator(value: Any) -> bool:
    modules = (sys.modules.get(name) for name in _IMAGE_MODULES)
    return any(getattr(module, "Iterator", None) in type(value).__mro__ for module in modules)
