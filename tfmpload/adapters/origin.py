"""From a dataset back to its loaders, by the private names of tf.data."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any, NamedTuple

from tfmpload.loader import Loader

# The transformations that give one element for each that they get, in order.
_ONE_FOR_ONE = {
    "AssertCardinality",
    "CopyToDevice",
    "Map",
    "Name",
    "Options",
    "ParallelMap",
    "Prefetch",
    "Repeat",
    "Restructured",
}
# Those that do so for as long as they last, and then end the pass.
_CUTTING = {"Take", "Zip"}
# Those that have handed on all that they have got, whenever they give an element.
_HOLDING_NOTHING = {
    *_ONE_FOR_ONE - {"ParallelMap", "Prefetch"},
    *_CUTTING,
    *("Batch", "Concatenate", "Filter", "PaddedBatch", "Scan", "Skip"),
}
_DISTRIBUTED = "a distribution strategy"


class Origin(NamedTuple):
    loader: Loader
    repeats: float | None  # The loader's passes in one of that dataset. None if it isn't known.
    obstacles: list[str]  # The transformations on the way that don't keep its batches.


class Route(NamedTuple):
    """The way of a loader's batches into a dataset."""

    loader: Loader
    steps: tuple[str, ...]  # The names of the transformations, in the order in which they apply.

    @property
    def repeats(self) -> bool:
        """Whether it goes on from each of the loader's epochs into the next."""
        return "Repeat" in self.steps and not self._repeats_a_cut

    @property
    def obstacle(self) -> str | None:
        """A step after which the elements no longer count the loader's batches."""
        fitting = {*_ONE_FOR_ONE, *_CUTTING, _DISTRIBUTED}
        others = (step for step in self.steps if step not in fitting)
        return next(others, "Repeat after Take or Zip" if self._repeats_a_cut else None)

    @property
    def holder(self) -> str | None:
        """A step that may hold batches which its consumer has not got yet."""
        return next((step for step in self.steps if step not in _HOLDING_NOTHING), None)

    @property
    def _repeats_a_cut(self) -> bool:
        return "Repeat" in itertools.dropwhile(lambda step: step not in _CUTTING, self.steps)


def origin(dataset: Any) -> Origin | None:
    """The loader from whose `make_dataset` this dataset was derived, if from one alone."""
    dataset = getattr(dataset, "_original_dataset", dataset)  # If it is distributed.
    obstacles, repeats = [], 1.0
    while not isinstance(getattr(dataset, "loader", None), Loader):
        if len(inputs := _inputs(dataset)) != 1:
            return None
        name = _name(dataset)
        if name not in _ONE_FOR_ONE or (name == "Repeat" and not hasattr(dataset, "_count")):
            obstacles.append(name)
        elif name == "Repeat":  # tf.data's own cardinality is unknown after a copy to a device.
            count = int(dataset._count)
            repeats = 0 if 0 in (count, repeats) else repeats * (count if count > 0 else math.inf)
        dataset = inputs[0]
    return Origin(dataset.loader, None if obstacles else repeats, obstacles[::-1])


def routes(dataset: Any) -> list[Route]:
    """One for each loader that the dataset reads."""
    is_distributed = getattr(dataset, "_original_dataset", None) is not None
    waiting: list[tuple[Any, tuple[str, ...]]] = [
        (dataset._original_dataset, (_DISTRIBUTED,)) if is_distributed else (dataset, ())
    ]
    found: dict[Loader, Route] = {}
    visits = collections.Counter[int]()
    while waiting:
        dataset, steps = waiting.pop()
        visits[id(dataset)] += 1
        if isinstance(loader := getattr(dataset, "loader", None), Loader):
            found[loader] = Route(loader, ("a second branch", *steps) if loader in found else steps)
        elif visits[id(dataset)] <= 2:  # A third way through it would tell nothing new.
            waiting += [(each, (_name(dataset), *steps)) for each in _inputs(dataset)]
    return list(found.values())


def _inputs(dataset: Any) -> list[Any]:
    return dataset._inputs() if hasattr(dataset, "_inputs") else []


def _name(dataset: Any) -> str:
    return type(dataset).__name__.strip("_").removesuffix("Dataset")
