"""Gives Python's values back what Arrow's types say of them: a tensor's shape, and float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.samples.arrays import Array

Restore = Callable[[Any], Any]


class TensorType(NamedTuple):
    shape: tuple[int, ...]  # As it is stored. The first size is -1 if it varies.
    axes: tuple[int, ...]  # The stored ones, in the order in which they are read.
    dtype: Any

    def rows(self, values: Array, count: int) -> Array:
        """So many tensors, from their values in the stored order."""
        shape = (values.size and -1, *self.shape[1:]) if self.shape[:1] == (-1,) else self.shape
        return values.reshape(count, *shape).transpose(0, *(axis + 1 for axis in self.axes))

    def from_lists(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        array = np.array(value)
        if array.dtype.kind in "biuf":  # It has no gap, and no text.
            array = np.array(value, self.dtype)
        return self.rows(array, 1)[0, ...]


def tensor_type(kind: Any) -> TensorType | None:
    """None unless this is Arrow's type for tensors, or Hugging Face's, such as `Array2D`."""
    if is_a(kind, "pyarrow", "FixedShapeTensorType"):
        axes = kind.permutation or range(len(kind.shape))
        return TensorType(tuple(kind.shape), tuple(axes), kind.value_type.to_pandas_dtype())
    if is_a(kind, "datasets.features.features", "_ArrayXDExtensionType"):
        shape, inner = tuple(-1 if size is None else size for size in kind.shape), kind.storage_type
        while hasattr(inner, "value_type"):
            inner = inner.value_type
        return TensorType(shape, tuple(range(len(shape))), inner.to_pandas_dtype())
    return None


def restorer(kind: Any, *, keeps_float64: bool) -> Restore | None:
    """A function for the Python values of this Arrow type. None if they lack nothing.

    It leaves other values as they are, such as a gap.
    """
    if (tensor := tensor_type(kind)) is not None:
        return tensor.from_lists
    if kind == "float64":
        return _float64 if keeps_float64 else None
    if is_a(kind, "pyarrow", "StructType"):
        fields = {each.name: restorer(each.type, keeps_float64=keeps_float64) for each in kind}
        wanted = {name: restore for name, restore in fields.items() if restore}
        return functools.partial(_record, wanted) if wanted else None
    if hasattr(kind, "value_field"):  # Any of the kinds of lists.
        inner = restorer(kind.value_type, keeps_float64=keeps_float64)
        return _floats64 if inner is _float64 else inner and functools.partial(_list, inner)
    return None


def features_restorer(features: Any) -> Restore | None:
    """For the rows of Hugging Face's `Features`, or the values of a single one of them."""
    if features is None:
        return None
    from datasets import Features

    return restorer(Features({"all": features}).type["all"].type, keeps_float64=True)


def _float64(value: Any) -> Any:
    return np.float64(value) if type(value) is float else value


def _floats64(value: Any) -> Any:
    return np.array(value, np.float64) if type(value) is list and None not in value else value


def _list(restore: Restore, value: Any) -> Any:
    return list(map(restore, value)) if type(value) is list else value


def _record(fields: dict[str, Restore], value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {name: fields[name](part) if name in fields else part for name, part in value.items()}
