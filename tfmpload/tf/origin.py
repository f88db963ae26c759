"""From a dataset back to its loader, by the private names of tf.data."""

from __future__ import annotations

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


class Origin(NamedTuple):
    loader: Loader
    repeats: float | None  # The loader's passes in one of that dataset. None if it isn't known.
    obstacles: list[str]  # The transformations on the way that don't keep its batches.


def origin(dataset: Any) -> Origin | None:
    """The loader from whose `make_dataset` this dataset was derived, if from one alone."""
    dataset = getattr(dataset, "_original_dataset", dataset)  # If it is distributed.
    obstacles, repeats = [], 1.0
    while not isinstance(getattr(dataset, "loader", None), Loader):
        if len(inputs := dataset._inputs() if hasattr(dataset, "_inputs") else []) != 1:
            return None
        name = type(dataset).__name__.strip("_").removesuffix("Dataset")
        if name not in _ONE_FOR_ONE or (name == "Repeat" and not hasattr(dataset, "_count")):
            obstacles.append(name)
        elif name == "Repeat":  # tf.data's own cardinality is unknown after a copy to a device.
            count = int(dataset._count)
            repeats = 0 if 0 in (count, repeats) else repeats * (count if count > 0 else math.inf)
        dataset = inputs[0]
    return Origin(dataset.loader, None if obstacles else repeats, obstacles[::-1])
