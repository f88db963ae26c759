"""Takes a batch's samples apart leaf by leaf, for `Pad` and `Ragged`."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfmpload.samples.arrays import (
    TEXT,
    Array,
    Inference,
    Unfit,
    as_floats,
    collated,
    is_plain_number,
    origin_of,
    to_array,
)
from tfmpload.samples.composites import SparseParts, plain
from tfmpload.samples.mismatch import difference, unlike_the_others
from tfmpload.samples.spec import (
    ABSENT,
    Branch,
    Leaf,
    Node,
    Spec,
    branch_of,
    child_name,
    flatten,
    is_leaf,
)

Shape = tuple[int, ...]

_SCALARS = {int, float, bool, str, bytes}
_LEAVES = {np.ndarray, *_SCALARS}
_COMMON = {*_LEAVES, list, tuple, dict}
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")
_CHANNELS = (1, 3, 4)


class LeafOption(NamedTuple):
    """An argument of the `collate`, which may be nested like the sample."""

    name: str
    given: Any
    default: Any
    stacking: Any  # With this one, an array is simply stacked.


class LeafColumn(NamedTuple):
    """One leaf of all the samples. Its arrays have one dtype and number of axes."""

    name: str
    arrays: Any  # A list with one for each sample, or one array that holds their scalars.
    shapes: list[Shape]
    origin: Inference
    settings: list[Any]


def split(samples: Sequence[Any], settings: list[LeafOption]) -> tuple[Spec, list[LeafColumn]]:
    """Raises `Unfit`, with the place of the sample that is to blame."""
    # It works on all samples at once. Only an error has to look at each.
    try:
        spec = flatten(samples[0], is_optional=bool)[0]
        leaves = list(_leaves(spec.tree, "", samples, settings))
        columns = [_arrays(name, values, kinds) for name, values, kinds, _ in leaves]
    except ValueError:
        _find_misfit(samples)
        raise
    return spec, [_column(*leaf, arrays) for leaf, arrays in zip(leaves, columns, strict=True)]


def stacked(part: LeafColumn) -> Array:
    arrays = part.arrays
    if isinstance(arrays, list):
        arrays = np.stack(arrays) if arrays[0].dtype.hasobject else np.array(arrays)
    return collated(arrays, (), part.origin) if part.origin else arrays


def is_picture(part: LeafColumn, parts: list[LeafColumn]) -> bool:
    """Whether it is an image, or a mask of the same height and width as one."""
    return len(part.shapes[0]) > 1 and any(
        _are_images(other.shapes)
        and (other is part or [s[:2] for s in part.shapes] == [s[:2] for s in other.shapes])
        for other in parts
    )


def each_in(nested: Any) -> list[Any]:
    branch = branch_of(nested)
    return [nested] if branch is None else [s for key in branch[1] for s in each_in(nested[key])]


def vote(traits: dict[int, Hashable]) -> tuple[Any, int | None]:
    """The commonest trait, and the place of the first sample that has another."""
    usual = Counter(traits.values()).most_common(1)[0][0]
    return usual, next((place for place, trait in traits.items() if trait != usual), None)


def unfit(place: int, text: str) -> Unfit:
    error = Unfit(text)
    error.place = place
    return error


def _are_images(shapes: list[Shape]) -> bool:
    is_first = len(shapes[0]) == 3 and shapes[0][2] in _CHANNELS
    return is_first and len({shape[2] for shape in shapes}) == 1


def _find_misfit(samples: Sequence[Any]) -> None:
    """Raises `Unfit` for the first sample that makes no arrays, or is not nested like most."""
    nestings, optional = [], _always_absent(samples)
    for place, sample in enumerate(samples):
        try:
            nestings.append(_nesting(flatten(sample, is_optional=optional.__contains__)[0].tree))
        except Unfit as error:
            raise unfit(place, str(error)) from None
    usual, odd = vote(dict(enumerate(nestings)))
    if odd is not None and (found := difference(nestings[odd], usual)):
        raise unfit(odd, unlike_the_others(found)) from None


def _always_absent(samples: Sequence[Any]) -> set[str]:
    """Any other None is a fault of its sample, even if most samples have it."""
    found = []
    for sample in samples:
        with contextlib.suppress(Unfit):
            found.append(flatten(sample, is_optional=bool)[0].absent)
    return set.intersection(*found) if found else set()


def _nesting(node: Node) -> Node:
    if isinstance(node, Leaf):
        return Leaf(TEXT, None)
    return Branch(node.kind, node.keys, tuple(map(_nesting, node.children)))


def _leaves(
    node: Node, name: str, values: Sequence[Any], settings: list[LeafOption]
) -> Iterator[tuple[str, Sequence[Any], set[type], list[Any]]]:
    """For each leaf its name, its values, their types, and what the settings say of it."""
    if not (kinds := set(map(type, values))) <= _COMMON:
        values = [plain(value, name) for value in values]
        kinds = set(map(type, values))
    if not _are_nested_like(node, values, kinds):
        raise Unfit("is not nested like the others.")
    if isinstance(node, Leaf):
        yield name or "the sample", values, kinds, [setting.given for setting in settings]
        return
    spread = [_spread(setting, node, name) for setting in settings]
    for key, child, *given in zip(node.keys, node.children, *spread, strict=True):
        own = [LeafOption(s.name, each, *s[2:]) for s, each in zip(settings, given, strict=True)]
        yield from _leaves(child, child_name(name, node.kind, key), [v[key] for v in values], own)


def _are_nested_like(node: Node, values: Sequence[Any], kinds: set[type]) -> bool:
    """Looks at the outermost level only."""
    if isinstance(node, Leaf):
        return kinds <= _LEAVES or all(map(is_leaf, values))
    if node == ABSENT:
        return kinds == {node.kind}
    if kinds == {node.kind} and node.kind is not dict:
        return set(map(len, values)) == {len(node.keys)}
    if kinds == {node.kind}:
        return {*map(len, values)} == {len(node.keys)} == {len(set().union(*values))}
    branches = (None if is_leaf(value) else branch_of(value) for value in values)
    return all(branch and branch[:2] == (node.kind, node.keys) for branch in branches)


def _spread(setting: LeafOption, node: Branch, name: str) -> list[Any]:
    """What the setting says for each child of a tuple or dict."""
    given = setting.stacking if node.kind is SparseParts else setting.given
    if (branch := branch_of(given)) is None:
        return [given] * len(node.keys)
    keys = getattr(node.kind, "_fields", node.keys)
    if branch[0] is dict and set(given) <= set(keys):
        return [given.get(key, setting.default) for key in keys]
    if branch[0] is not dict and node.kind is not dict and len(given) == len(keys):
        return list(given)
    found = f"the keys {list(keys)}" if node.kind is dict else f"{len(keys)} parts"
    raise ValueError(
        f"{setting.name} {given!r} is not nested like {name or 'the sample'}, with {found}."
    )


def _arrays(name: str, values: Sequence[Any], kinds: set[type]) -> Any:
    if (len(kinds) == 1 and kinds <= _SCALARS) or kinds == {int, float}:  # Labels: all at once.
        return to_array(values, name)
    if kinds == {np.ndarray} and all(map(is_plain_number, {*map(_DTYPE, values)})):
        return list(values)
    return [to_array(value, name) for value in values]


def _column(
    name: str, values: Sequence[Any], kinds: set[type], settings: list[Any], arrays: Any
) -> LeafColumn:
    if not isinstance(arrays, list):
        return LeafColumn(name, arrays, [()] * len(arrays), origin_of(values[0], arrays), settings)
    shapes = list(map(_SHAPE, arrays))
    if kinds == {list} and not any(values):
        return LeafColumn(name, arrays, shapes, Inference.EMPTY, settings)
    are_alike = len({*map(_DTYPE, arrays)}) == 1 == len({*map(len, shapes)})
    if not are_alike or not any(array.size for array in arrays):
        arrays = _alike(name, values, arrays)
        shapes = list(map(_SHAPE, arrays))
    origin = origin_of(next(filter(None, values)), arrays[0]) if kinds == {list} else Inference.OWN
    return LeafColumn(name, arrays, shapes, origin, settings)


def _alike(name: str, values: Sequence[Any], arrays: list[Array]) -> list[Array]:
    """An empty list takes the others' dtype and axes, and whole numbers join floats."""
    if any(array.size and array.dtype == np.float32 for array in arrays):
        pairs = zip(values, arrays, strict=True)
        arrays = [as_floats(array) if origin_of(value, array) else array for value, array in pairs]
    traits: dict[int, Hashable] = {
        place: (array.dtype, array.ndim) for place, array in enumerate(arrays)
    }
    telling = {n: trait for n, trait in traits.items() if arrays[n].shape != (0,)} or {
        n: trait for n, trait in traits.items() if not isinstance(values[n], list)
    }
    (dtype, axes), odd = vote(telling)
    if odd is None and axes == 0 and len(telling) < len(arrays):
        odd = min(traits.keys() - telling.keys())
    if odd is not None:
        array = arrays[odd]
        if array.ndim != axes:
            raise unfit(
                odd,
                f"has {name} of shape {array.shape}; the others have {axes} axes.\n"
                "Only sizes may differ: return one number of axes from load().",
            )
        found = difference(Leaf(array.dtype, None), Leaf(dtype, None), name)
        assert found is not None
        raise unfit(odd, unlike_the_others(found))
    model = next(arrays[place] for place in telling)
    empty = np.empty((0, *model.shape[1:]), dtype)
    return [array if place in telling else empty for place, array in enumerate(arrays)]
