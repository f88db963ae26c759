"""Writes samples into the rows of a batch. This is the hot path of a worker.

A call for each leaf would cost more than writing a small one. So each spec gets a function of
its own, put together as text. For an image and a label, its body is:

    if type(v0) is not c0 or len(v0) != 2: return False
    v1 = v0[c1]
    if type(v1) is not ndarray or v1.shape != c2 or v1.dtype != c3: return False
    set_row(a0, row, v1)
    ...

The text holds only such names and counts. Keys, types and shapes stand behind the names.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from tfmpload.samples.arrays import TEXT, Array, Inference, set_row
from tfmpload.samples.spec import ABSENT, Leaf, Node, Spec

Write = Callable[[Any, int], bool]

_BULK_BYTES = 1 << 10
_PYTHON_RANGES: dict[Any, tuple[type, float]] = {
    np.dtype(np.int64): (int, 2**63),
    np.dtype(np.float32): (float, 3.4e38),
}

_TEMPLATE = """
def writer_for(set_row, {arrays}):
    def write(v0, row):
        try:
            {body}
        except KeyError:
            return False
        return True
    return write
"""


def quick_writer(spec: Spec, arrays: list[Array], *, is_shared: bool) -> Write:
    """Returns `write(sample, row)`, which handles the plain cases and says False to the rest.

    After a False the row may be half written, and the sample has to go through `flatten`.
    `is_shared` says that another process will read the arrays, and this one won't.
    """
    return _compiled(spec)(set_row if is_shared else operator.setitem, *arrays)


def write_leaves(arrays: list[Array], values: list[Array], row: int, *, is_shared: bool) -> None:
    """The way for a sample that `flatten` has found to be of the arrays' spec."""
    for array, value in zip(arrays, values, strict=True):
        if is_shared and _is_bulk(Leaf(value.dtype, value.shape)):
            set_row(array, row, value)
        else:
            array[row, ...] = value


def write_rows(target: Array, values: list[Array], *, is_shared: bool) -> None:
    """Writes a value into each row of the target. They have its rows' shape and dtype."""
    is_bulk = is_shared and _is_bulk(Leaf(target.dtype, target.shape[1:]))
    write: Any = set_row if is_bulk else operator.setitem
    for row, value in enumerate(values):
        write(target, row, value)


def write_cell(cell: Array, value: Array, *, is_shared: bool) -> None:
    """Writes an array of numbers, of any shape, to the start of a flat one of its dtype."""
    if not np.may_share_memory(cell, value):  # `Pad` has put it there.
        write_rows(cell[: value.size].reshape(1, *value.shape), [value], is_shared=is_shared)


def _is_bulk(leaf: Leaf) -> bool:
    nbytes = math.prod(leaf.shape) * leaf.dtype.itemsize
    return bool(leaf.shape) and not leaf.dtype.hasobject and nbytes >= _BULK_BYTES


@functools.lru_cache(maxsize=256)
def _compiled(spec: Spec) -> Callable[..., Write]:
    code = _Code()
    body = f"\n{' ' * 12}".join(code.lines(spec.tree, "v0"))
    arrays = ", ".join(f"a{number}" for number in range(len(spec.leaves)))
    text = _TEMPLATE.format(arrays=arrays, body=body)
    names = {"ndarray": np.ndarray, **code.constants}
    exec(_bytecode(text), names)
    return names["writer_for"]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _bytecode(text: str) -> CodeType:
    """Samples of ever new shapes have ever new specs, but the same text."""
    return compile(text, "<tfmpload writer>", "exec")


class _Code:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._values, self._arrays = itertools.count(1), itertools.count()

    def lines(self, node: Node, value: str) -> Iterator[str]:
        if isinstance(node, Leaf):
            yield f"if {self._misfit(node, value)}: return False"
            array = f"a{next(self._arrays)}"
            yield f"set_row({array}, row, {value})" if _is_bulk(node) else f"{array}[row] = {value}"
            return
        if node == ABSENT:
            yield f"if {value} is not None: return False"
            return
        kind, size = self._name(node.kind), len(node.keys)
        yield f"if type({value}) is not {kind} or len({value}) != {size}: return False"
        for key, child in zip(node.keys, node.children, strict=True):
            part = f"v{next(self._values)}"
            yield f"{part} = {value}[{self._name(key)}]"
            yield from self.lines(child, part)

    def _misfit(self, leaf: Leaf, value: str) -> str:
        dtype, shape, origin = leaf
        name, kind = self._name, f"type({value})"
        if shape and (dtype == TEXT or origin):
            return "True"
        if shape:
            checks = f"{value}.shape != {name(shape)} or {value}.dtype != {name(dtype)}"
            return f"{kind} is not ndarray or {checks}"
        if origin is Inference.PYTHON:
            python, bound = _PYTHON_RANGES[dtype]
            return f"{kind} is not {name(python)} or not {name(-bound)} < {value} < {name(bound)}"
        kinds = {"O": (str, bytes), "b": (bool, np.bool_)}.get(dtype.kind, (dtype.type,))
        return f"{kind} not in {name(kinds if dtype.kind in 'biufcO' else ())}"

    def _name(self, constant: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = constant
        return name
