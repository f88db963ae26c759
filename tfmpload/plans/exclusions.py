"""One name for a sample of any source, and the set of those that are not to be loaded."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfmpload.samples.hashing import Indices
from tfmpload.samples.items import NONE, NUMBER, PART, SOURCE, Items

# A sample's source in the `Mix`, its part in the stream, and its number. The first two may be NONE.
SampleId = tuple[int, int, int]

_SPREAD = np.array([0x2545F4914F6CDD1D, 0x1E3779B97F4A7C15, 1], np.int64)


def ids_of(indices: Any) -> Indices:
    """A line with the `SampleId` of each of a span's indices."""
    if isinstance(indices, Items):
        return indices.table[:, [SOURCE, PART, NUMBER]]
    ids = np.full((len(indices), 3), NONE, np.int64)
    ids[:, 2] = indices
    return ids


def public_index(sample: Any) -> Any:
    """The user's name for a `SampleId`: `number`, `(part, number)`, or `(source, either)`."""
    source, part, number = map(int, sample)
    index = number if part == NONE else (part, number)
    return index if source == NONE else (source, index)


class Excluded:
    """It never changes. With `fills_rows`, a stand-in takes the row of each of these samples."""

    def __init__(self, samples: frozenset[SampleId], *, fills_rows: bool) -> None:
        self.samples, self.fills_rows = samples, fills_rows
        self._hashes = np.sort(np.array(list(samples), np.int64).reshape(-1, 3) @ _SPREAD)

    def rows_in(self, indices: Any) -> list[int]:
        """The places of excluded samples among a span's indices. No Python runs for the others."""
        hashes = (ids := ids_of(indices)) @ _SPREAD
        nearest = self._hashes.take(self._hashes.searchsorted(hashes), mode="clip")
        rows = np.flatnonzero(nearest == hashes).tolist()
        return [row for row in rows if tuple(ids[row].tolist()) in self.samples]
