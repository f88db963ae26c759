"""What a sampler of the user's own has given, and the way through an order that may have no end."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfmpload.errors import StatusError
from tfmpload.executor.forks import ProcessLock
from tfmpload.samples.hashing import Indices

_BLOCK = 1 << 16
_LAST_BATCHES = 2  # A block leaves so many, or `drop_remainder` could leave none of the last one.


class Drawn(NamedTuple):
    """An epoch's order, or one block of a `LongOrder`."""

    ids: Indices
    sizes: Indices | None = None  # Of its batches, if the sampler has formed those itself.
    order: LongOrder | None = None
    first: int = 0  # The indices before it,
    digest: int = 0  # and their digest.
    goes_on: bool = False

    def digest_at(self, count: int) -> int:
        """Of all indices before this place in the block. Statuses store it."""
        return zlib.crc32(self.ids[:count].astype("<i8").tobytes(), self.digest)


def joined(pieces: list[Drawn]) -> Drawn:
    ids = np.concatenate([np.empty(0, np.int64), *(each.ids for each in pieces)])
    sizes = [each.sizes for each in pieces if each.sizes is not None]
    return Drawn(ids, np.concatenate(sizes) if sizes else None)


class LongOrder:
    """It holds a few blocks. For an earlier place, it runs the sampler again from the start.

    `first` and `rest` are the pieces of the run that has shown the order to be long.
    """

    def __init__(
        self, first: Drawn, rest: Iterator[Drawn], run_again: Callable[[], Iterator[Drawn]]
    ) -> None:
        self._held, self._rest, self._run_again = first, rest, run_again
        self._is_intact = True  # False after an error or Ctrl-C in the sampler.
        self._lock = ProcessLock()

    def block(self, first: int, digest: int, stride: int) -> Drawn:
        """Whole batches from this place on. Raises StatusError if the way there has changed."""
        with self._lock():
            if first < self._held.first or not self._is_intact:
                self._held, self._rest = joined([]), self._run_again()
            self._is_intact = False
            while self._held.first + len(self._held.ids) < first:
                self._drop(len(self._held.ids))
                if not self._read():
                    break
            self._drop(first - self._held.first)
            goes_on = True
            while goes_on and not self._has_a_block(stride):
                goes_on = self._read()
            held, self._is_intact = self._held, True
        if (held.first, held.digest) != (first, digest) or not len(held.ids):
            raise StatusError(
                f"The sampler's order is too long to store, and its first {first:,} indices are no "
                "longer those that it gave before. Have it start from a fixed seed each time that "
                "it is iterated, or give its epochs an end."
            )
        if not goes_on:
            return held._replace(order=self)
        if held.sizes is None:
            count, sizes = -(-_BLOCK // stride) * stride, None
        else:
            batches = int(np.searchsorted(np.cumsum(held.sizes[:_BLOCK]), _BLOCK)) + 1
            sizes = held.sizes[: min(batches, len(held.sizes) - _LAST_BATCHES)]
            count = int(sizes.sum())
        return held._replace(ids=held.ids[:count], sizes=sizes, order=self, goes_on=True)

    def _has_a_block(self, stride: int) -> bool:
        ids, sizes = self._held[:2]
        is_long = len(ids) >= _BLOCK + _LAST_BATCHES * stride
        return is_long and (sizes is None or len(sizes) > _LAST_BATCHES)

    def _read(self) -> bool:
        if (piece := next(self._rest, None)) is not None:
            both = joined([self._held, piece])
            self._held = self._held._replace(ids=both.ids, sizes=both.sizes)
        return piece is not None

    def _drop(self, count: int) -> None:
        """Only whole batches are dropped, so another order may fail to reach the place."""
        held, sizes = self._held, self._held.sizes
        if sizes is not None:
            batches = int(np.searchsorted(np.cumsum(sizes), count, "right"))
            count, sizes = int(sizes[:batches].sum()), sizes[batches:]
        count = min(count, len(held.ids))
        self._held = Drawn(held.ids[count:], sizes, None, held.first + count, held.digest_at(count))
