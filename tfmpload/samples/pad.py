"""`Pad`: a `collate` for samples of different sizes."""

from __future__ import annotations

import cmath
import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload import checks
from tfmpload.samples.arrays import TEXT, Array, Padded, Unfit, to_array
from tfmpload.samples.mismatch import difference, unlike_the_others
from tfmpload.samples.spec import Branch, Leaf, Node, branch_of, child_name, flatten, is_leaf

Shape = tuple[int, ...]
Column = list[Array] | Array  # An array for each sample, or one array that holds their scalars.

_SCALARS = {int, float, bool, str, bytes}
_LEAVES = {np.ndarray, *_SCALARS}
_CHANNELS = (1, 3, 4)
_REAL = (int, float, np.integer, np.floating, np.bool_)
_COMPLEX = (complex, np.complexfloating)


class _Part(NamedTuple):
    """One leaf of all the samples, with what `Pad`'s arguments say about it."""

    name: str
    originals: Sequence[Any]
    value: Any
    multiple_of: Any


class Pad:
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
        for each in _settings(value):
            if not isinstance(each, (*_REAL, *_COMPLEX, str, bytes)):
                raise TypeError(f"Pad's value must be a number or a string, not {each!r:.80}.")
        for each in _settings(multiple_of):
            checks.optional_integer("Pad's multiple_of", each, 1)
        self.value, self.multiple_of = value, multiple_of

    def __repr__(self) -> str:
        return f"Pad(value={self.value!r}, multiple_of={self.multiple_of!r})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        # It works leaf by leaf, on all samples at once. Only an error has to look at each.
        try:
            spec = flatten(samples[0])[0]
            parts = list(_parts(spec.tree, _Part("", samples, self.value, self.multiple_of)))
            columns = list(map(_arrays, parts))
        except ValueError:
            _find_misfit(samples)
            raise
        columns = [_alike(part, column) for part, column in zip(parts, columns, strict=True)]
        shapes = list(map(_shapes, columns))
        return spec.build(
            [
                _padded(part, column, own, _multiples(part, own, shapes))
                for part, column, own in zip(parts, columns, shapes, strict=True)
            ]
        )


def _find_misfit(samples: Sequence[Any]) -> None:
    """Raises `Unfit` for the first sample that makes no arrays, or is not nested like most."""
    nestings = []
    for place, sample in enumerate(samples):
        try:
            nestings.append(_nesting(flatten(sample)[0].tree))
        except Unfit as unfit:
            raise _unfit(place, str(unfit)) from None
    usual, odd = _vote(dict(enumerate(nestings)))
    if odd is not None and (found := difference(nestings[odd], usual)):
        remedy = " To pad a list of lists or of arrays, make one array of it."
        raise _unfit(odd, unlike_the_others(found) + remedy) from None


def _settings(nested: Any) -> list[Any]:
    branch = branch_of(nested)
    return [nested] if branch is None else [s for key in branch[1] for s in _settings(nested[key])]


def _nesting(node: Node) -> Node:
    if isinstance(node, Leaf):
        return Leaf(TEXT, None)
    return Branch(node.kind, node.keys, tuple(map(_nesting, node.children)))


def _vote(traits: dict[int, Hashable]) -> tuple[Any, int | None]:
    """The commonest trait, and the place of the first sample that has another."""
    usual = Counter(traits.values()).most_common(1)[0][0]
    return usual, next((place for place, trait in traits.items() if trait != usual), None)


def _unfit(place: int, text: str) -> Unfit:
    unfit = Unfit(text)
    unfit.place = place
    return unfit


def _parts(node: Node, whole: _Part) -> Iterator[_Part]:
    if not _are_nested_like(node, whole.originals):
        raise Unfit("is not nested like the others.")
    if isinstance(node, Leaf):
        yield _Part(whole.name or "the sample", *whole[1:])
        return
    values = _spread("value", whole.value, 0, node, whole.name)
    multiples = _spread("multiple_of", whole.multiple_of, 1, node, whole.name)
    for key, child, *settings in zip(node.keys, node.children, values, multiples, strict=True):
        name = child_name(whole.name, node.kind, key)
        yield from _parts(child, _Part(name, [each[key] for each in whole.originals], *settings))


def _are_nested_like(node: Node, values: Sequence[Any]) -> bool:
    """Looks at the outermost level only."""
    kinds = set(map(type, values))
    if isinstance(node, Leaf):
        return kinds <= _LEAVES or all(map(is_leaf, values))
    if kinds == {node.kind} and node.kind is not dict:
        return set(map(len, values)) == {len(node.keys)}
    if kinds == {node.kind}:
        keys = set(node.keys)
        return all(value.keys() == keys for value in values)
    branches = (None if is_leaf(value) else branch_of(value) for value in values)
    return all(branch and branch[:2] == (node.kind, node.keys) for branch in branches)


def _spread(argument: str, setting: Any, default: int, node: Branch, name: str) -> list[Any]:
    """The setting for each child of a tuple or dict."""
    if (branch := branch_of(setting)) is None:
        return [setting] * len(node.keys)
    keys = getattr(node.kind, "_fields", node.keys)
    if branch[0] is dict and set(setting) <= set(keys):
        return [setting.get(key, default) for key in keys]
    if branch[0] is not dict and node.kind is not dict and len(setting) == len(keys):
        return list(setting)
    found = f"the keys {list(keys)}" if node.kind is dict else f"{len(keys)} parts"
    raise ValueError(
        f"Pad's {argument} {setting!r} is not nested like {name or 'the sample'}, with {found}."
    )


