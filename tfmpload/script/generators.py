"""Seeds every generator that the user's code holds, for the sample that is being loaded."""

from __future__ import annotations

import collections
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfmpload.errors import WorkerError
from tfmpload.samples.draws import (
    Draws,
    Seeder,
    global_states,
    has_several_threads,
    is_worker,
    numba_generators,
    saved_globals,
    torch_generator,
)
from tfmpload.script import files, kinds, turns, unseeded
from tfmpload.script.kinds import Kind, Kinds
from tfmpload.script.notices import Notices
from tfmpload.script.walk import LONG, MOST_VISITS, Reach
from tfmpload.system.locks import new_lock

MOST_LOOKS = 4  # The most times that a sample is reloaded after creating a new generator.

# Called after each call of the user's code. One that returns True has that call repeated.
# The snapshot keeps one here for as long as a library has yet to set itself up on first use.
after_each_call: list[Callable[[], bool]] = []

_MANY_GENERATORS, _MOST_GENERATORS = 256, 50_000  # Each costs a sample some microseconds.
_MOST_VISITS = 2_000_000  # The walk's limit once it has found many generators.
_FEWER = "Share one generator among them, or draw from tfmpload.rng()."
_OPENCV_DRAWS = frozenset({"randn", "randu", "randShuffle", "kmeans"})
_KERAS_STATE = "keras.src.backend.common.global_state"


class _Held(NamedTuple):
    generator: Any
    kind: Kind
    name: bytes  # With the sample, it decides the seed.


