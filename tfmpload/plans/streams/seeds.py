"""Leaves a generator as the user has seeded it, for as long as `read` doesn't draw from it.

Such a generator is a seed, which the code copies. It may decide which items belong to the stream,
as in Hugging Face's `shuffle(seed).take(n)`.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from typing import Any

from tfmpload.plans.streams import hugging_face
from tfmpload.script.kinds import Kind, Kinds, is_seeded_by_the_system
from tfmpload.script.walk import Reach


class UserSeeds:
    """The generators that a worker's streams hold. `loading` is the rest of the user's code."""

    def __init__(self, reading: Mapping[str, Any], loading: Mapping[str, Any]) -> None:
        deciding = _deciding(reading)
        self._kept = {
            key: (generator, kind)
            for key, (generator, kind) in generators_in(reading).items()
            if key in deciding or not is_seeded_by_the_system(generator)
        }
        # `load` may draw from these, so each sample seeds them.
        self._shared = self.states(self._kept.keys() - generators_in(loading).keys())

    def may_seed(self, generator: Any) -> bool:
        return id(generator) not in self._kept or id(generator) in self._shared

    def undo_seeding(self) -> None:
        for key, state in list(self._shared.items()):
            self._restore(key, state)

    def states(self, but_for: Collection[int]) -> dict[int, Any]:
        """By their ids."""
        kept = list(self._kept.items())
        return {key: kind.state(each) for key, (each, kind) in kept if key not in but_for}

    def release_moved(self, before: dict[int, Any]) -> bool:
        """True if any has been drawn from since. From now on it is seeded for each part."""
        moved = [
            key
            for key, state in before.items()
            if (own := self._kept.get(key)) and own[1].state(own[0]) != state
        ]
        for key in moved:
            self._restore(key, before[key])
            self._kept.pop(key, None)
        return bool(moved)

    def _restore(self, key: int, state: Any) -> None:
        if own := self._kept.get(key):
            own[1].restore(own[0], state)


def seed_digests(roots: Mapping[str, Any]) -> dict[str, str]:
    """For a status, of the seeds that decide which rows a Hugging Face split has."""
    states = sorted({repr(kind.state(each)) for each, kind in _deciding(roots).values()})
    return {"split": f"{zlib.crc32(ascii(states).encode()):08x}"} if states else {}


def _deciding(roots: Mapping[str, Any]) -> dict[int, tuple[Any, Kind]]:
    datasets = hugging_face.datasets_in(list(roots.values()))
    return generators_in({"splits": list(filter(hugging_face.is_split, datasets))})


def generators_in(roots: Mapping[str, Any]) -> dict[int, tuple[Any, Kind]]:
    kinds = Kinds()
    found = filter(None, (kinds.of(visit.value) for visit in Reach(roots).visits))
    return {id(generator): (generator, kind) for generator, kind in found}
