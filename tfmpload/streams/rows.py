"""Fills `Pack`'s rows from samples that arrive in bundles. Saved statuses depend on how."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.batching.bad_samples import BadSample
from tfmpload.errors import Error
from tfmpload.samples.arrays import Array
from tfmpload.streams.pack import Fields, Pack

WHOLE = -1  # In place of the number of a sample's tokens that have been used.

_CANDIDATES = 96  # With `split=False`, the next samples among which a row's gap is filled.


class Sample:
    __slots__ = ("bad", "data", "key", "length", "used")

    def __init__(self, key: int, data: bytes, length: int, used: int) -> None:
        self.key, self.data, self.length, self.used = key, data, length, used
        self.bad: Sequence[BadSample] = ()  # To be reported when it is first touched.


class Bundle(NamedTuple):
    position: Any
    samples: list[Sample]


Piece = tuple[Sample | None, int, int]  # A start and a length in a sample, or in the padding.


class Rows:
    """`more` gives the next bundle, or None at the epoch's end."""

    def __init__(self, pack: Pack, more: Callable[[], Bundle | None]) -> None:
        self.bundles: deque[Bundle] = deque()  # From the first with a sample that isn't used up.
        self.bad: list[BadSample] = []
        self._pack, self._more = pack, more
        self._waiting: deque[Sample] = deque()

    def next_row(self) -> list[Piece]:
        """Empty at the epoch's end."""
        pieces: list[Piece] = []
        room, splits = self._pack.length, self._pack.split
        while room and (sample := self._front()) is not None:
            if (length := sample.length - sample.used) > room and not splits:
                room = self._fill_gap(pieces, room)
                break
            pieces.append(self._use(sample, length := min(length, room)))
            room -= length
        if pieces and room:
            pieces.append((None, 0, room))
        while self.bundles and all(
            each.used == WHOLE for each in reversed(self.bundles[0].samples)
        ):
            self.bundles.popleft()
        return pieces

    def _front(self) -> Sample | None:
        waiting = self._waiting
        while waiting or self._extend():
            if (sample := waiting[0]).used != WHOLE:
                if sample.used < sample.length:
                    return sample
                self._use(sample, 0)
            waiting.popleft()
        return None

    def _extend(self) -> bool:
        if (bundle := self._more()) is not None:
            self.bundles.append(bundle)
            self._waiting.extend(bundle.samples)
        return bundle is not None

    def _fill_gap(self, pieces: list[Piece], room: int) -> int:
        """With the longest that fit, which leaves the short ones for later gaps."""
        while len(self._waiting) < _CANDIDATES and self._extend():
            pass
        candidates = itertools.islice(self._waiting, _CANDIDATES)
        fitting = [each for each in candidates if each.used == 0 and 0 < each.length <= room]
        for sample in sorted(fitting, key=lambda each: -each.length):
            if sample.length <= room:
                pieces.append(self._use(sample, sample.length))
                room -= sample.length
        return room

    def _use(self, sample: Sample, length: int) -> Piece:
        if sample.bad and not sample.used:
            self.bad += sample.bad
        start = sample.used
        sample.used = start + length if start + length < sample.length else WHOLE
        return sample, start, length


def joined(pack: Pack, fields: Fields, rows: list[list[Piece]]) -> dict[str, Array]:
    pieces, shape = [piece for row in rows for piece in row], (len(rows), pack.length)
    batch, before = {}, 0
    for (key, dtype, _), filler in zip(fields, _fillers(pack, fields), strict=True):
        size = dtype.itemsize
        parts = [
            sample.data[(at := before * sample.length + size * start) : at + size * length]
            if sample
            else filler * length
            for sample, start, length in pieces
        ]
        batch[key] = np.frombuffer(bytearray().join(parts), dtype).reshape(shape)
        before += size
    lengths = np.array([length for _, _, length in pieces], np.int32)
    numbers = [number if piece[0] else 0 for row in rows for number, piece in enumerate(row, 1)]
    segments = np.repeat(np.array(numbers, np.int32), lengths)
    starts = np.repeat(np.cumsum(lengths, dtype=np.int32) - lengths, lengths)
    positions = (np.arange(len(segments), dtype=np.int32) - starts) * (segments > 0)
    return {**batch, "segment_ids": segments.reshape(shape), "positions": positions.reshape(shape)}


def _fillers(pack: Pack, fields: Fields) -> list[bytes]:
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
        fillers.append(filler.tobytes())
    return fillers
