"""The source that `preload` returns: records, one after the other, in memory or in a file."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfmpload.errors import Error
from tfmpload.executor import resources
from tfmpload.preloading.records import Record, decode, named_tuple
from tfmpload.samples.arrays import Array

_MEMORY_SHARE = 0.8


class Preloaded(Sequence[Any]):
    """Each read gives a copy, which the reader may change.

    There is no Python object for each sample, so that all workers can share the same pages.
    """

    def __init__(self, data: Any, bounds: Array, named_tuples: Iterable[str]) -> None:
        self._data, self._bounds = data, bounds
        # Looked up here and not in the workers, so that all of them get the same classes.
        self._classes = {name: named_tuple(name) for name in named_tuples}

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"Index {index} is out of range for {len(self)} samples.")
        record = self._record(index % len(self))
        return decode(record if record.flags.owndata else record.copy(), self._classes)

    def _record(self, index: int) -> Any:
        start, end = self._bounds[index : index + 2].tolist()
        return self._data[start:end]

    def __repr__(self) -> str:
        return f"<{len(self)} preloaded samples, {self._bounds[-1] / 1e6:.1f} MB>"


def pour(records: Iterable[Record], write: Callable[[bytearray], None]) -> tuple[Array, list[str]]:
    """Writes each record. Returns their bounds, and the named tuples in them."""
    bounds, named_tuples = array.array("q", [0]), set()
    for record in records:
        write(record.data)
        bounds.append(bounds[-1] + len(record.data))
        named_tuples |= record.named_tuples
    return np.array(bounds, np.int64), sorted(named_tuples)


def in_memory(records: Iterable[Record]) -> Preloaded:
    data, room = bytearray(), _MEMORY_SHARE * resources.available_memory()

    def write(record: bytearray) -> None:
        if len(data) + len(record) > room:
            raise Error(
                f"The preloaded samples need more than the {room / 1e9:.2f} GB of memory that "
                "can be spared. Pass path= to keep them in a file."
            )
        data.extend(record)

    bounds, named_tuples = pour(records, write)
    return Preloaded(np.frombuffer(data, np.uint8), bounds, named_tuples)
