"""What the batches of one loader have in common, and what the earlier ones teach."""

from __future__ import annotations

from typing import Any

from tfmpload.batching.job import ErrorPolicy, LoadOptions
from tfmpload.executor.protocol import Slot
from tfmpload.executor.work import Size
from tfmpload.samples.contract import Contract
from tfmpload.samples.spec import Spec
from tfmpload.sources.columns import is_plain

_STEADY_AFTER = 8


class Stream:
    def __init__(self, recipe: LoadOptions, faults: ErrorPolicy) -> None:
        self.source = recipe.source
        self.is_rowwise = recipe.is_rowwise
        self.load_batches = recipe.load_batches
        self.faults = faults
        self.contract: Contract | None = None
        self.first: Spec | None = None  # Of the first batch that was read, as a batch.
        self.row_bytes: float | None = None
        self.changes_each_epoch = False
        self.edition: tuple[Any, Slot] | None = None  # See `editions`.
        self._source_is_plain = is_plain(recipe.source)
        self._latest: Spec | None = None
        self._doubt = 0
        self._agreement = 0

    @property
    def forecast(self) -> Spec | None:
        """The spec to prepare slots for. A wrong guess costs a copy, and changes nothing."""
        return None if self._doubt else self._latest

    @property
    def nesting(self) -> Spec:
        """One for all batches, so that a dict's keys always come in one order."""
        assert self.contract is not None
        return self.contract.batch

    def size_of(self, rows: int) -> Size:
        nbytes = None if self.row_bytes is None else int(self.row_bytes * rows)
        return Size(rows, 1 if self.load_batches else rows, self.is_rowwise, nbytes)

    def observe(self, sample: Spec) -> None:
        if sample is self._latest or sample == self._latest:
            self._doubt = max(0, self._doubt - 1)
        else:
            self._doubt = 0 if self._latest is None else _STEADY_AFTER
            self._latest, self.row_bytes = sample, sample.nbytes(64) / 64

    def adopt(self, batch: Spec) -> None:
        """The first batch fixes the structure and the dtypes. Shapes may go on changing."""
        if self.first is None:
            self.first = batch
            self.contract = self.contract or Contract(batch.with_shapes([None] * len(batch.leaves)))

    def is_settled(self, fitting: int, misfits: int) -> bool:
        """Counts samples, and tells whether those that don't fit are the odd ones out.

        If the very first sample were the odd one, all the good ones would be replaced by it.
        """
        self._agreement += fitting - misfits
        return self._agreement > 0 or (self.contract is not None and self.contract.declared)

    def item(self, index: int) -> tuple[Any, ...]:
        """`(source[index],)`, or nothing if that would run the user's code in the parent."""
        return (self.source[index],) if self._source_is_plain else ()
