"""The samples of `Loader.exclude`, and the step from which each has been left out."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfmpload.cursor.status.fields import damaged
from tfmpload.errors import shown
from tfmpload.plans.exclusions import Excluded, SampleId, public_index
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.stream import Stream
from tfmpload.samples.items import NONE
from tfmpload.system.locks import new_lock

STATUS_KEY = "excluded"

# Samples, each group with the first step without them. That is infinite until a batch is read.
Groups = list[tuple[float, frozenset[SampleId]]]


class Exclusions:
    """Any thread may call it. `current` holds for whatever is loaded from now on."""

    def __init__(self, source: Any, *, fills_rows: bool) -> None:
        self.current: Excluded | None = None
        self._source, self._fills_rows = source, fills_rows
        self._groups: Groups = []
        self._earlier: Excluded | None = None  # What `at` has given last.
        self._of_script: frozenset[SampleId] = frozenset()  # The others came with a status.
        self._lock = new_lock()

    def add(self, indices: Any) -> bool:
        """True if some are new. If it raises, it has changed nothing."""
        given = frozenset(_sample_id(each, self._source) for each in _listed(indices))
        with self._lock:
            new = given - self.current.samples if self.current else given
            self._of_script |= given
            self._set([*self._groups, (math.inf, new)])
        return bool(new)

    def fill_rows(self) -> None:
        """From now on, stand-ins keep the batches full."""
        with self._lock:
            self._fills_rows = True
            self._set(self._groups)

    def note_read(self, step: int, excluded: Excluded) -> None:
        """The batch of this step has been loaded without those samples."""
        with self._lock:
            self._groups = [
                (step if step < first and samples <= excluded.samples else first, samples)
                for first, samples in self._groups
            ]

    def at(self, step: int) -> Excluded | None:
        """Those that held for a batch which has been read."""
        with self._lock:
            groups = [group for group in self._groups if group[0] <= step]
            self._earlier = self._joined(groups, self._earlier)
            return self._earlier

    def encode(self, step: int) -> list[Any]:
        """For the status of this step: pairs of a first step and its indices, as JSON has them."""
        by_step: dict[int, set[SampleId]] = {}
        for first, samples in self._groups:
            by_step.setdefault(int(min(first, step)), set()).update(samples)
        return [
            [first, [_as_json(public_index(each)) for each in sorted(samples)]]
            for first, samples in sorted(by_step.items())
        ]

    def decode(self, statuses: Sequence[Mapping[str, Any]]) -> Groups:
        """Raises StatusError."""
        groups: Groups = []
        for saved in (status.get(STATUS_KEY, []) for status in statuses):
            try:
                for first, indices in saved:
                    samples = frozenset(_sample_id(each, self._source) for each in indices)
                    groups.append((_number(first, math.inf, "steps"), samples))
            except (TypeError, ValueError):
                expected = "pairs of a step and indices into this source"
                raise damaged(STATUS_KEY, saved, expected) from None
        return groups

    def restore(self, groups: Groups) -> None:
        """The script's own exclusions hold from the restored place on, unless the run had them."""
        with self._lock:
            restored = frozenset[SampleId]().union(*(samples for _, samples in groups))
            self._set([*groups, (math.inf, self._of_script - restored)])

    def _set(self, groups: Groups) -> None:
        self._groups = [group for group in groups if group[1]]
        self.current = self._joined(self._groups, self.current)

    def _joined(self, groups: Groups, known: Excluded | None) -> Excluded | None:
        samples = frozenset[SampleId]().union(*(samples for _, samples in groups))
        if known is not None and (samples, self._fills_rows) == (known.samples, known.fills_rows):
            return known  # So what has been loaded ahead stays of use.
        return Excluded(samples, fills_rows=self._fills_rows) if samples else None


def _listed(indices: Any) -> Iterable[Any]:
    if isinstance(indices, (str, bytes, Mapping)):
        raise TypeError(f"exclude takes a list of indices, not {shown(indices)}.")
    indices = np.asarray(indices).tolist() if hasattr(indices, "__array__") else indices
    return indices if hasattr(indices, "__iter__") else [indices]


def _sample_id(index: Any, source: Any) -> SampleId:
    number = NONE
    if isinstance(source, Mix):
        first, index = _pair(index, "In a Mix, an index is the pair (source, index in that source)")
        source = source.sources[number := _number(first, len(source.sources), "sources")]
    if not isinstance(source, Stream):
        return number, NONE, _number(index, len(source), "items")
    part, place = _pair(index, "In a stream, an index is the pair (part, number in that part)")
    return number, _number(part, len(source.parts), "parts"), _number(place, 2**62, "items")


def _pair(value: Any, rule: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{rule}, not {shown(value)}. Pass a list of such pairs.")
    return value


def _number(value: Any, count: float, what: str) -> int:
    if isinstance(value, (bool, np.bool_)):
        raise TypeError("exclude takes indices, not a mask. Pass np.flatnonzero(mask).")
    if not isinstance(value, numbers.Integral):
        raise TypeError(
            f"exclude takes indices, not {shown(value)}. Take them from batch_at(step).indices or "
            "from check's report. For a file, pass paths.index(name)."
        )
    if not 0 <= int(value) < count:
        raise ValueError(f"The index {value} is out of range: there are {count} {what}.")
    return int(value)


def _as_json(index: Any) -> Any:
    return list(map(_as_json, index)) if isinstance(index, tuple) else index
