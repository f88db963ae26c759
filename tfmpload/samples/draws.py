"""Randomness that belongs to the sample, whichever worker loads it."""

from __future__ import annotations

import contextvars
import functools
import json
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random.mtrand import get_bit_generator

from tfmpload.samples.hashing import derive_key
from tfmpload.samples.items import DRAW, EPOCH, OWN_EPOCH, SOURCE, index_of
from tfmpload.samples.twister import fill_state, global_twister, saved_numpy
from tfmpload.system import effects
from tfmpload.system.locks import new_lock

NO_PARAMS = "{}"

_LOW_32 = 0xFFFFFFFF
_NUMBA = "numba._helperlib"
_seed_python = random.seed


class _IndexAndEpoch(NamedTuple):
    index: Any
    epoch: int


class SampleInfo(_IndexAndEpoch):
    """The sample being loaded. It unpacks as `index, epoch`.

    In `collate` and with `load_batches`, `index` is a list, and in a `Mix` so is `source`.
    """

    source: Any = None
    _params = NO_PARAMS

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """From `Loader.set_params`. It is this call's own copy."""
        return json.loads(self._params)  # type: ignore[no-any-return]


class Owner(Protocol):
    """Whoever looks after the other generators of the code that loads a sample."""

    seeders: list[Seeder]

    def note_unseeded(self, place: object) -> None: ...

    def say(self, text: str) -> None: ...

    def saved(self) -> Callable[[], None]: ...

    def states(self) -> list[Any]: ...


Seeder = Callable[["Draws", int], None]
# Its draws, number, index, epoch and owner, and a list for `script/unseeded.py`.
Sample = tuple["Draws", int, Any, int, Owner, list[object]]


class _ThreadState(threading.local):
    sample: Sample | None = None
    generator: np.random.Generator | None = None
    generator_is_for: object = None


@dataclass(slots=True)
class _ProcessState:
    seeds_python: bool = True
    only_sample: Sample | None = None
    is_worker: bool = False
    has_one_thread: bool = False


@dataclass(slots=True)
class _TaskState:
    """The same for one call of an `async` function, and for the tasks that it starts."""

    sample: Sample | None
    generator: np.random.Generator | None = None
    generator_is_for: object = None


_task = contextvars.ContextVar["_TaskState | None"]("tfmpload", default=None)
_thread = _ThreadState()
_process = _ProcessState()


class Draws:
    """One seed's random streams for one purpose: a stream for each number.

    `params` goes along to the samples, as JSON. It changes no draw.
    """

    def __init__(self, seed: int, purpose: str, params: str = NO_PARAMS) -> None:
        self.params = params
        self.key = [derive_key(seed, purpose, half) for half in range(2)]
        self._numpy_key = derive_key(seed, purpose, "numpy")
        self._masks = divmod(derive_key(seed, purpose, "globals"), 1 << 32)

    def entering(
        self,
        first: int,
        rows: Sequence[int],
        indices: Sequence[Any],
        epoch: int,
        owner: Owner,
        *,
        seeds: bool = True,
    ) -> Iterator[tuple[int, Any]]:
        """Yields each row and its index, having entered the sample of number `first + row`.

        An index that is an `items.Item` brings its own number.
        """
        thread, process, modules = vars(_thread), _process, sys.modules
        (memory, install, _), key = global_twister(), self._numpy_key
        for row, index in zip(rows, indices, strict=True):
            number = index[DRAW] if type(index) is tuple else first + row
            thread["sample"] = process.only_sample = (self, number, index, epoch, owner, [])
            if seeds:  # As `seed` does, which would cost each sample a call.
                fill_state(memory, key, number)
                install()
                if process.seeds_python or owner.seeders or "torch" in modules or _NUMBA in modules:
                    self._seed_others(number, owner)
            yield row, index

    def seed(self, number: int, owner: Owner) -> None:
        """The global generators, and those that the owner looks after."""
        memory, install, _ = global_twister()
        fill_state(memory, self._numpy_key, number)
        install()
        self._seed_others(number, owner)

    def _seed_others(self, number: int, owner: Owner) -> None:
        if _process.seeds_python:
            self.seed_python(number)
        if "torch" in sys.modules:
            self._seed_torch(number)
        if _NUMBA in sys.modules:
            self._seed_numba(number)
        for seed in owner.seeders:
            seed(self, number)

    def seed_python(self, number: int) -> None:
        _seed_python(number << 64 | self.key[0])

    def _seed_numba(self, number: int) -> None:
        for kind, address in enumerate(numba_generators()):
            seed = (number << 64 | self.key[1]) << 1 | kind
            sys.modules[_NUMBA].rnd_seed(address, seed.to_bytes(32, "little"))

    def _seed_torch(self, number: int) -> None:
        # It takes only 32 bits. Every step below is a bijection on them, so that 2**32 samples
        # in a row still all get different seeds.
        first, second = self._masks
        bits = ((number ^ first) * 0x9E3779B1 + (number >> 32) * 0x7FEB352D) & _LOW_32
        bits = ((bits ^ bits >> 16) + second) * 0x85EBCA6B & _LOW_32
        if (generator := torch_generator()) is not None:
            generator.manual_seed(bits ^ bits >> 13)


