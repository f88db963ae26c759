"""`Ragged`: a `collate` that joins samples of different lengths without padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmpload import checks
from tfmpload.batchers.columns import (
    LeafColumn,
    LeafOption,
    each_in,
    is_picture,
    split,
    stacked,
    unfit,
    vote,
)
from tfmpload.samples.arrays import Inference, collated
from tfmpload.samples.composites import RaggedBatch, row_splits

_NO_ENTRIES = np.empty(0, np.float32)


class Ragged(checks.Settled):
    """A `collate` that lets each array's first axis vary from sample to sample.

    Such a part is a `tf.RaggedTensor` in a dataset, and `(values, row_splits)` from a `Loader`.
    Scalars are stacked, and so are images and their masks.

    Args:
        varies: True makes an array ragged, False stacks it, and None goes by its shape. It may be
            nested like the sample, and a dict needs only the keys that aren't None.
    """

    def __init__(self, varies: Any = None) -> None:
        for each in each_in(varies):
            if each is not None:
                checks.flag("Ragged's varies", each)
        self.varies = varies

    def __repr__(self) -> str:
        return f"Ragged(varies={self.varies!r})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        spec, parts = split(samples, [LeafOption("Ragged's varies", self.varies, None, False)])
        return spec.build([_joined(part, parts) for part in parts])


def _joined(part: LeafColumn, parts: list[LeafColumn]) -> Any:
    [varies], shapes = part.settings, part.shapes
    if not shapes[0]:
        return stacked(part)
    is_open = varies is None and is_picture(part, parts) and len(set(shapes)) == 1
    if is_open or (varies is not None and not varies):
        _check_sizes(part, shapes, "Ragged stacks it, as varies says.")
        return collated(stacked(part), (), Inference.STACKED) if is_open else stacked(part)
    if len(shapes[0]) > 1:
        remedy = "Ragged lets only the first axis vary. Resize it, or pass collate=tfmpload.Pad()."
        _check_sizes(part, [shape[1:] for shape in shapes], remedy)
    values = _NO_ENTRIES if part.origin is Inference.EMPTY else np.concatenate(part.arrays)
    lengths = np.array([shape[0] for shape in shapes], np.int64)
    return RaggedBatch(collated(values, (0,), part.origin), row_splits(lengths))


def _check_sizes(part: LeafColumn, sizes: list[tuple[int, ...]], remedy: str) -> None:
    if len(set(sizes)) > 1:
        usual, odd = vote(dict(enumerate(sizes)))
        assert odd is not None
        own, other = part.shapes[odd], part.shapes[sizes.index(usual)]
        raise unfit(odd, f"has {part.name} of shape {own}; another has {other}.\n{remedy}")
