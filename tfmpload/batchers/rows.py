"""Fills `Pack`'s rows from samples that arrive in bundles. Saved statuses depend on how."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batchers.pack import Fields, Pack, record_of
from tfmpload.errors import Error
from tfmpload.executor.failure import BadSample
from tfmpload.plans.streams.config import keys_of
from tfmpload.samples.arrays import Array
from tfmpload.samples.items import DATA, Items

WHOLE = -1  # In place of the number of a sample's tokens that have been used.

_PADDING, _NO_DATA = -1, np.array([b""], object)
_CANDIDATES = 96  # With `split=False`, the next samples among which a row's gap is filled.


class Bundle(NamedTuple):
    """Samples that were loaded together, as columns."""

    position: Any
    items: Items
    data: Array
    lengths: Array
    bad: list[tuple[int, BadSample]]  # Each is reported when that sample has its turn.


class Slices(NamedTuple):
    """Stretches of samples, as columns. Padding has `_PADDING` for its start."""

    data: Array
    starts: Array
    lengths: Array
    origin: tuple[Array, Array, slice] | None = None  # The columns of `Items`, and its rows there.


class Rows:
    """Holds the samples from the first bundle that isn't used up on.

    `more` gives the next bundle, or None at the epoch's end. `used` has, by their keys, how many
    tokens of some samples an earlier run has used.
    """

    def __init__(self, pack: Pack, more: Callable[[], Bundle | None], used: dict[int, int]) -> None:
        self.bad: list[BadSample] = []
        self._pack, self._more, self._earlier = pack, more, dict(used)
        self._bundles: list[tuple[Any, int]] = []  # The position and the size of each.
        self._table, self._data = np.empty((0, DATA), np.int64), np.empty(0, object)
        self._pickles = np.empty(0, object)
        self._lengths = self._left = np.empty(0, np.int64)  # `_left` are a sample's unused tokens.
        self._is_done = np.empty(0, bool)  # A sample without tokens is done once it has its turn.
        self._front = 0  # All before it are done.
        self._waiting_bad: list[tuple[int, BadSample]] = []
        self._pieces: list[Slices] = []

    @property
    def awaits_used(self) -> bool:
        """Whether samples that an earlier run has used are still to come."""
        return bool(self._earlier)

    @property
    def tokens(self) -> int:
        """Those that it holds, and that are in no row yet."""
        return int(self._left.sum())

    def fill(self, count: int) -> tuple[int, list[Slices]]:
        """The number of rows and their pieces. Only the epoch's end makes it less than `count`."""
        length, rows, self._pieces = self._pack.length, 0, []
        for room in [count * length] if self._pack.split else [length] * count:
            if (gap := self._fill(room)) == room:
                break
            rows += -((gap - room) // length)
            if gap % length:
                self._pieces.append(Slices(_NO_DATA, *np.array([[_PADDING], [gap % length]])))
        self._drop_finished()
        return rows, self._pieces

    def place(self) -> tuple[Any, Callable[[], dict[int, int]]]:
        """The first bundle's position, if it holds any, and what `used` would be from here on."""
        table, lengths, earlier = self._table, self._lengths, dict(self._earlier)
        left, is_done = self._left.copy(), self._is_done.copy()

        def used() -> dict[int, int]:
            rows = np.flatnonzero(counts := np.where(is_done, WHOLE, lengths - left))
            return earlier | dict(zip(keys_of(table[rows]), counts[rows].tolist(), strict=True))

        return self._bundles[0][0] if self._bundles else None, used

    def _fill(self, room: int) -> int:
        """Returns the room that is left."""
        while room and (self._front < len(self._left) or self._extend()):
            front, ends = self._front, self._left[self._front :].cumsum()
            count = int(ends.searchsorted(room))
            count += count < len(ends) and int(ends[count]) == room
            if count:
                self._front += count
                room -= self._use(slice(front, front + count))
            if room and count < len(ends):
                if not self._pack.split:
                    return self._fill_gap(room)
                at = slice(self._front, self._front + 1)
                start = self._lengths[at] - self._left[at]
                origin = self._table, self._pickles, at
                self._pieces.append(Slices(self._data[at], start, np.array([room]), origin))
                self._left[at] -= room
                self._report(at.start, at.stop)
                return 0
        return room

    def _fill_gap(self, room: int) -> int:
        """With the longest that fit, which leaves the short ones for later gaps."""
        while len(self._left) - self._front < _CANDIDATES and self._extend():
            pass
        own = slice(self._front, self._front + _CANDIDATES)
        lengths = self._lengths[own] * (self._left[own] == self._lengths[own])
        while (lengths := lengths * (lengths <= room)).any():
            lengths[best := int(lengths.argmax())] = 0
            room -= self._use(slice(self._front + best, self._front + best + 1))
        return room

    def _use(self, rows: slice) -> int:
        """All that is left of these samples. Returns how many tokens that is."""
        left, origin = self._left[rows].copy(), (self._table, self._pickles, rows)
        self._pieces.append(Slices(self._data[rows], self._lengths[rows] - left, left, origin))
        self._left[rows], self._is_done[rows] = 0, True
        self._report(rows.start, rows.stop)
        return int(left.sum())

    def _report(self, start: int, stop: int) -> None:
        if waiting := self._waiting_bad:
            self.bad += [bad for row, bad in waiting if start <= row < stop]
            self._waiting_bad = [(row, bad) for row, bad in waiting if not start <= row < stop]

    def _extend(self) -> bool:
        if self._front == len(self._left):
            self._drop_finished()
        if (bundle := self._more()) is None:
            return False
        used, left = np.zeros(len(bundle.lengths), np.int64), bundle.lengths.copy()
        if self._earlier:
            used[:] = [self._earlier.pop(key, 0) for key in keys_of(bundle.items.table)]
            left = np.where(used == WHOLE, 0, np.maximum(left - used, 0))
        held = len(self._left)
        self._waiting_bad += [(held + row, bad) for row, bad in bundle.bad if not used[row]]
        self._bundles.append((bundle.position, len(left)))
        items = bundle.items
        new = items.table, items.data, bundle.data, bundle.lengths, left, used == WHOLE
        pairs = zip(self._columns, new, strict=True)
        self._columns = list(map(np.concatenate, pairs) if held else new)
        return True

    def _drop_finished(self) -> None:
        while self._bundles and (
            self._front >= (size := self._bundles[0][1]) or self._is_done[:size].all()
        ):
            del self._bundles[0]
            self._columns = [column[size:] for column in self._columns]
            self._front = max(self._front - size, 0)
            self._waiting_bad = [(row - size, bad) for row, bad in self._waiting_bad]

    @property
    def _columns(self) -> list[Array]:
        return [self._table, self._pickles, self._data, self._lengths, self._left, self._is_done]

    @_columns.setter
    def _columns(self, columns: list[Array]) -> None:
        self._table, self._pickles, self._data, self._lengths, self._left, self._is_done = columns


def items_in(batches: list[list[Slices]], number: int) -> Items:
    """Those that have tokens in one of the batches, in the order of its rows."""
    pairs = [(each.origin, each.lengths) for each in batches[number] if each.origin]
    return Items.joined([Items(t, pickles)[rows][sizes > 0] for (t, pickles, rows), sizes in pairs])


def joined(
    length: int, fields: Fields, fillers: list[Array], all_pieces: list[Slices]
) -> dict[str, Array]:
    """The rows that these pieces fill."""
    data, starts, lengths = map(np.concatenate, list(zip(*all_pieces, strict=True))[:3])
    record, ends, is_sample = record_of(fields), lengths.cumsum(), starts != _PADDING
    starts *= record.itemsize
    spans = map(slice, starts.tolist(), (starts + lengths * record.itemsize).tolist())
    stretches: Any = map(operator.getitem, data.tolist(), spans)
    tokens, count = np.frombuffer(bytearray().join(stretches), record), int(ends[-1])
    # A segment ends with each piece, and with each row.
    edges = np.array(sorted({*ends.tolist(), *range(0, count, length)}), np.int32)
    begins, sizes = edges[:-1], edges[1:] - edges[:-1]
    numbers = np.arange(1, len(edges)) - begins.searchsorted(begins - begins % length)
    numbers *= is_sample[ends.searchsorted(begins, "right")]
    segments, positions = numbers.astype(np.int32).repeat(sizes), np.arange(count, dtype=np.int32)
    positions -= begins.repeat(sizes)
    batch = {key: np.ascontiguousarray(tokens[f"f{n}"]) for n, (key, _, _) in enumerate(fields)}
    if len(tokens) < count:
        positions *= (is_used := segments > 0)
        for (key, values), filler in zip(list(batch.items()), fillers, strict=True):
            batch[key] = np.full(count, filler)
            batch[key][is_used] = values
    batch |= {"segment_ids": segments, "positions": positions}
    return {key: array.reshape(-1, length) for key, array in batch.items()}


def fillers_of(pack: Pack, fields: Fields) -> list[Array]:
    keys = [key for key, _, _ in fields]
    values = pack.value if isinstance(pack.value, Mapping) else dict.fromkeys(keys, pack.value)
    if unknown := [key for key in values if key not in keys]:
        raise Error(f"Pack's value has the key {unknown[0]!r}, and the samples only {keys}.")
    fillers = []
    for key, dtype, _ in fields:
        with np.errstate(all="ignore"):
            filler = np.array(value := values.get(key, 0)).astype(dtype)
        if dtype.kind != "f" and filler.item() != value:
            raise Error(f"Pack's value {value} doesn't fit {key}, which is {dtype}.")
        fillers.append(filler)
    return fillers