class Generators:
    """The generators that can be reached from the roots. Any of a worker's threads may call it.

    The code may create more of them, so ask `missed_some` after each call. The answer is False
    as long as `len(sys.modules)` equals `modules_seen`.
    """

    def __init__(
        self, roots: Mapping[str, Any], is_wanted: Callable[[Any], bool] = lambda _: True
    ) -> None:
        self.seeders: list[Seeder] = []  # For `Draws.entering`.
        self.are_drawn_only_in_turns = False  # Then `Turns` seeds them, and `entering` doesn't.
        self.modules_seen = -1
        self.key_types: set[type] = set()
        self._roots, self._is_wanted = roots, is_wanted
        self._held: dict[int, _Held] = {}
        self._path_counts: collections.Counter[str] = collections.Counter()
        self._saved: list[tuple[_Held, Any]] | None = None
        self._frameworks: object = None
        self._unseeded_places: set[object] = set()  # See `note_unseeded`.
        self._has_missed = False
        self._notices = Notices()
        self._lock = new_lock()
        self._search()
        self._has_missed, self.modules_seen = False, -1  # The first call may create more.

    def entering(
        self, draws: Draws, first: int, rows: Sequence[int], indices: Sequence[Any], epoch: int
    ) -> Iterator[tuple[int, Any]]:
        """Yields each row and its index, with all generators seeded for sample `first + row`."""
        if not is_worker():
            unseeded.take_over()
        if self.are_drawn_only_in_turns:
            return draws.entering(first, rows, indices, epoch, self, seeds=False)
        entered = draws.entering(first, rows, indices, epoch, self)
        return turns.watched(entered, self) if has_several_threads() else entered

    def enter(self, draws: Draws, number: int, index: Any, epoch: int) -> None:
        next(self.entering(draws, number, (0,), (index,), epoch))

    def missed_some(self, before_looking: Callable[[], None]) -> bool:
        """Whether the call that has just ended drew from something that had not been seeded."""
        if any(check() for check in after_each_call.copy()):
            self.modules_seen = -1
            return True
        if len(sys.modules) == self.modules_seen:
            return False
        before_looking()
        with self._lock:
            self._search()
            has_missed, self._has_missed = self._has_missed, False
        return has_missed

    def restored_after(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls the function and puts the generators back, for loading in the caller."""
        outer, saved = self._saved, self._held_states()
        self._saved = saved
        try:
            function(*arguments)
        finally:
            self._saved = outer
            _restore(saved)

    def saved(self) -> Callable[[], None]:
        """A function that sets these generators and the global ones to what they are now."""
        held, restore_globals = self._held_states(), saved_globals()

        def restore() -> None:
            restore_globals()
            _restore(held)

        return restore

    def expect_more(self) -> None:
        """Has the next `missed_some` search again, as the code or the data has changed."""
        self.modules_seen = -1

    def note_unseeded(self, place: object) -> None:
        """Code at this place has created a generator. Once for each, we check if it is kept."""
        if place not in self._unseeded_places:
            self._unseeded_places.add(place)
            self._has_missed, self.modules_seen = True, -1

    def say(self, text: str) -> None:
        self._notices.say(text)

    def _search(self) -> None:
        self.modules_seen = len(sys.modules)
        frameworks = torch_generator() is None, unseeded.take_over(), not numba_generators()
        self._has_missed |= frameworks != self._frameworks
        self._frameworks = frameworks
        reach, names_by_state = _reach_of_all(self._roots), dict[str, bytes]()
        self.key_types |= reach.key_types
        for path, generator, kind in _found_in(reach):
            if id(generator) in self._held or not self._is_wanted(generator):
                continue
            if len(self._held) == _MANY_GENERATORS:
                self.say(
                    f"The loading code holds over {_MANY_GENERATORS} random generators, such as "
                    f"{path}. Each is seeded for each sample, which makes loading slow. {_FEWER}"
                )
            self._path_counts[path] += 1
            state, name = kind.state(generator), f"{path} {self._path_counts[path]}"
            # Generators that were given one seed draw alike, as for an image and its mask.
            key = names_by_state.setdefault(
                f"{type(generator)} {state}", name.encode(errors="replace")
            )
            self._held[id(generator)] = held = _Held(generator, kind, key)
            if self._saved is not None:
                self._saved.append((held, state))
            self._has_missed = True
        if self._held and self._seed not in self.seeders:
            self.seeders.insert(0, self._seed)

    def _seed(self, draws: Draws, number: int) -> None:
        sample = f"{draws.key} {number} ".encode()
        for generator, kind, name in list(self._held.values()):
            seed = hashlib.blake2b(sample + name, digest_size=kinds.SEED_BYTES).digest()
            kind.seed(generator, seed)

    def states(self) -> list[Any]:
        """The states of these generators and the global ones, to tell whether code has drawn."""
        return [*global_states(), *(state for _, state in self._held_states())]

    def _held_states(self) -> list[tuple[_Held, Any]]:
        return [(each, each.kind.state(each.generator)) for each in list(self._held.values())]


def _restore(saved: list[tuple[_Held, Any]]) -> None:
    for each, state in saved:
        each.kind.restore(each.generator, state)


def _reach_of_all(roots: Mapping[str, Any]) -> Reach:
    """A walk sees only the start of a long container. This goes on while it finds generators."""
    reach, known, count, entries = Reach(roots), Kinds(), 0, 2 * LONG
    while len(found := [visit for visit in reach.visits if known.of(visit.value)]) > count:
        count = len(found)
        if count > _MOST_GENERATORS or (
            count > _MANY_GENERATORS and len(reach.visits) == _MOST_VISITS
        ):
            raise WorkerError(
                "The loading code holds more random generators than can be seeded for each "
                f"sample, such as {found[-1].path}. They would repeat their draws. {_FEWER}"
            )
        holders = {id(holder) for visit in found for holder in visit.holders()}
        if not holders & reach.long and (
            count <= _MANY_GENERATORS or len(reach.visits) < MOST_VISITS
        ):
            break
        reach = Reach(roots, most=_MOST_VISITS, followed=dict.fromkeys(holders, entries))
        entries *= 8
    return reach


def _found_in(reach: Reach) -> Iterator[tuple[str, Any, Kind]]:
    # In a library, only the attributes of its modules and classes are searched.
    owners: list[tuple[str, Mapping[str, Any]]]
    owners = [(name, files.namespace(module)) for name, module in reach.libraries.items()]
    owners += [(f"{k.__module__}.{k.__qualname__}", vars(k)) for k in reach.library_classes]
    known = Kinds()
    for value, path, _ in reach.visits:
        if found := known.of(value):
            yield path, *found
    for owner, names in sorted(owners, key=lambda pair: pair[0]):
        for name, value in list(names.items()):
            if found := known.of(value):
                yield f"{owner}.{name}", *found
    if "cv2" in reach.libraries and reach.names & _OPENCV_DRAWS:
        yield "cv2", reach.libraries["cv2"], kinds.OPENCV
    if hasattr(state := sys.modules.get(_KERAS_STATE), "set_global_attribute"):
        yield "keras", state, kinds.KERAS_GLOBAL