@functools.lru_cache(maxsize=16)
def draws_for(seed: int, purpose: str, params: str = NO_PARAMS) -> Draws:
    return Draws(seed, purpose, params)


def torch_generator() -> Any:
    """torch's global generator, or None where torch is not imported."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def numba_generators() -> list[int]:
    """The addresses of this thread's two, which compiled code has for `np.random` and `random`."""
    numba: Any = sys.modules.get(_NUMBA)
    if not hasattr(numba, "rnd_seed"):
        return []
    return [numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()]


def numba_states() -> list[Any]:
    return [sys.modules[_NUMBA].rnd_get_state(address) for address in numba_generators()]


def python_generator() -> Any:
    return _seed_python.__self__  # type: ignore[attr-defined]


def global_states() -> tuple[Any, ...]:
    """A value that changes when a global generator is drawn from."""
    python = python_generator().getstate() if _process.seeds_python else None
    torch = None if (own := torch_generator()) is None else own.get_state().numpy().tobytes()
    return python, pickle.dumps(get_bit_generator().state), torch


def is_worker() -> bool:
    return _process.is_worker


def has_several_threads() -> bool:
    return _process.is_worker and not _process.has_one_thread


def current_sample() -> Sample | None:
    if (sample := _thread.sample) is not None:
        return sample
    if (task := _task.get()) is not None:
        return task.sample
    # A thread that `load` started belongs to the sample too, if only one is loaded at a time.
    return _process.only_sample if _process.has_one_thread else None


def give_to_task(sample: Sample | None) -> None:
    _task.set(_TaskState(sample))


def rng() -> np.random.Generator:
    """The current sample's random generator; outside a loader, a fresh one."""
    sample = current_sample()
    if sample is None:
        return np.random.default_rng()
    own = _thread if _thread.sample else _task.get() or _thread
    if own.generator is None:
        own.generator = np.random.Generator(np.random.Philox(key=0))
    if own.generator_is_for is not sample:
        own.generator_is_for = sample
        draws, number = sample[:2]
        # Resetting a counter takes a microsecond; making a generator takes dozens.
        own.generator.bit_generator.state = {
            "bit_generator": "Philox",
            "state": {"key": draws.key, "counter": (0, 0, *divmod(number, 1 << 64))},
            "buffer": (0, 0, 0, 0),
            "buffer_pos": 4,
            "has_uint32": 0,
            "uinteger": 0,
        }
    return own.generator


def sample_info() -> SampleInfo | None:
    """The `index`, `epoch`, `source` and `params` of the sample being loaded; or else None."""
    if (sample := current_sample()) is None:
        return None
    info = _info(*sample[2:4])
    info._params = sample[0].params
    return info


