"""Where the batches of a chunk lie in its slot, and the guess on which that rests."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.executor.failure import BadSample
from tfmpload.samples.arrays import ALIGNMENT, TEXT, Array, aligned_size
from tfmpload.samples.spec import Shapes, Spec, flatten

SMALL_BYTES = 1 << 19  # Copying a batch of this size costs less than handing it over alone.
MOST_BATCHES = 256

_MOST_COPIED_BYTES = 8 << 20
# Batches that are not copied out of their chunk keep each other's memory alive.
_MOST_SHARED_BYTES = 96 << 20
_MOST_SHARED_BATCHES = 16
_STEADY_AFTER = 8
_PEAK_MEMORY = 128


class SlotLayout(NamedTuple):
    """A slot holds a table for each leaf. Each line of a table is the cell of one batch.

    A batch's array fills its cell from the start, so batches may differ in shape.
    """

    spec: Spec  # Of a sample if batches are made row by row; otherwise of a batch, without sizes.
    cells: tuple[int, ...]  # For each leaf, the elements that a cell has room for.
    batches: int

    @property
    def nbytes(self) -> int:
        pairs = zip(self.spec.leaves, self.cells, strict=True)
        return sum(self._table_bytes(leaf.dtype, cell) for leaf, cell in pairs)

    def tables(self, memory: Array) -> list[Array]:
        """Text can't live in shared memory. Each process has its own table for it."""
        tables, offset = [], 0
        for (dtype, _, _), cell in zip(self.spec.leaves, self.cells, strict=True):
            if dtype.hasobject:
                tables.append(np.full((self.batches, cell), b"" if dtype == TEXT else None, dtype))
            else:
                tables.append(np.ndarray((self.batches, cell), dtype, memory, offset))
            offset += self._table_bytes(dtype, cell)
        return tables

    def as_rows(self, tables: list[Array], size: int) -> list[Array]:
        """The tables with a line for each sample, where each batch has `size` of them."""
        pairs = zip(tables, self.spec.leaves, strict=True)
        return [table.reshape(self.batches * size, *leaf.shape) for table, leaf in pairs]

    def _table_bytes(self, dtype: np.dtype[np.generic], cell: int) -> int:
        return 0 if dtype.hasobject else aligned_size(self.batches * cell * dtype.itemsize)


class _Guess(NamedTuple):
    spec: Spec
    sizes: tuple[int, ...]  # For each leaf: the elements of a row, or else of a batch.
    is_steady: bool
    wastes_little: bool  # Cells of these sizes are small, or most of them would be filled.


