"""What a span holds in place of indices, where a stream, a `Mix` or `Pack` gives the rows.

The trainer keeps many items as columns, and so runs no Python for each. A worker gets each one as
a plain tuple.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Item = tuple[Any, ...]

DRAW = 0  # Its number for random draws.
SOURCE = 1  # Its source's number in the `Mix`, or None.
EPOCH = 2  # How often that source had run out before.
LANE = 3
PART = 4  # The part's index. None in a sized source.
NUMBER = 5  # Its place in the part, or its index in the sized source.
DATA = 6  # Its pickle, or a `Failure`. None in a sized source.

NONE = -1  # None, in a column of numbers.
OWN_EPOCH = -1  # The epoch of a span whose items each have their own, as an endless loader's do.


class Items:
    """`table` has a line for each item, with its fields before `DATA`.

    It has those methods of an array of indices that a chunk uses.
    """

    __slots__ = ("data", "table")

    def __init__(self, table: NDArray[np.int64], data: NDArray[np.object_]) -> None:
        self.table, self.data = table, data

    @classmethod
    def empty(cls, count: int = 0) -> Items:
        return cls(np.empty((count, DATA), np.int64), np.empty(count, object))

    @classmethod
    def joined(cls, pieces: Sequence[Items]) -> Items:
        if len(pieces) <= 1:
            return pieces[0] if pieces else cls.empty()
        tables, data = [each.table for each in pieces], [each.data for each in pieces]
        return cls(np.concatenate(tables), np.concatenate(data))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Any) -> Items:
        return Items(self.table[rows], self.data[rows])

    def __setitem__(self, row: int, item: Item) -> None:
        self.table[row] = [NONE if each is None else each for each in item[:DATA]]
        self.data[row] = item[DATA]

    def __reduce__(self) -> Any:
        return _unpickled, (self.table.tobytes(), self.data.tolist())

    @property
    def nbytes(self) -> int:
        """Of the pickles."""
        return sum(map(operator.length_hint, self.data.tolist()))

    def copy(self) -> Items:
        return Items(self.table.copy(), self.data.copy())

    def item(self, row: int) -> Item:
        return self[row : row + 1].tolist()[0]

    def tolist(self) -> list[Item]:
        columns: list[Any] = self.table.T.tolist()
        for field in (SOURCE, PART):
            if NONE in columns[field]:
                columns[field] = [None if each == NONE else each for each in columns[field]]
        return list(zip(*columns, self.data.tolist(), strict=True))


def index_of(item: Item) -> Any:
    """As `sample_info` and errors give it."""
    return item[NUMBER] if item[PART] is None else (item[PART], item[NUMBER])


def _unpickled(table: bytes, data: list[Any]) -> Items:
    numbers = np.frombuffer(table, np.int64).reshape(-1, DATA)
    return Items(numbers, np.fromiter(data, object, len(data)))