def _info(index: Any, epoch: int) -> SampleInfo:
    items = index if type(index) is list else [index]
    if not items or type(items[0]) is not tuple:
        return SampleInfo(index, epoch)
    indices, sources = list(map(index_of, items)), [item[SOURCE] for item in items]
    epoch = items[0][EPOCH] if epoch == OWN_EPOCH else epoch
    info = SampleInfo(indices if items is index else indices[0], epoch)
    info.source = sources if items is index and sources[0] is not None else sources[0]
    return info


Own = tuple[Any, Any, Any]


def leave() -> Own:
    """Takes the current sample and its `rng()` off this thread, for `come_back`."""
    own = _thread.sample, _thread.generator, _thread.generator_is_for
    _thread.generator = _thread.generator_is_for = None
    return own


def come_back(own: Own) -> None:
    _thread.sample, _thread.generator, _thread.generator_is_for = own
    _process.only_sample = own[0]


def own_draws() -> object:
    """A value that changes when the current sample draws from `rng()` or Numba, or gets a seed."""
    sample, generator = _thread.sample, _thread.generator
    is_used = generator is not None and _thread.generator_is_for is sample
    own = generator and is_used and str(generator.bit_generator.state)
    return sample and len(sample[5]), own, numba_states()


def saved_globals() -> Callable[[], None]:
    """A function that sets the global generators to what they are now."""
    python = python_generator().getstate() if _process.seeds_python else None
    restore_numpy, numba, torch = saved_numpy(), numba_states(), torch_generator()
    torch_state, sample = None if torch is None else torch.get_state(), current_sample()

    def restore() -> None:
        if python is not None:
            python_generator().setstate(python)
        elif _process.seeds_python and sample is not None:  # `random` has been revealed since.
            sample[0].seed_python(sample[1])
        restore_numpy()
        for address, state in zip(numba_generators(), numba, strict=False):
            sys.modules[_NUMBA].rnd_set_state(address, state)
        if torch is not None:
            torch.set_state(torch_state)

    return restore


_borrowing = new_lock()


def with_generators_restored(function: Callable[..., Any], *arguments: Any) -> None:
    """Calls the function and puts the global generators back, for loading in the caller.

    As a context manager written in Python, it could keep its lock after a Ctrl-C.
    """
    with _borrowing:
        restoring_generators(function, *arguments)


def restoring_generators(function: Callable[..., Any], *arguments: Any) -> None:
    """The same without keeping other threads from the generators."""
    outer = _thread.sample, _thread.generator, _thread.generator_is_for
    restore = saved_globals()
    if outer[0] is not None:
        _thread.generator = _thread.generator_is_for = None
    try:
        effects.with_temporary_wraps(function, *arguments)
    finally:
        _thread.sample = _process.only_sample = outer[0]
        if outer[0] is not None:
            _thread.generator, _thread.generator_is_for = outer[1:]
        restore()


def dedicate_process(has_one_thread: bool) -> None:
    """Prepares a fresh worker, before it imports any of the user's code.

    Seeding `random` costs more than loading a tiny sample, and most code never uses it. So its
    functions are hidden until the first look at one, which seeds it and ends the shortcut.
    """
    _process.is_worker, _process.has_one_thread = True, has_one_thread
    shared = python_generator()
    names = vars(random)
    hidden = {
        name: value
        for name, value in names.items()
        if value is shared or getattr(value, "__self__", None) is shared
    }

    def reveal(name: str) -> Any:
        if name not in hidden:
            raise AttributeError(f"module 'random' has no attribute {name!r}")
        names.update(hidden)
        _process.seeds_python = True
        if (sample := current_sample()) is not None:
            sample[0].seed_python(sample[1])
        return hidden[name]

    for name in hidden:
        del names[name]
    names["__getattr__"] = reveal
    _process.seeds_python = False
