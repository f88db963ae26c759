"""What `check` returns, and its text and HTML."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, NamedTuple

from tfmpload.chunks.profile import Cost
from tfmpload.errors import SampleError
from tfmpload.inspection.leaves import LeafSummary
from tfmpload.inspection.names import name_of

_MOST_LINES = 20  # Of a table.
_MOST_IN_LINE = 12
_LEAST_SHARE = 0.01


class Overlap(NamedTuple):
    """Samples of the checked loader, and their equals in one of the others."""

    indices: list[Any]
    other: int  # Its place among the others, from 0.
    other_indices: list[Any]


class SlowItem(NamedTuple):
    index: Any
    item: str
    seconds: float


class _Table(NamedTuple):
    title: str
    lines: list[tuple[str, ...]]
    total: int  # It shows only the first ones.

    def caption(self) -> str:
        return self.title + (
            f" (the first {len(self.lines)} of {self.total:,})" * (self.total > len(self.lines))
        )


@dataclass(repr=False, eq=False)
class Report:
    """The result of `check`. Indices are in the form that `Loader.exclude` takes.

    Attributes:
        samples: How many were loaded.
        errors: A `SampleError` for each bad sample, and for each batch or part that failed whole.
        not_finite: The indices of the samples with NaN or infinity.
        bad: Those, and the indices of the bad samples: what to pass to `exclude`.
        leaves: By its name, each leaf's `dtype`, `shapes`, `min`, `max` and `counts`.
        duplicates: Groups of indices with equal samples.
        overlap: For each sample that another loader has too: `indices`, `other`, `other_indices`.
        slowest: The slowest samples, each with `index`, `item` and `seconds`.
        profile: The user's functions and then their library calls: `name`, `seconds`, `share`.
        seconds: The time that loading took, over all workers.
    """

    samples: int
    errors: list[SampleError]
    not_finite: list[Any]
    bad: list[Any]
    leaves: dict[str, LeafSummary]
    duplicates: list[list[Any]]
    overlap: list[Overlap]
    slowest: list[SlowItem]
    profile: list[Cost]
    seconds: float
    excluded: InitVar[int]
    errors_of_others: InitVar[list[int]]
    sources: InitVar[list[Any]]  # It keeps none of them, and names their items now.

    def __post_init__(self, excluded: int, errors_of_others: list[int], sources: list[Any]) -> None:
        self._summary = [self._headline(excluded), *self._advice(errors_of_others)]
        self._tables = [table for table in self._details(*sources) if table.lines]

    def __repr__(self) -> str:
        lines = list(self._summary)
        for table in self._tables:
            widths = [max(map(len, column)) for column in zip(*table.lines, strict=True)]
            lines += ["", table.caption()]
            lines += [
                f"  {'  '.join(map(str.ljust, line, widths))}".rstrip() for line in table.lines
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        headline, *advice = map(html.escape, self._summary)
        parts = [f"<p><b>{headline}</b></p>", *(f"<p>{each}</p>" for each in advice)]
        for table in self._tables:
            cell = '<td style="text-align: left">{}</td>'.format
            rows = ["".join(map(cell, map(html.escape, line))) for line in table.lines]
            parts.append(f"<p><b>{html.escape(table.caption())}</b></p>")
            parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>")
        # Without these classes, a notebook takes the text between two dollar signs for a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _headline(self, excluded: int) -> str:
        copies = sum(len(group) - 1 for group in self.duplicates)
        shared = len({index for each in self.overlap for index in each.indices})
        findings = [
            (len(self.errors), _counted(len(self.errors), "error")),
            (len(self.not_finite), f"{len(self.not_finite):,} with NaN or infinity"),
            (copies, _counted(copies, "duplicate")),
            (shared, f"{shared:,} also in another loader"),
        ]
        found = ", ".join(text for count, text in findings if count) or "no fault found"
        others = f", leaving out {excluded:,} excluded" * bool(excluded)
        return f"Checked {_counted(self.samples, 'sample')}{others}: {found}."

    def _advice(self, errors_of_others: list[int]) -> Iterator[str]:
        if 2 * len(self.bad) > self.samples > 1:
            yield "Most samples are bad, so the fault is likely in load(). See below."
        elif self.bad:
            indices = self.bad if len(self.bad) <= _MOST_LINES else "report.bad"
            yield f"Repair the bad samples, or train without them: loader.exclude({indices})"
        known = set(self.bad)
        if any(isinstance(each.index, list) or each.index not in known for each in self.errors):
            yield "A whole batch or a stream's part has failed, which exclude can't mend."
        if self.overlap:
            yield "Take the shared samples out of one loader, or its scores will be too good."
        if self.duplicates and len(self.duplicates[0]) == self.samples:
            yield "All samples are equal under the same draws. Check that load() uses its item."
        elif self.duplicates:
            yield "Unless the duplicates are meant, exclude all but one of each group."
        for number, count in enumerate(errors_of_others):
            if count:
                yield f"Other loader {number} has {_counted(count, 'error')}: check it by itself."

    def _details(self, source: Any, *others: Any) -> Iterator[_Table]:
        def names(own: Any, indices: list[Any]) -> str:
            return _listed([name_of(own, index) for index in indices[:3]], len(indices))

        def table(title: str, entries: Sequence[Any], line: Any) -> _Table:
            return _Table(title, list(map(line, entries[:_MOST_LINES])), len(entries))

        yield table("Errors", self.errors, lambda each: (str(each).partition("\n")[0],))
        yield table("NaN or infinity", self.not_finite, lambda each: (name_of(source, each),))
        yield table("Duplicates", self.duplicates, lambda group: (names(source, group),))
        yield table(
            "Also in another loader",
            self.overlap,
            lambda each: (
                names(source, each.indices),
                f"in other loader {each.other}: {names(others[each.other], each.other_indices)}",
            ),
        )
        yield table("Leaves", list(self.leaves.items()), lambda pair: _leaf_line(*pair))
        yield table(
            f"Slowest samples (the mean is {_time(self.seconds / max(self.samples, 1))})",
            self.slowest[:5],
            lambda each: (_time(each.seconds), name_of(source, each.index)),
        )
        yield table(
            "Time in your functions, and in the library calls that they make",
            [each for each in self.profile if each.share >= _LEAST_SHARE],
            lambda each: (f"{each.share:4.0%}", _time(each.seconds), each.name),
        )


def _leaf_line(name: str, leaf: LeafSummary) -> tuple[str, ...]:
    shapes = ["others" if shape is None else str(shape) for shape in leaf.shapes]
    if len(shapes) > 1:
        shapes = [f"{s} in {n:,}" for s, n in zip(shapes, leaf.shapes.values(), strict=True)]
    values = "" if leaf.min is None else f"from {leaf.min:.6g} to {leaf.max:.6g}"
    counts = [f"{value!r:.20}: {count:,}" for value, count in (leaf.counts or {}).items()]
    counted = f"counts {_listed(counts[:_MOST_IN_LINE], len(counts))}" if counts else ""
    return name, leaf.dtype, _listed(shapes[:3], len(shapes)), values, counted


def _listed(texts: list[str], total: int) -> str:
    return ", ".join(texts) + f" and {total - len(texts):,} more" * (total > len(texts))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
