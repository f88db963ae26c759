"""The nesting, dtypes and shapes of a sample or a batch."""

from __future__ import annotations

import collections
import functools
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple, cast

import cloudpickle
import numpy as np

from tfmpload.samples.arrays import (
    Array,
    Inference,
    Padded,
    aligned_empty,
    deeper,
    is_one_array,
    origin_of,
    to_array,
)
from tfmpload.samples.composites import NUMPY_FORMS, Makers, RaggedParts, plain

_SHALLOW = 4
_LEAF_TYPES = frozenset({np.ndarray, Padded, int, float, bool, str, bytes})
WORKERS_ONLY = "_tfmpload_workers_only"  # Marks a module that was given as "file.py:name".

Shapes = tuple[Any, ...]  # One for each leaf.


class Leaf(NamedTuple):
    dtype: np.dtype[Any]
    shape: Any  # A tuple. Where the leaf is an expectation, it or any of its sizes may be None.
    origin: Inference = Inference.OWN


@dataclass(frozen=True)
class Branch:
    """A tuple, named tuple or dict. Keys are sorted, so that their order makes no difference."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple[Leaf | Branch, ...]
    written_order: tuple[Any, ...] = field(default=(), compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.keys, self.children, self.written_order
        if (origin := getattr(self.kind, "_look_alike_of", None)) is not None:
            return _look_alike_branch, (origin, *parts)
        return Branch, (self.kind, *parts)


Node = Leaf | Branch

ABSENT = Branch(NoneType, (), ())  # The None of an optional input.


class Spec:
    """A tree of leaves, with what follows from it worked out once."""

    def __init__(self, tree: Node) -> None:
        self.tree = tree
        self.leaves = list(_leaves(tree))
        self.shapes: Shapes = tuple(leaf.shape for leaf in self.leaves)
        self._hash = hash(tree)
        self._pickled: bytes | None = None

    @staticmethod
    def of(tree: Node) -> Spec:
        """For a spec that comes again and again."""
        return _cached_spec(tree, tuple(_written_orders(tree)))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Spec) and self.tree == other.tree)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # A named tuple from a script needs cloudpickle, which is too slow to use on every task.
        self._pickled = self._pickled or cloudpickle.dumps(self.tree)
        return _unpickled, (self._pickled,)

    def build(self, values: Sequence[Any], makers: Makers = NUMPY_FORMS) -> Any:
        """Nests one value for each leaf."""
        return _build(self.tree, iter(values), makers)

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for name, _ in _places(self.tree, "", False)]

    @functools.cached_property
    def are_ragged(self) -> list[bool]:
        """For each leaf, whether its first axis counts the entries of all rows, and not rows."""
        return [is_ragged for _, is_ragged in _places(self.tree, "", False)]

    @property
    def absent(self) -> set[str]:
        """The names of the parts that are None."""
        return set(_absent(self.tree, ""))

    def with_shapes(self, shapes: Sequence[Any]) -> Spec:
        return Spec(_reshaped(self.tree, iter(shapes)))

    def batched(self, rows: int | None) -> Spec:
        return self.with_shapes([(rows, *leaf.shape) for leaf in self.leaves])

    @functools.cached_property
    def without_sizes(self) -> Spec:
        """With the number of axes of each leaf, and None for each size."""
        return Spec.of(_reshaped(self.tree, ((None,) * len(shape) for shape in self.shapes)))

    def nbytes(self, rows: int) -> int:
        """The memory of that many samples, without their strings."""
        return rows * sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in self.leaves)

    def empty(self, rows: int) -> list[Array]:
        return [aligned_empty((rows, *shape), dtype) for dtype, shape, _ in self.leaves]


def flatten(
    value: Any,
    declared: Spec | None = None,
    *,
    is_batch: bool = False,
    is_optional: Callable[[str], bool] = lambda name: False,
) -> tuple[Spec, list[Array]]:
    """A sample's or batch's spec, and an array for each leaf. Raises `Unfit`.

    In the spec of a batch, the sizes that `Pad` and `Ragged` let vary are None, unless
    they are `declared`. A part may be None if it `is_optional`, and is not all of the inputs.
    """
    arrays: list[Array] = []
    guide = declared.tree if declared else None
    spec = Spec.of(_flatten(value, guide, "", _Flattening(arrays, is_batch, is_optional), 0))
    if not arrays and spec.absent:
        to_array(None, min(spec.absent))
    return spec, arrays


def array_bytes(value: Any, depth: int = 0) -> int:
    """The bytes of the arrays in a sample's outer tuples and dicts. It may be any object."""
    if isinstance(value, (tuple, dict)) and depth < _SHALLOW:
        parts = value.values() if isinstance(value, dict) else value
        return sum([array_bytes(part, depth + 1) for part in parts])
    return value.nbytes if isinstance(value, np.ndarray) else 0


def is_leaf(value: Any) -> bool:
    """Whether it becomes one array, where no spec is declared."""
    return is_one_array(value) if isinstance(value, list) else branch_of(value) is None


