"""Runs a `PyDataset`'s epoch hooks so that its state follows from the seed and the epoch."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfmpload.errors import Error
from tfmpload.samples.draws import Draws, draws_for, with_generators_restored
from tfmpload.script.generators import Generators
from tfmpload.script.kinds import is_image_iterator, is_seeded_by_the_system
from tfmpload.script.walk import Reach
from tfmpload.sources.pydataset import Batches, order_images

_NAMES = ("on_epoch_begin", "on_epoch_end")
_CODE = ("function", "generator", "method", "module")
_HANDLES = ("_io", "_thread", "h5py", "keras", "logging", "sqlite3", "tensorflow", "threading")


class EpochHooks:
    """The calls are numbered: `2 * epoch` begins an epoch, and the next number ends it.

    Under `steps_per_epoch` they follow the epochs of `fit`, and no longer the loader's. `calls`
    then says how many are due.
    """

    def __init__(self, source: Batches) -> None:
        self.version = 0  # Goes up whenever the source may have changed.
        self.calls: int | None = None
        self.follows_fit = False  # For now: only `fit` ends an epoch.
        self._source = source
        self._length = len(source)
        self._done = 0
        self._last_run: tuple[int, int] | None = None  # The seed and number of the latest call.
        self._has_failed = False
        self._unseeded: dict[int, Any] = {}  # Once seeded, they may no longer show that.
        self._original: _Snapshot | None = None

    @classmethod
    def of(cls, source: Any) -> EpochHooks | None:
        return cls(source) if isinstance(source, Batches) else None

    @property
    def has_any(self) -> bool:
        return any(map(self._source.hook, _NAMES))

    def begin(self, seed: int, epoch: int) -> None:
        if self.calls is not None or self.follows_fit:
            self.calls = (2 * epoch if self.calls is None else self.calls) | 1
        self._reach(seed, self.calls or 2 * epoch + 1)
        if len(self._source) != self._length:
            raise Error(
                f"The PyDataset had {self._length} batches, and has {len(self._source)} in epoch "
                f"{epoch}. Keras and the status need one length for all epochs."
            )

    def end(self, seed: int, epoch: int) -> None:
        if not self.follows_fit:
            self.calls = self.calls and (self.calls + 1) // 2 * 2
            self._reach(seed, self.calls or 2 * epoch + 2)

    @contextlib.contextmanager
    def as_after(self, seed: int, calls: int) -> Iterator[None]:
        """Replays so many calls on copies of the attributes, and then puts the real ones back."""
        if calls == self._done or not (self.has_any or _image_iterators(self._source)):
            yield
            return
        kept = [(vars(each), dict(vars(each))) for each in (self, self._source.sequence)]
        try:
            self._original = self._original or _Snapshot(self._source.sequence)
            self._original.restore()
            self._done, self._last_run, self._unseeded = 0, None, dict(self._unseeded)
            self._reach(seed, calls)
            yield
        finally:
            for attributes, values in kept:
                attributes.clear()
                attributes.update(values)

    def _reach(self, seed: int, calls: int) -> None:
        last = self._last_run
        if self._original and last and (self._has_failed or last[0] != seed or last[1] >= calls):
            self._original.restore()  # A hook can't be undone, but all can be replayed.
            self._done, self._last_run, self._has_failed = 0, None, False
            self.version += 1
        if not self._done and (iterators := _image_iterators(self._source)):
            self._run(lambda: [*map(order_images, iterators)], seed, 0, "images")
        for number in range(self._done, calls):
            if hook := self._source.hook(_NAMES[number % 2]):
                self._run(hook, seed, number)
        self._done = calls

    def _needs_a_seed(self, generator: Any) -> bool:
        """One with a seed of the user's goes on from hook to hook, as a replay repeats that."""
        if is_seeded_by_the_system(generator):
            self._unseeded[id(generator)] = generator
        return id(generator) in self._unseeded

    def _run(self, hook: Any, seed: int, number: int, purpose: str = "hook") -> None:
        self._original = self._original or _Snapshot(self._source.sequence)
        self._last_run, self._has_failed = (seed, number), True
        self.version += 1
        generators = Generators({"source": self._source}, self._needs_a_seed)
        with_generators_restored(_call_seeded, hook, generators, draws_for(seed, purpose), number)
        self._has_failed = False


def _image_iterators(source: Batches) -> list[Any]:
    visits = Reach({"source": source}).visits
    return [visit.value for visit in visits if is_image_iterator(visit.value)]


def _call_seeded(hook: Any, generators: Generators, draws: Draws, number: int) -> None:
    generators.enter(draws, number, None, number // 2)
    try:
        hook()
    except StopIteration as error:  # It would end the epoch in silence.
        raise Error(f"{_NAMES[number % 2]} raised StopIteration.") from error


class _Snapshot:
    """An object's attributes. They wait in a temporary file, because they may be the data set."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._kept: list[Any] = []
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._fault: Exception | None = None
        try:
            _Saver(self._file, owner, self._kept).dump(vars(owner))
        except (pickle.PickleError, TypeError, AttributeError, OSError) as error:
            self._fault = error

    def restore(self) -> None:
        if self._fault is not None:
            raise Error(
                "Going back to an earlier epoch or another seed needs a copy of the PyDataset's "
                f"first state, and none could be made: {self._fault}. Make a new PyDataset."
            )
        self._file.seek(0)
        attributes = _Restorer(self._file, self._kept).load()
        vars(self._owner).clear()
        vars(self._owner).update(attributes)


class _Saver(pickle.Pickler):
    """Copies data. Code and handles stay the same objects."""

    def __init__(self, file: IO[bytes], owner: Any, kept: list[Any]) -> None:
        super().__init__(file, 5)
        self._owner, self._kept = owner, kept

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        is_code = isinstance(value, type) or kind.__name__ in _CODE
        is_handle = kind is np.memmap or str(kind.__module__).partition(".")[0] in _HANDLES
        if not (is_code or is_handle or value is self._owner):
            return None
        self._kept.append(value)
        return len(self._kept) - 1


class _Restorer(pickle.Unpickler):
    def __init__(self, file: IO[bytes], kept: list[Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, number: Any) -> Any:
        return self._kept[number]
