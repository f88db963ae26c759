"""Where two specs differ, and the words for that."""

from __future__ import annotations

from typing import Any, NamedTuple

from tfmpload.samples.arrays import TEXT
from tfmpload.samples.spec import Leaf, Node, child_name

_EMPTY_HINT = (
    " An empty list counts as float32: give it a dtype, as in np.array([], int), or pass "
    "collate=tfmpload.Pad() for lists of unequal length."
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
            hint = _EMPTY_HINT if _may_be_from_empty_list(found, expected) else ""
            return Difference("dtype", name, _dtype(found), _dtype(expected), hint)
        if not _shape_fits(found.shape, expected.shape):
            return Difference("shape", name, str(found.shape), str(expected.shape))
        return None
    if (
        isinstance(found, Leaf)
        or isinstance(expected, Leaf)
        or (found.kind, found.keys) != (expected.kind, expected.keys)
    ):
        return Difference("structure", name, _structure(found), _structure(expected))
    for key, child, wanted in zip(found.keys, found.children, expected.children, strict=True):
        if inner := difference(child, wanted, child_name(name, found.kind, key)):
            return inner
    return None


def _may_be_from_empty_list(found: Leaf, expected: Leaf) -> bool:
    leaves = (found, expected) if len(found.shape or ()) == 1 else ()
    return any(leaf.dtype == "float32" and leaf.shape in (None, (0,)) for leaf in leaves)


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
    parts = [_structure(child) for child in node.children]
    if node.kind is dict:
        pairs = zip(node.keys, parts, strict=True)
        return "{" + ", ".join(f"{key!r}: {part}" for key, part in pairs) + "}"
    return f"{'' if node.kind is tuple else node.kind.__name__}({', '.join(parts)})"
