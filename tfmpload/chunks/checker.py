"""Decides which samples and batches don't fit the others."""

from __future__ import annotations

from collections import Counter

from tfmpload.samples.hints import DtypeHints, needs_coercion, set_by
from tfmpload.samples.mismatch import difference, unlike_the_others
from tfmpload.samples.spec import Shapes, Spec

_MOST_VERDICTS = 4096
_AMPLE_LEAD = 1 << 60

Rows = tuple[Spec, list[int]]  # Rows of one batch whose samples have this spec.


class Checker:
    """The consumer alone calls it, in batch order, so that timing has no say in who is blamed.

    Attributes:
        first: The spec of the first batch that was checked.
        expected: What every batch must be like. A shape or a size of None allows any.
        declared: What a sample must be like, or a batch if it is made whole, by the user's
            `output_signature`. The dispatcher reads this one.
        hints: Those of the first batch, or of a status. The dispatcher reads them too.
    """

    def __init__(self, *, is_rowwise: bool) -> None:
        self.first: Spec | None = None
        self.expected: Spec | None = None
        self.declared: Spec | None = None
        self.hints: DtypeHints = {}
        self._is_rowwise = is_rowwise
        self._unit: Spec | None = None  # `expected`, for a sample if batches are made by row.
        self._verdicts: dict[tuple[Spec, Shapes | None], str | None] = {}
        self._lead = 0  # How many more samples have fitted than have not.

    def expect(self, batch: Spec, *, is_declared: bool = False) -> None:
        unit = batch
        if self._is_rowwise:
            unit = batch.with_shapes([shape and shape[1:] for shape in batch.shapes])
        self._verdicts = {}
        self.expected, self._unit, self.declared = batch, unit, unit if is_declared else None
        if is_declared:
            self.hints = {} if self._is_rowwise else set_by(batch)

    def adopt(self, batch: Spec) -> None:
        """The first batch fixes the structure and the dtypes. Shapes may go on changing."""
        if self.expected is None:
            self.expect(batch.with_shapes([None] * len(batch.leaves)))
        self.first = self.first or batch

    def follow(self, other: Checker) -> None:
        """Takes over what the other has learnt, for a batch that is loaded apart from its run."""
        if other.expected is not None:
            self.expect(other.expected, is_declared=other.declared is not None)
        self.first, self.hints = other.first or self.first, other.hints or self.hints
        self._lead = _AMPLE_LEAD

    def unsettled(self, groups: list[Rows]) -> list[Rows]:
        """Those groups of one batch that a hint may change. The first batch sets these."""
        if self.first is None and self.declared is None:
            for spec, _ in groups:
                own = set_by(spec.batched(1) if self._is_rowwise else spec)
                self.hints = own | self.hints
        return [group for group in groups if needs_coercion(group[0], self.hints)]

    def count(self, fitting: int, misfits: int = 0) -> bool:
        """Counts samples, and tells whether those that don't fit are still the odd ones out.

        If the very first sample were the odd one, all the good ones would be replaced by it.
        """
        self._lead += fitting - misfits
        return self._lead > 0 or self.declared is not None

    def objection(self, spec: Spec, shapes: Shapes | None = None) -> str | None:
        """Why a sample doesn't fit, or a whole batch of these `shapes`; None if it does."""
        verdicts, key = self._verdicts, (spec, shapes)
        try:
            return verdicts[key]
        except KeyError:
            if len(verdicts) >= _MOST_VERDICTS:
                verdicts.clear()
        verdicts[key] = self._objection(spec if shapes is None else spec.with_shapes(shapes))
        return verdicts[key]

    def misfits(self, groups: list[Rows], size: int, *, has_failed: bool) -> dict[Spec, str]:
        """The specs in one batch that don't fit what is expected or each other, and why."""
        objections = {spec: why for spec, _ in groups if (why := self.objection(spec))}
        if fitting := [group for group in groups if group[0] not in objections]:
            usual = self._commonest(fitting, has_failed)
            if self.first is None:
                self.adopt(usual.batched(size))
            for spec, _ in fitting:
                if spec != usual and (found := difference(spec.tree, usual.tree)):
                    objections[spec] = unlike_the_others(found)
        return objections

    def _commonest(self, groups: list[Rows], has_failed: bool) -> Spec:
        """A tie goes to the spec of the first batch, or else to the earliest row."""
        votes: Counter[Spec] = Counter()
        for spec, rows in sorted(groups, key=lambda group: min(group[1])):
            votes[spec] += len(rows)
        if len(votes) == 1:
            return next(iter(votes))
        first = self.first and self.first.with_shapes([shape[1:] for shape in self.first.shapes])
        if has_failed and first in votes:  # The rows before a failure may be too few to outvote it.
            return first  # type: ignore[return-value]
        return max(votes, key=lambda spec: (votes[spec], spec == first))

    def _objection(self, spec: Spec) -> str | None:
        if self._unit is None or (found := difference(spec.tree, self._unit.tree)) is None:
            return None
        if self.declared is not None:
            return (
                f"{found}; output_signature says {found.expected}.\n"
                "Nothing is converted silently: change load() or output_signature."
            )
        if found.aspect != "shape":
            return unlike_the_others(found)
        return (
            f"{found}; the others have {found.expected}.\n"
            "Return one shape from load(), or pass output_signature with None for the sizes "
            "that change between batches."
        )