def _arrays(part: _Part) -> Column:
    kinds = set(map(type, part.originals))
    if len(kinds) == 1 and kinds <= _SCALARS:  # Labels and names: all of them at once.
        return to_array(part.originals, part.name)
    return [to_array(value, part.name) for value in part.originals]


def _shapes(arrays: Column) -> list[Shape]:
    return [array.shape for array in arrays] if isinstance(arrays, list) else [()] * len(arrays)


def _alike(part: _Part, arrays: Column) -> Column:
    """The arrays with one dtype and number of axes. An empty list takes those of the others."""
    if not isinstance(arrays, list):
        return arrays
    if len({(array.dtype, array.ndim) for array in arrays}) == 1 and any(a.size for a in arrays):
        return arrays
    traits: dict[int, Hashable] = {
        place: (array.dtype, array.ndim) for place, array in enumerate(arrays)
    }
    telling = {n: trait for n, trait in traits.items() if arrays[n].shape != (0,)} or {
        n: trait for n, trait in traits.items() if not isinstance(part.originals[n], list)
    }
    if not telling:  # There is nothing but the value to go by.
        return [np.empty(0, to_array(part.value, "Pad's value").dtype)] * len(arrays)
    (dtype, axes), odd = _vote(telling)
    if odd is None and axes == 0 and len(telling) < len(arrays):
        odd = min(traits.keys() - telling.keys())
    if odd is not None:
        array = arrays[odd]
        if array.ndim != axes:
            raise _unfit(
                odd,
                f"has {part.name} of shape {array.shape}; the others have {axes} axes.\n"
                "Pad changes only sizes: return one number of axes from load().",
            )
        found = difference(Leaf(array.dtype, None), Leaf(dtype, None), part.name)
        assert found is not None
        raise _unfit(odd, unlike_the_others(found))
    model = next(arrays[place] for place in telling)
    empty = np.empty((0, *model.shape[1:]), dtype)
    return [array if place in telling else empty for place, array in enumerate(arrays)]


def _multiples(part: _Part, shapes: list[Shape], all_shapes: list[list[Shape]]) -> list[int | None]:
    """For each axis, what to round its size to; None for one that is not padded."""
    axes, given = len(shapes[0]), part.multiple_of
    if branch_of(given) is not None:
        if not isinstance(given, (tuple, list)) or len(given) != axes or any(map(branch_of, given)):
            raise ValueError(
                f"Pad's multiple_of {given!r} doesn't fit {part.name} of shape {shapes[0]}. "
                "Give one number, or a number or None for each axis."
            )
        return list(given)
    # One batch can't show which sizes change in others, and the first one fixes the signature.
    # So an axis that is usually a length is padded even where all samples agree on it.
    is_picture = axes > 1 and any(
        _are_images(other) and all(a[:2] == b[:2] for a, b in zip(shapes, other, strict=True))
        for other in all_shapes
    )
    varies = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
    if given and axes > 1 and varies[-1] and not (varies[0] or is_picture) and shapes[0][0] % given:
        raise ValueError(
            f"Pad can't tell whether the first axis of {part.name}, of shape {shapes[0]}, is a "
            "length to round up. Give multiple_of for each of its axes, with None for one that "
            f"stays as it is: {(None, *[given] * (axes - 1))}."
        )
    lengths = 2 if is_picture else 1
    return [given if varies[axis] or axis < lengths else None for axis in range(axes)]


def _are_images(shapes: list[Shape]) -> bool:
    return len(shapes[0]) == 3 and {shape[2] for shape in shapes} in [{n} for n in _CHANNELS]


def _padded(part: _Part, arrays: Column, shapes: list[Shape], multiples: list[int | None]) -> Array:
    if not isinstance(arrays, list):
        return arrays
    shape = [len(arrays)]
    for axis, (multiple, sizes) in enumerate(
        zip(multiples, zip(*shapes, strict=True), strict=True)
    ):
        if multiple is not None:
            shape.append(max(sizes) + -max(sizes) % int(multiple))
            continue
        size, odd = _vote(dict(enumerate(sizes)))
        if odd is not None:
            raise _unfit(
                odd,
                f"has {part.name} of shape {arrays[odd].shape}; the others have {size} on axis "
                f"{axis}.\nPad's multiple_of is None there: give it a number to pad that axis.",
            )
        shape.append(size)
    if not any(multiples):
        return np.stack(arrays) if arrays[0].dtype.hasobject else np.array(arrays)
    batch = np.full(shape, _filling(part, arrays), arrays[0].dtype)
    for row, (array, own) in enumerate(zip(arrays, shapes, strict=True)):
        if len(own) == 1:
            batch[row, : len(array)] = array
        else:
            batch[row][tuple(map(slice, own))] = array
    padded = batch.view(Padded)
    padded.free_axes = tuple(axis + 1 for axis, multiple in enumerate(multiples) if multiple)
    return padded


def _filling(part: _Part, arrays: list[Array]) -> Array:
    value, dtype = part.value, arrays[0].dtype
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
