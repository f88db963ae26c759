"""Where two specs differ, and the words for that."""

from __future__ import annotations

from typing import Any, NamedTuple

from tfmpload.samples.arrays import TEXT, Inference
from tfmpload.samples.composites import RaggedParts, SparseParts
from tfmpload.samples.spec import ABSENT, Branch, Leaf, Node, Spec, child_name

_EMPTY_HINT = (
    " An empty list counts as float32: give it a dtype, as in np.array([], int), or pass "
    "collate=tfmpload.Pad() for lists of unequal length."
)
_ONLY_EMPTY_HINT = (
    " The first batch had only empty lists there, which show no dtype. Return arrays, such as "
    "np.array(values, np.float32)."
)
_ONLY_INTS_HINT = (
    " The first batch had only whole numbers there, which made it int64. Return float(...) from "
    "load(), or pass output_signature with a float dtype."
)
_LARGE_INT_HINT = " float32 can't hold this whole number exactly. Return NumPy's float64 for all."
_LISTS_HINT = (
    " A list of lists or of arrays counts as a tuple. To pad it, make one array of it: for boxes, "
    "return np.array(boxes, np.float32).reshape(-1, 4), which also holds for none."
)
_RAGGED_HINT = (
    " Say which parts are ragged, as in Ragged(varies={'points': True, 'one_hot': False}). In a "
    "RaggedTensorSpec, give ragged_rank."
)


class Difference(NamedTuple):
    aspect: str  # "structure", "dtype" or "shape"
    name: str
    found: str
    expected: str
    hint: str = ""

    def __str__(self) -> str:
        return f"has {self.name + ' ' if self.name else ''}{self.aspect} {self.found}"


def unlike_the_others(found: Difference) -> str:
    padding = ", or pad them in collate" if found.aspect == "shape" else ""
    return (
        f"{found}; the others have {found.expected}.\n"
        f"Return one {found.aspect} from load(){padding}.{found.hint}"
    )


def difference(found: Node, expected: Node, name: str = "") -> Difference | None:
    """The first place where `found` is not what is `expected`."""
    if isinstance(found, Leaf) and isinstance(expected, Leaf):
        if found.dtype != expected.dtype:
            hint = _dtype_hint(found, expected)
            return Difference("dtype", name, _dtype(found), _dtype(expected), hint)
        if not _shape_fits(found.shape, expected.shape):
            hint = _ONLY_EMPTY_HINT * (expected.origin is Inference.EMPTY)
            return Difference("shape", name, str(found.shape), str(expected.shape), hint)
        return None
    if (
        isinstance(found, Leaf)
        or isinstance(expected, Leaf)
        or (found.kind, found.keys) != (expected.kind, expected.keys)
    ):
        hint = _structure_hint(found, expected)
        return Difference("structure", name, _structure(found), _structure(expected), hint)
    if found.kind is SparseParts:
        return difference(_as_dense(found), _as_dense(expected), name)
    for key, child, wanted in zip(found.keys, found.children, expected.children, strict=True):
        if inner := difference(child, wanted, child_name(name, found.kind, key)):
            return inner
    return None


def is_alike(one: Spec, other: Spec) -> bool:
    return one.shapes == other.shapes and difference(one.tree, other.tree) is None


def _dtype_hint(found: Leaf, expected: Leaf) -> str:
    if expected.origin is Inference.EMPTY:
        return _ONLY_EMPTY_HINT
    if found.origin is expected.origin is Inference.PYTHON:
        return _ONLY_INTS_HINT if expected.dtype == "int64" else _LARGE_INT_HINT
    leaves = (found, expected) if len(found.shape or ()) == 1 else ()
    is_empty = any(leaf.dtype == "float32" and leaf.shape in (None, (0,)) for leaf in leaves)
    return _EMPTY_HINT * is_empty


def _structure_hint(*nodes: Node) -> str:
    if ABSENT in nodes:
        return " None stands for an optional input only if every sample has it there."
    kinds = {node.kind for node in nodes if isinstance(node, Branch)}
    return _RAGGED_HINT if RaggedParts in kinds else _LISTS_HINT * (kinds == {tuple})


def _as_dense(sparse: Branch) -> Leaf:
    extent = sparse.children[0]
    assert isinstance(extent, Leaf)
    return Leaf(extent.dtype, extent.shape and extent.shape[:-1])


def _shape_fits(shape: Any, expected: Any) -> bool:
    return expected is None or (
        len(shape) == len(expected)
        and all(wanted in (None, size) for size, wanted in zip(shape, expected, strict=True))
    )


def _dtype(leaf: Leaf) -> str:
    return "string" if leaf.dtype == TEXT else str(leaf.dtype)


def _structure(node: Node) -> str:
    if isinstance(node, Leaf):
        return "array"
    if node == ABSENT:
        return "None"
    if node.kind is SparseParts:
        return "sparse array"
    if node.kind is RaggedParts:
        return f"ragged {_structure(node.children[1])}"
    parts = [_structure(child) for child in node.children]
    if node.kind is dict:
        pairs = zip(node.keys, parts, strict=True)
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in pairs) + "}"
    return f"{'' if node.kind is tuple else node.kind.__name__}({', '.join(parts)})"
