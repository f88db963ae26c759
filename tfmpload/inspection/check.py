"""`check`: surveys the loaders, and finds the samples that differ from most or equal another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfmpload.cursor.pipeline import Pipeline
from tfmpload.errors import SampleError
from tfmpload.executor.failure import Failure, short_repr
from tfmpload.inspection.names import about, item_at
from tfmpload.inspection.report import Overlap, Report, SlowItem
from tfmpload.inspection.survey import Survey, index_of_row
from tfmpload.samples.arrays import Array, Inference
from tfmpload.samples.hints import followed
from tfmpload.samples.mismatch import Difference, difference, unlike_the_others
from tfmpload.samples.spec import Spec

_OTHER_SHAPE = "has another shape than most.\nReturn one shape from load(), or pad them in collate."


def checked(pipeline: Pipeline, others: Sequence[Pipeline], limit: int | None) -> Report:
    if limit is None and any(each.plan.is_endless for each in (pipeline, *others)):
        raise ValueError("An endless source has no epoch to check. Pass limit=10_000 or the like.")
    # A validation set's own `load` makes other samples of the same file, so the items count too.
    by_item = any(_loading_of(each) != _loading_of(pipeline) for each in others)
    survey, source = Survey(pipeline, limit, digests_items=by_item), pipeline.options.source
    misfits, odd_batches = _misfits(survey, pipeline)
    errors = dict(sorted((misfits | survey.errors).items(), key=lambda pair: _in_order(pair[0])))
    overlap, errors_of_others = [], []
    for number, other in enumerate(others):
        theirs = Survey(other, limit, digests_items=by_item)
        overlap += _overlap(survey.rows, theirs.rows, number)
        misfits, odd = _misfits(theirs, other)
        errors_of_others.append(len(misfits | theirs.errors) + len(odd + theirs.other_errors))
    not_finite = sorted(survey.not_finite, key=_in_order)
    duplicates = sorted(_duplicates(survey.rows), key=lambda group: _in_order(group[0]))
    slowest = [SlowItem(index, about(source, index), seconds) for seconds, index in survey.slowest]
    return Report(
        samples=survey.samples,
        errors=[*errors.values(), *odd_batches, *survey.other_errors],
        not_finite=not_finite,
        bad=sorted({*errors, *not_finite}, key=_in_order),
        leaves={name or "sample": tally.summary() for name, tally in survey.leaves.items()},
        duplicates=duplicates,
        overlap=overlap,
        slowest=slowest,
        profile=survey.profile.costs(survey.seconds),
        seconds=survey.seconds,
        excluded=survey.excluded,
        errors_of_others=errors_of_others,
        sources=[each.options.source for each in (pipeline, *others)],
    )


def _loading_of(pipeline: Pipeline) -> object:
    return pipeline.options.load, pipeline.params.latest


def _in_order(index: Any) -> tuple[int, ...]:
    return sum(map(_in_order, index), ()) if isinstance(index, tuple) else (index,)


def _misfits(
    survey: Survey, pipeline: Pipeline
) -> tuple[dict[Any, SampleError], list[SampleError]]:
    """The samples that are unlike the majority, and such batches where no sample can be blamed."""
    options, rows, checker = pipeline.options, survey.rows, pipeline.batcher.checker
    if not survey.forms:
        return {}, []
    forms, usual = _forms(survey, pipeline)
    odd_forms = [key for key, own in forms.items() if _differs(own, usual, options.is_rowwise)]
    is_odd = np.isin(rows["form"], odd_forms)
    found, counts = np.unique(rows["shapes"][~is_odd & (rows["form"] != 0)], return_counts=True)
    usual_shapes = int(found[counts.argmax()])
    # A loader lets shapes change from batch to batch, unless its dataset has fixed them.
    is_fixed = checker.declared is None and checker.expected and any(checker.expected.shapes)
    is_stacked = options.is_rowwise and pipeline.batcher.as_sample is None
    if is_stacked and (survey.has_mixed_batch or is_fixed):
        is_odd |= rows["shapes"] != usual_shapes

    def objection(row: Any) -> str:
        own, model = forms[int(row["form"])], usual
        if {int(row["shapes"]), usual_shapes} <= survey.shapes.keys():
            own = own.with_shapes(survey.shapes[int(row["shapes"])])
            model = usual.with_shapes(survey.shapes[usual_shapes])
        found = difference(own.tree, model.tree)
        return unlike_the_others(found) if found else _OTHER_SHAPE

    if options.is_rowwise or options.items_are_batches:
        errors = {}
        for row in rows[is_odd]:
            index, failure = index_of_row(row), Failure(objection(row))
            item = item_at(options.source, index)
            errors[index] = failure.to_error(f"sample {index}", index, survey.epoch, *item)
        return errors, []
    batches = []
    for own in (rows[rows["form"] == key] for key in odd_forms):
        indices = list(map(index_of_row, own))
        name = f"the batch of samples {short_repr(indices)}"
        batches.append(Failure(objection(own[0])).to_error(name, indices, survey.epoch))
    return {}, batches


def _forms(survey: Survey, pipeline: Pipeline) -> tuple[dict[int, Spec], Spec]:
    """Each form as the loader would have it, with whole numbers among floats; and the commonest."""
    hints = dict(pipeline.batcher.checker.hints)
    for spec in survey.first_forms if pipeline.batcher.checker.first is None else ():
        pairs = zip(spec.names, spec.leaves, strict=True)
        floats = [name for name, leaf in pairs if leaf.origin and leaf.dtype == np.float32]
        hints |= {name: ("float32", []) for name in floats}
    forms = survey.forms
    if pipeline.options.is_rowwise:
        forms = {
            key: followed(spec, [np.zeros(0, leaf.dtype) for leaf in spec.leaves], hints)[0]
            for key, spec in forms.items()
        }
    votes = Counter[Spec]()
    for key, count in zip(*np.unique(survey.rows["form"], return_counts=True), strict=True):
        votes.update({forms[int(key)]: int(count)} if key else {})
    return forms, votes.most_common(1)[0][0]


def _differs(spec: Spec, usual: Spec, is_rowwise: bool) -> bool:
    found = difference(spec.tree, usual.tree)
    return found is not None and (is_rowwise or not _may_give_way(found, spec, usual))


def _may_give_way(found: Difference, *specs: Spec) -> bool:
    """Whether a batch has left its form open there, and so would take the first batch's."""
    pairs = (pair for spec in specs for pair in zip(spec.names, spec.leaves, strict=True))
    return any(
        leaf.origin is Inference.STACKED or (leaf.origin and name == found.name)
        for name, leaf in pairs
    )