class Forecast:
    """What the next batches will be like, judging by the latest. A wrong guess costs a copy.

    Whichever thread accepts results observes them. The guess is replaced in one step, so that the
    other thread can read it without a lock.
    """

    def __init__(self, *, is_rowwise: bool) -> None:
        self._is_rowwise = is_rowwise
        self._guess: _Guess | None = None
        self._latest: tuple[int, ...] = ()
        self._doubt = 0  # Observations to go until the shapes count as steady again.
        self._peaks: list[tuple[int, ...]] = []  # Of the current stretch, and of the one before.
        self._observed = 0
        self._text_bytes = 0.0  # For each row.

    def observe(self, spec: Spec, shapes: Shapes) -> None:
        """Takes the spec and the shapes of a sample, or those of a batch that was made whole."""
        sizes, guess = tuple(map(math.prod, shapes)), self._guess
        is_like = guess is not None and spec == guess.spec
        if is_like and sizes == self._latest:
            self._doubt = max(0, self._doubt - 1)
        else:
            self._doubt = 0 if guess is None else _STEADY_AFTER
        self._latest, self._observed = sizes, self._observed + 1
        if not is_like:
            self._peaks = [sizes, sizes]
        elif self._observed % _PEAK_MEMORY:
            self._peaks[0] = tuple(map(max, self._peaks[0], sizes))
        else:
            self._peaks = [sizes, self._peaks[0]]
        cells = tuple(map(max, *self._peaks)) if self._doubt else sizes
        nbytes = _nbytes(spec, cells)
        wastes_little = nbytes <= SMALL_BYTES or 4 * _nbytes(spec, sizes) >= 3 * nbytes
        self._guess = _Guess(spec, cells, not self._doubt, wastes_little)

    def observe_text(self, texts: list[Array], rows: int) -> None:
        strings = (text.flat for text in texts if text.dtype == TEXT)
        self._text_bytes = sum(sum(map(len, each)) for each in strings) / rows

    def batch_bytes(self, size: int) -> int | None:
        """The memory of a batch with so many rows. None until something has been observed."""
        if (guess := self._guess) is None:
            return None
        return sum(self._cell_bytes(guess, size)) + int(self._text_bytes * size)

    def has_little_text(self, size: int) -> bool:
        return self._text_bytes * size <= SMALL_BYTES

    def layout(self, batches: int, size: int) -> SlotLayout | None:
        """None if the shapes keep changing, unless roomy cells can hold them at little cost."""
        if (guess := self._guess) is None:
            return None
        if self._is_rowwise:
            cells = tuple(size * each for each in guess.sizes)
            return SlotLayout(guess.spec, cells, batches) if guess.is_steady else None
        return SlotLayout(guess.spec, guess.sizes, batches) if guess.wastes_little else None

    def most_batches(self, size: int, *, can_share: bool) -> int:
        """How many batches one chunk may hold.

        `can_share` says that the consumer takes several at once, and needs no copy of large ones.
        """
        guess, nbytes = self._guess, self.batch_bytes(size)
        if guess is None or nbytes is None or self.layout(1, size) is None:
            return 1
        if nbytes <= SMALL_BYTES:
            return min(MOST_BATCHES, _MOST_COPIED_BYTES // max(nbytes, 1))
        # TensorFlow would copy a large array out of a cell that is not aligned.
        cells = self._cell_bytes(guess, size)
        if not can_share or any(cell % ALIGNMENT and cell > SMALL_BYTES for cell in cells):
            return 1
        return max(1, min(_MOST_SHARED_BATCHES, _MOST_SHARED_BYTES // nbytes))

    def _cell_bytes(self, guess: _Guess, size: int) -> list[int]:
        rows = size if self._is_rowwise else 1
        pairs = zip(guess.sizes, guess.spec.leaves, strict=True)
        return [rows * elements * leaf.dtype.itemsize for elements, leaf in pairs]


def _nbytes(spec: Spec, sizes: tuple[int, ...]) -> int:
    return sum([size * leaf.dtype.itemsize for size, leaf in zip(sizes, spec.leaves, strict=True)])


class Group(NamedTuple):
    """One or more batches that leave their chunk together.

    The last batch of an epoch, and one with bad samples, is a group by itself. The group of a
    batch that has lost all its samples holds no batch.
    """

    spec: Spec  # It gives the nesting.
    tables: list[Array]  # For each leaf, a cell for each batch. See `SlotLayout`.
    shapes: list[Shapes]  # For each batch.
    ends_epoch: bool
    bad_samples: Sequence[BadSample] = ()
    indices_of: Callable[[int], Any] | None = None  # It takes one of `numbers`, and holds no slot.
    numbers: range = range(0)  # One for each batch.

    @classmethod
    def dropped(cls, ends_epoch: bool, bad_samples: Sequence[BadSample]) -> Group:
        """Its spec means nothing: there may not have been a good sample yet."""
        return cls(flatten(np.empty(0))[0], [], [], ends_epoch, bad_samples)

    @property
    def samples(self) -> int:
        return sum(shapes[0][0] if shapes and shapes[0] else 1 for shapes in self.shapes)

    def part(self, batches: slice) -> Group:
        tables = [table[batches] for table in self.tables]
        shapes, numbers = self.shapes[batches], self.numbers[batches]
        return self._replace(tables=tables, shapes=shapes, numbers=numbers)

    def indices(self, batch: int) -> Any:
        """Those of a batch's samples, as a span has them."""
        assert self.indices_of is not None
        return self.indices_of(self.numbers[batch])

    def first(self) -> Any:
        """The first batch, nested as the user made it."""
        pairs = zip(self.tables, self.shapes[0], strict=True)
        return self.spec.build([table[0, : math.prod(s)].reshape(s) for table, s in pairs])
