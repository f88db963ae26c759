"""`Pad`: a `collate` for samples of different sizes."""

from __future__ import annotations

import cmath
import contextlib
import itertools
import math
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
from tfmpload.samples.arrays import TEXT, Array, Inference, collated, to_array
from tfmpload.samples.spec import branch_of
from tfmpload.samples.writer import write_rows

_REAL = (int, float, np.integer, np.floating, np.bool_)
_COMPLEX = (complex, np.complexfloating)


class Pad(checks.Settled):
    """A `collate` that pads each array at its end, to the batch's longest. Scalars are stacked.

    The padded axes are an array's first, the height and width of an image and of its mask, and
    any other whose size differs within the batch. `make_dataset` infers them as None.

    Args:
        value: What to fill with. For strings, 0 stands for the empty one.
        multiple_of: Rounds the padded sizes up. None leaves an array unpadded, with a static
            shape. An array may also have one entry for each of its axes, such as `(None, 8)`.

    Both may be nested like the sample. A dict needs only the keys that differ from the default.
    """

    def __init__(self, value: Any = 0, multiple_of: Any = 1) -> None:
        for each in each_in(value):
            if not isinstance(each, (*_REAL, *_COMPLEX, str, bytes)):
                raise TypeError(f"Pad's value must be a number or a string, not {each!r:.80}.")
        for each in each_in(multiple_of):
            checks.optional_integer("Pad's multiple_of", each, 1)
        self.value, self.multiple_of = value, multiple_of

    def __repr__(self) -> str:
        return f"Pad(value={self.value!r}, multiple_of={self.multiple_of!r})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.into((), samples)

    def into(self, cells: Sequence[Array], samples: Sequence[Any]) -> Any:
        """The batch. A padded array lies at the start of its leaf's flat cell, if it fits there."""
        value = LeafOption("Pad's value", self.value, 0, 0)
        multiple_of = LeafOption("Pad's multiple_of", self.multiple_of, 1, None)
        spec, parts = split(samples, [value, multiple_of])
        pairs = zip(parts, itertools.chain(cells, itertools.repeat(None)), strict=False)
        return spec.build([_padded(part, _multiples(part, parts), cell) for part, cell in pairs])


def _multiples(part: LeafColumn, parts: list[LeafColumn]) -> list[int | None]:
    """For each axis, what to round its size to; None for one that is not padded."""
    shapes, axes, given = part.shapes, len(part.shapes[0]), part.settings[1]
    if part.origin is Inference.EMPTY:  # Its other axes are not known.
        return [1]
    if branch_of(given) is not None:
        if not isinstance(given, (tuple, list)) or len(given) != axes or any(map(branch_of, given)):
            raise ValueError(
                f"Pad's multiple_of {given!r} doesn't fit {part.name} of shape {shapes[0]}. "
                "Give one number, or a number or None for each axis."
            )
        return list(given)
    if axes < 2:
        return [given] * axes
    # One batch can't show which sizes change in others, and the first one fixes the signature.
    # So an axis that is usually a length is padded even where all samples agree on it.
    is_image = is_picture(part, parts)
    varies = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
    if given and varies[-1] and not (varies[0] or is_image) and shapes[0][0] % given:
        raise ValueError(
            f"Pad can't tell whether the first axis of {part.name}, of shape {shapes[0]}, is a "
            "length to round up. Give multiple_of for each of its axes, with None for one that "
            f"stays as it is: {(None, *[given] * (axes - 1))}."
        )
    lengths = 2 if is_image else 1
    return [given if varies[axis] or axis < lengths else None for axis in range(axes)]


def _padded(part: LeafColumn, multiples: list[int | None], cell: Array | None) -> Array:
    arrays, shapes = part.arrays, part.shapes
    if part.origin is Inference.EMPTY:  # Unless there is a hint, only the value shows a dtype.
        dtype = to_array(part.settings[0], "Pad's value").dtype
        arrays = [np.empty(0, dtype)] * len(arrays)
    shape = [len(arrays)]
    for axis, (multiple, sizes) in enumerate(
        zip(multiples, zip(*shapes, strict=True), strict=True)
    ):
        if multiple is not None:
            shape.append(max(sizes) + -max(sizes) % int(multiple))
            continue
        if len(set(sizes)) > 1:
            size, odd = vote(dict(enumerate(sizes)))
            assert odd is not None
            raise unfit(
                odd,
                f"has {part.name} of shape {arrays[odd].shape}; the others have {size} on axis "
                f"{axis}.\nPad's multiple_of is None there: give it a number to pad that axis.",
            )
        shape.append(sizes[0])
    if not any(multiples):
        return stacked(part)
    filling, dtype, size = _filling(part, arrays), arrays[0].dtype, math.prod(shape)
    is_in_cell = cell is not None and cell.dtype == dtype != TEXT and size <= cell.size
    batch = (cell[:size] if is_in_cell else np.empty(size, dtype)).reshape(shape)  # type: ignore[index]
    if shapes.count(batch.shape[1:]) == len(shapes):
        write_rows(batch, arrays, is_shared=is_in_cell)
    else:
        batch[...] = filling
        if len({own[1:] for own in shapes} | {batch.shape[2:]}) == 1:
            for row, array in enumerate(arrays):
                batch[row, : len(array)] = array
        else:
            for row, array in enumerate(arrays):
                batch[row][tuple(map(slice, array.shape))] = array
    free_axes = tuple(axis + 1 for axis, multiple in enumerate(multiples) if multiple)
    return collated(batch, free_axes, part.origin)


def _filling(part: LeafColumn, arrays: list[Array]) -> Array:
    value, dtype = part.settings[0], arrays[0].dtype
    if type(value) is int and value == 0 and dtype.kind in "biufc":
        return np.zeros((), dtype)
    if dtype == TEXT:
        if value == 0:
            value = next((array.flat[0][:0] for array in arrays if array.size), "")
        if isinstance(value, (str, bytes)):
            return to_array(value, part.name)
    elif isinstance(value, _REAL) or (isinstance(value, _COMPLEX) and dtype.kind == "c"):
        exact = np.array(value)
        with np.errstate(all="ignore"), contextlib.suppress(OverflowError):
            filling = exact.astype(dtype)
            # Floats are rounded, as they are in samples, but may not overflow.
            rounds = dtype.kind in "fcV" and cmath.isinf(filling.item()) == cmath.isinf(
                exact.item()
            )
            if rounds or filling.item() == exact.item():
                return filling
    raise ValueError(
        f"Pad's value {value!r} doesn't fit {part.name}, of dtype "
        f"{'string' if dtype == TEXT else dtype}. Give each part of the sample a value that it "
        "can hold, nested like the sample: Pad(value=(0, -1))."
    )
