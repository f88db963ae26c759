"""Takes the samples for `Pack` from the prefetcher, and holds them to one form."""

from __future__ import annotations

import numpy as np

from tfmpload.batchers.pack import Fields, fields_of, record_of, records
from tfmpload.batchers.rows import Bundle
from tfmpload.chunks.bad_samples import BadSamples
from tfmpload.chunks.checker import Checker
from tfmpload.chunks.layout import Group
from tfmpload.executor.failure import BadSample, Failure
from tfmpload.plans.plan import Span
from tfmpload.plans.streams.plan import StreamPlan
from tfmpload.samples.arrays import Array, as_floats
from tfmpload.samples.spec import Spec, flatten

_FLOAT = np.dtype(np.float32)


class Bundles:
    """`batches` is the checker of the packed batches. A status keeps its hints."""

    def __init__(self, batches: Checker) -> None:
        self.fields: Fields = ()  # Of the samples that fit.
        self._batches, self._samples, self._usual = batches, Checker(is_rowwise=True), ""

    def of(self, group: Group, plan: StreamPlan, span: Span) -> Bundle:
        texts, data, lengths = (table[0, : span.size] for table in group.tables)
        # An item that could not be read has no row.
        rows = [bad.key[2] - span.first_draw for bad in group.bad_samples]
        bad = [(r * (0 <= r < span.size), b) for r, b in zip(rows, group.bad_samples, strict=True)]
        if set(texts.tolist()) <= {"", self._usual}:
            self._samples.count(int(np.count_nonzero(lengths)))
        else:
            data, lengths = data.copy(), lengths.copy()
            bad += self._sort_out(texts, data, lengths, plan, span)
        bad.sort(key=lambda pair: pair[0])
        return Bundle(span.position, span.indices, data, lengths, bad)

    def _sort_out(
        self, texts: Array, data: Array, lengths: Array, plan: StreamPlan, span: Span
    ) -> list[tuple[int, BadSample]]:
        """Takes the tokens from the samples that don't fit, which `on_error` then deals with."""
        kinds = list(dict.fromkeys(filter(None, texts.tolist())))
        if not self.fields:
            floats = [f for text in kinds for f in fields_of(text) if f[1:] == (_FLOAT, True)]
            own = {key: (_FLOAT.name, list[int | None]([None])) for key, _, _ in floats}
            self._batches.hints = own | self._batches.hints
        forms: dict[Spec, tuple[str, Fields, list[int]]] = {}
        for text in kinds:
            for row in np.flatnonzero(texts == text).tolist():
                fields, data[row] = self._with_floats(fields_of(text), data[row])
                sample = {key: np.zeros((), dtype) for key, dtype, _ in fields}
                forms.setdefault(flatten(sample)[0], (text, fields, []))[2].append(row)
        groups = [(spec, rows) for spec, (_, _, rows) in forms.items()]
        objections = self._samples.misfits(groups, span.size, has_failed=False)
        for spec in forms.keys() - objections.keys():
            text, fields, _ = forms[spec]
            self.fields = self.fields or fields
            self._usual = text if fields == fields_of(text) else self._usual
        misfits = {row: why for spec, why in objections.items() for row in forms[spec][2]}
        is_decided = self._samples.count(
            int(np.count_nonzero(lengths)) - len(misfits), len(misfits)
        )
        judged = BadSamples(None, plan.policy.on_error, plan, span)
        for row in sorted(misfits):
            judged.add(row, Failure(misfits[row]), is_undecided=not is_decided)
            data[row], lengths[row] = b"", 0
        if judged.fatal:
            raise judged.fatal[0].error
        return list(judged.tolerated.get(0, {}).items())

    def _with_floats(self, fields: Fields, data: bytes) -> tuple[Fields, bytes]:
        """Python's whole numbers become floats where the first samples have floats."""
        hints, values = self._batches.hints, np.frombuffer(data, record_of(fields))
        arrays = [
            as_floats(values[f"f{n}"])
            if is_python and dtype.kind == "i" and key in hints
            else values[f"f{n}"]
            for n, (key, dtype, is_python) in enumerate(fields)
        ]
        own = tuple((key, a.dtype, p) for (key, _, p), a in zip(fields, arrays, strict=True))
        return own, data if own == fields else records(own, arrays)