def _duplicates(rows: Array) -> Iterator[list[Any]]:
    """A sampler may draw one index twice, which is no duplicate."""
    order = rows["digest"].argsort()
    digests = rows["digest"][order]
    is_new_sample = np.zeros(max(len(rows) - 1, 0), bool)
    for name in ("source", "part", "number"):
        column = rows[name][order]
        is_new_sample |= column[1:] != column[:-1]
    del column
    for digest in np.unique(digests[1:][is_new_sample & (digests[1:] == digests[:-1])]):
        if digest:
            yield _indices(rows, order, digests, digest)


def _overlap(rows: Array, theirs: Array, other: int) -> list[Overlap]:
    found: dict[Any, Overlap] = {}  # By the first index: both digests may lead to one group.
    for name in ("digest", "item"):
        orders = rows[name].argsort(), theirs[name].argsort()
        own, their = rows[name][orders[0]], theirs[name][orders[1]]
        if not len(own):
            continue
        for digest in np.unique(their[own.take(own.searchsorted(their), mode="clip") == their]):
            if digest:
                indices = _indices(rows, orders[0], own, digest)
                group = Overlap(indices, other, _indices(theirs, orders[1], their, digest))
                found.setdefault(indices[0], group)
    return [found[first] for first in sorted(found, key=_in_order)]


def _indices(rows: Array, order: Array, digests: Array, digest: Any) -> list[Any]:
    places = order[digests.searchsorted(digest) : digests.searchsorted(digest, "right")]
    return sorted({index_of_row(rows[place]) for place in places}, key=_in_order)
