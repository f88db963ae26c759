"""`Cached`: a source that works out each item on first use, and shares it among all workers."""

from __future__ import annotations

import operator
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfmpload import checks
from tfmpload.errors import shown
from tfmpload.executor import functions
from tfmpload.executor.forks import ProcessLock
from tfmpload.executor.protocol import note_cache_use
from tfmpload.preloading.directory import InDirectory, released_path
from tfmpload.preloading.places import InMemory, in_memory
from tfmpload.preloading.records import NamedTuples, decode, encode
from tfmpload.preloading.stores import DiskStore, MemoryStore
from tfmpload.samples import draws
from tfmpload.script.generators import MOST_LOOKS, Generators
from tfmpload.script.notices import Notices
from tfmpload.sources.columns import Wrapper, as_source
from tfmpload.sources.guard import guarded
from tfmpload.sources.inputs import Inputs, Recorder

SEED = 0  # Fixed, so that what is reused holds what a new run would give.


_opening = ProcessLock()


class Cached(Wrapper):
    """A source whose item is `load(source[i])`, worked out by whichever worker first needs it.

    Nothing runs up front. Once the cache is full, further items are loaded each time.

    Args:
        source: Anything with `len()` and `[i]`, or a tuple or dict of such columns.
        load: The costly part of loading that is the same in each epoch. It returns what a `load`
            for `preload` may. May be `"file.py:name"`.
        directory: Where to keep the items, for later runs too. Stale ones are loaded again. None
            keeps them in memory.
        max_bytes: The most that the items may take. None is half of the memory that is available,
            or in a directory no limit.
    """

    def __init__(
        self,
        source: Any,
        load: Callable[[Any], Any] | str,
        *,
        directory: str | os.PathLike[str] | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.source, self.load = as_source(source), functions.checked("load", load)
        is_whole = isinstance(max_bytes, float) and max_bytes.is_integer()  # As in 8e9.
        whole = int(max_bytes) if max_bytes is not None and is_whole else max_bytes
        most = checks.optional_integer("max_bytes", whole, 0)
        self._length = len(self.source)
        self._place: InMemory | InDirectory
        if directory is None:
            self._place = in_memory(most)
        elif isinstance(directory, (str, os.PathLike)) and "://" not in str(directory):
            folder = Path(directory).expanduser().resolve()
            self._place = InDirectory(folder, self.source, self.load, most)
        else:
            raise TypeError(f"directory must be a local folder or None, not {shown(directory)}.")
        self._open: _Open | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if not -self._length <= (index := operator.index(index)) < self._length:
            raise IndexError(f"Index {index} is out of range for {self._length} samples.")
        if (own := self._open) is None or own.pid != os.getpid():
            with _opening():
                if (own := self._open) is None or own.pid != os.getpid():
                    own = self._open = _Open(self, self._place)
        return own.item(index % self._length)

    def __repr__(self) -> str:
        where = self._place.name if isinstance(self._place, InDirectory) else "memory"
        return f"<{self._length} samples, cached in {where}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def _fingerprinted(self, *, in_format_1: bool) -> tuple[Any, ...]:
        """What it counts as in another cache's fingerprint. Format 1 took its pickled state."""
        if not (in_format_1 and isinstance(place := self._place, InDirectory)):
            return self.source, self.load
        old = type("InDirectory", (), {"__module__": "tfmpload.preloading.places"})()
        old.name = released_path(place.directory, self.source, self.load)
        old._most_bytes = place.most_bytes
        state = {"source": self.source, "load": self.load, "_length": self._length}
        return *self.__reduce_ex__(5)[:2], {**state, "_place": old, "_open": None}, None, None


class _Open:
    """One process's use of a cache. Any of its threads may call it."""

    def __init__(self, cached: Cached, place: InMemory | InDirectory) -> None:
        self.pid, self._notices = os.getpid(), Notices()
        self._name = f"{socket.gethostname()} {place.name}"
        self._maker = _RecordMaker(cached, place.folders if type(place) is InDirectory else None)
        self._store: DiskStore | MemoryStore | None = None
        self._can_write = True
        try:
            if isinstance(place, InDirectory):
                self._store = DiskStore(place, self._maker.record, self._notices)
            else:
                self._store = MemoryStore(place, len(cached))
        except OSError as error:
            self._give_up(error)

    def item(self, index: int) -> Any:
        store = self._store
        record = store.read(index) if store else None
        is_hit = record is not None
        if record is None:
            data, made_from = self._maker.record(index)
            record = np.frombuffer(data, np.uint8)  # So a miss gives just what a hit does.
            if store and self._can_write:
                try:
                    store.write(index, data, made_from)
                except OSError as error:
                    self._give_up(error)
        note_cache_use(is_hit, self._name, store.nbytes if store else 0)
        return decode(record, self._maker.classes)

    def _give_up(self, error: OSError) -> None:
        self._can_write = False
        self._notices.say(
            f"The cache takes no more items: {error.strerror or error} Training goes on, and those "
            "that it lacks are loaded each time. Make room, or pass another directory."
        )


class _RecordMaker:
    """Loads items. With `folders`, as for a `Recorder`, it also tells which files they read."""

    def __init__(self, cached: Cached, folders: list[str] | None) -> None:
        self._load, self._folders = functions.resolved(cached.load), folders
        roots = {"source": cached.source, "function": self._load}
        self._generators, self.classes = Generators(roots), NamedTuples(roots)
        self._source = guarded(cached.source, self._generators.key_types)

    def record(self, index: int) -> tuple[bytearray, Inputs]:
        if self._folders is None:
            sample = self._seeded(index, lambda: self._load(self._source[index]))
            return encode(sample).data, Inputs({}, {})
        recorder = Recorder(self._folders)

        def load() -> Any:
            with recorder.recording():
                recorder.note_item(item := self._source[index])
                return self._load(item)

        return encode(self._seeded(index, load)).data, recorder.inputs()

    def _seeded(self, index: int, load: Callable[[], Any]) -> Any:
        """Under the item's own draws. Those of the sample that wants it go on undisturbed."""
        generators, own, loaded = self._generators, draws.draws_for(SEED, "sample"), []

        def load_seeded() -> None:
            for _ in range(MOST_LOOKS):
                generators.enter(own, index, index, 0)
                loaded.append(load())
                if not generators.missed_some(lambda: None):
                    return

        if draws.has_several_threads():  # They share all but `rng()`, and a draw is warned of.
            outer = draws.leave()
            try:
                draws.come_back(((own, index, index, 0, generators, []), None, None))
                return load()
            finally:
                draws.come_back(outer)
        draws.with_generators_restored(generators.restored_after, load_seeded)
        return loaded[-1]
