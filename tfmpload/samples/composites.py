"""Dataclasses, and ragged and sparse arrays, as containers of plain arrays and back.

Both kinds of array start with a leaf whose first axis is the batch's, as any other array's is.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.samples.arrays import TEXT, Array, Padded, Unfit, collated, to_array

Makers = Mapping[type, Callable[..., Any]]  # What to make of the parts of each kind below.

_COMMON = frozenset({np.ndarray, Padded, tuple, dict, list, int, float, bool, str, bytes})


class RaggedBatch(NamedTuple):
    """Row `i` is `values[row_splits[i] : row_splits[i + 1]]`."""

    values: Any
    row_splits: Array


class RaggedParts(NamedTuple):
    lengths: Any
    values: Any  # May be ragged in turn.


class SparseParts(NamedTuple):
    """A row's entries are bytes, so all rows have one spec, however many entries they have."""

    extent: Any  # It has the dtype, and the dense shape with a 0 behind it.
    indices: Any  # For each row: the int64 coordinates within it, entry by entry.
    values: Any


def plain(value: Any, name: str, *, is_batch: bool = False) -> Any:
    """The container that stands for the value, or else the value. Raises `Unfit`."""
    if (kind := type(value)) in _COMMON or isinstance(value, np.generic):
        return value
    if kind is RaggedBatch or is_a(value, "tensorflow", "RaggedTensor"):
        if not is_batch:
            raise Unfit(
                f"has {name} as a {kind.__name__}, which can't be stacked.\n"
                "Return an array, and pass collate=tfmpload.Ragged()."
            )
        return _ragged_parts(value, name)
    if is_sparse(value):
        return _from_scipy(value, is_batch)
    if is_a(value, "tensorflow", "SparseTensor"):
        arrays = (to_array(each, name) for each in (value.indices, value.values, value.dense_shape))
        return _from_entries(*arrays, name=name, is_batch=is_batch)
    return as_dict(value)


def as_dict(value: Any) -> Any:
    """A dataclass's fields. Anything else stays as it is."""
    if not dataclasses.is_dataclass(type(value)) or isinstance(value, (Mapping, list, tuple)):
        return value
    if hasattr(value, "__array__"):
        return value
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def is_sparse(value: Any) -> bool:
    return is_a(value, "scipy.sparse", "sparray") or is_a(value, "scipy.sparse", "spmatrix")


def canonical(matrix: Any) -> Any:
    """As CSR, or as COO beyond two axes, with sorted entries and none twice."""
    own = matrix.tocsr() if matrix.ndim <= 2 else matrix.tocoo()
    if not own.has_canonical_format:
        own = own.copy()
        own.sum_duplicates()
    return own


def sparse_row(width: int, columns: Array, values: Array) -> SparseParts:
    extent = np.empty((width, 0), values.dtype)
    return SparseParts(extent, columns.astype(np.int64).tobytes(), values.tobytes())


def _ragged_parts(value: Any, name: str) -> RaggedParts:
    values = plain(value.values, name, is_batch=True)
    if type(values) is RaggedParts:
        values = values._replace(lengths=collated(values.lengths, (0,)))
    elif not isinstance(values, Padded):
        values = collated(to_array(values, name), (0,))
    return RaggedParts(np.diff(to_array(value.row_splits, name)), values)


def _from_scipy(matrix: Any, is_batch: bool) -> SparseParts:
    matrix = canonical(matrix)
    if not is_batch and matrix.shape[:-1] in ((), (1,)):
        return sparse_row(matrix.shape[-1], matrix.indices, matrix.data)
    if is_batch and matrix.ndim == 2:
        return _by_row(matrix.indptr, matrix.indices[:, None], matrix.data, matrix.shape)
    entries = matrix.tocoo()
    indices, shape = np.stack(entries.coords, 1), np.array(matrix.shape)
    return _from_entries(indices, entries.data, shape, name="", is_batch=is_batch)


def _from_entries(
    indices: Array, values: Array, shape: Array, *, name: str, is_batch: bool
) -> SparseParts:
    if values.dtype == TEXT:
        raise Unfit(
            f"has {name} as a sparse tensor of strings.\nReturn tf.RaggedTensor.from_sparse() "
            "of it for a batch, or its values with collate=tfmpload.Ragged()."
        )
    order = np.lexsort(indices.T[::-1])
    indices, values = indices[order].astype(np.int64), values[order]
    if is_batch:
        splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
        return _by_row(splits, indices[:, 1:], values, shape.tolist())
    return SparseParts(np.empty((*shape, 0), values.dtype), indices.tobytes(), values.tobytes())


def _by_row(splits: Array, indices: Array, values: Array, shape: Any) -> SparseParts:
    bounds = list(itertools.pairwise(splits.tolist()))
    columns = (
        np.fromiter([array[start:stop].tobytes() for start, stop in bounds], TEXT, len(bounds))
        for array in (indices.astype(np.int64), values)
    )
    return SparseParts(np.empty((*shape, 0), values.dtype), *columns)


def row_splits(lengths: Array) -> Array:
    splits = np.zeros(len(lengths) + 1, lengths.dtype)
    lengths.cumsum(out=splits[1:])
    return splits


def _ragged_batch(lengths: Array, values: Any) -> RaggedBatch:
    return RaggedBatch(values, row_splits(lengths))


def _sparse_batch(extent: Array, indices: Array, values: Array) -> Any:
    import scipy.sparse

    shape, data = extent.shape[:-1], np.frombuffer(bytearray().join(values), extent.dtype)
    # scikit-learn, for one, takes only 32 bits.
    index: Any = np.int32 if max(*shape, len(data)) < 2**31 else np.int64
    counts = np.fromiter([len(row) // extent.itemsize for row in values], index, len(values))
    inner = np.frombuffer(b"".join(indices), np.int64).astype(index)
    if len(shape) == 2:
        return scipy.sparse.csr_array((data, inner, row_splits(counts)), shape)
    rows = np.repeat(np.arange(len(counts), dtype=index), counts)
    coordinates = rows, *inner.reshape(len(data), len(shape) - 1).T
    return scipy.sparse.coo_array((data, coordinates), shape)


NUMPY_FORMS: Makers = {RaggedParts: _ragged_batch, SparseParts: _sparse_batch}