def branch_of(value: Any) -> tuple[type, tuple[Any, ...], tuple[Any, ...]] | None:
    """The kind, sorted keys and written order of a container; None for anything else."""
    if type(value) in _LEAF_TYPES:  # Asking for a `Mapping` is slow.
        return None
    if isinstance(value, (dict, Mapping)):
        return dict, tuple(sorted(value, key=str)), tuple(value)
    if isinstance(value, (tuple, list)):
        kind: Any = type(value) if hasattr(value, "_fields") else tuple
        if hasattr(sys.modules.get(kind.__module__), WORKERS_ONLY):
            kind = _look_alike(kind.__name__, kind._fields)
        return kind, tuple(range(len(value))), ()
    return None


@functools.cache
def _look_alike(name: str, fields: tuple[str, ...]) -> type:
    """For a named tuple whose own class the parent must not import."""
    base: Any = cast(Any, collections.namedtuple)(name, fields)
    return type(name, (base,), {"__slots__": (), "_look_alike_of": (name, fields)})


def _look_alike_branch(origin: tuple[str, tuple[str, ...]], *parts: Any) -> Branch:
    return Branch(_look_alike(*origin), *parts)


def child_name(name: str, kind: type, key: Any) -> str:
    """How errors refer to a part of a sample: `image`, `part 0`, `part 0.mask`."""
    if hasattr(kind, "_fields"):
        key = kind._fields[key]
    return f"{name}.{key}" if name else f"part {key}" if kind is tuple else str(key)


class _Flattening(NamedTuple):
    arrays: list[Array]
    is_batch: bool
    is_optional: Callable[[str], bool]


def _flatten(value: Any, declared: Node | None, name: str, how: _Flattening, depth: int) -> Node:
    arrays, is_batch, is_optional = how
    if value is None and name not in ("", "part 0") and is_optional(name):
        return ABSENT
    value = plain(value, name or "its value", is_batch=is_batch)
    is_array = isinstance(value, list) and (
        is_one_array(value) if declared is None else isinstance(declared, Leaf)
    )
    branch = None if is_array else branch_of(value)
    if branch is None:
        dtype = declared.dtype if isinstance(declared, Leaf) else None
        arrays.append(array := to_array(value, name or "its value", dtype))
        shape: Any = array.shape
        if is_batch and declared is None and isinstance(value, Padded):
            shape = tuple(None if n in value.free_axes else size for n, size in enumerate(shape))
        return Leaf(array.dtype, shape, origin_of(value, array))
    kind, keys, order = branch
    guides, depth = {}, deeper(depth)
    if isinstance(declared, Branch):
        guides = dict(zip(declared.keys, declared.children, strict=True))
    children = [
        _flatten(value[key], guides.get(key), child_name(name, kind, key), how, depth)
        for key in keys
    ]
    return Branch(kind, keys, tuple(children), order)


@functools.lru_cache(maxsize=256)
def _cached_spec(tree: Node, written_orders: tuple[Any, ...]) -> Spec:
    return Spec(tree)


@functools.lru_cache(maxsize=256)
def _unpickled(data: bytes) -> Spec:
    spec = Spec.of(pickle.loads(data))
    spec._pickled = data
    return spec


def _written_orders(node: Node) -> Iterator[tuple[Any, ...]]:
    if isinstance(node, Branch):
        yield node.written_order
        for child in node.children:
            yield from _written_orders(child)


def _leaves(node: Node) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    else:
        for child in node.children:
            yield from _leaves(child)


def _absent(node: Node, name: str) -> Iterator[str]:
    if isinstance(node, Branch):
        yield from [name] * (node.kind is NoneType)
        for key, child in zip(node.keys, node.children, strict=True):
            yield from _absent(child, child_name(name, node.kind, key))


def _places(node: Node, name: str, is_ragged: bool) -> Iterator[tuple[str, bool]]:
    if isinstance(node, Leaf):
        yield name, is_ragged
        return
    for key, child in zip(node.keys, node.children, strict=True):
        is_inside = is_ragged or (node.kind is RaggedParts and key == 1)
        yield from _places(child, child_name(name, node.kind, key), is_inside)


def _build(node: Node, values: Iterator[Any], makers: Makers) -> Any:
    if isinstance(node, Leaf):
        return next(values)
    parts = [_build(child, values, makers) for child in node.children]
    if node.kind is dict:
        by_key = dict(zip(node.keys, parts, strict=True))
        return {key: by_key[key] for key in node.written_order}
    return tuple(parts) if node.kind is tuple else makers.get(node.kind, node.kind)(*parts)


def _reshaped(node: Node, shapes: Iterator[Any]) -> Node:
    if isinstance(node, Leaf):
        return Leaf(node.dtype, next(shapes), node.origin)
    children = tuple(_reshaped(child, shapes) for child in node.children)
    return Branch(node.kind, node.keys, children, node.written_order)
