"""A table whose rows are the samples: each column becomes one array that TensorFlow can hold.

docs/data.md lists the forms. Each follows from the whole column, so no batch differs from another.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.samples.arrays import Array, Unfit, as_floats, may_be_rounded, to_array
from tfmpload.samples.composites import is_sparse
from tfmpload.sources.arrays import Shaped, SparseRows, is_arrow_column
from tfmpload.sources.arrow_values import Restore, TensorType, features_restorer, tensor_type
from tfmpload.sources.columns import Columns, PandasObjects, map_columns
from tfmpload.sources.nested import Lists, fields_of, lists_of

_UTC = datetime.timezone.utc


def as_samples(source: Any, name: str = "source") -> Any:
    """For a source that no code of the user's reads. Only tables and sparse matrices change."""
    return _column(source, name, is_inner=False)


def _column(source: Any, name: str, *, is_inner: bool) -> Any:
    """One that `is_inner` holds the values of another column's lists."""
    if (fields := fields_of(source)) is not None:
        source = Columns(dict, list(fields), list(fields.values()))
    if isinstance(source, Columns):
        pairs = zip(source.keys, source.columns, strict=True)
        return source.with_columns(
            [_column(each, f"{name}[{key!r}]", is_inner=is_inner) for key, each in pairs]
        )
    if type(source) is Shaped and is_sparse(source.array):
        return SparseRows(source.array)
    if (restore := _hugging_face_restorer(source)) is not None:
        return _Restored(source, restore)
    if is_arrow_column(source) and (tensor := _fixed_tensor(source.type)) is not None:
        return _tensors(source, tensor, name)
    if (lists := lists_of(source, is_inner=is_inner)) is not None:
        return _from_lists(lists, name, is_inner=is_inner)
    if (found := _present(source)) is None:
        return source
    values, is_missing, own_type = found
    if any(may_be_rounded(each, own_type) for each in _arrays_in(values)):
        raise _refused(name, "large integers in lists with gaps or records, which would be rounded")
    return _filled(_typed(values, name), is_missing, name)


class _Restored:
    def __init__(self, rows: Any, restore: Restore) -> None:
        self.rows, self.restore = rows, restore

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.restore(self.rows[index])


def _hugging_face_restorer(source: Any) -> Restore | None:
    """For a `Dataset` or one of its columns, unless a format or a transform decides the types."""
    dataset = source
    while is_a(dataset, "datasets", "Column"):
        dataset = dataset.source
    if not is_a(dataset, "datasets", "Dataset") or dataset.format["type"] is not None:
        return None
    return features_restorer(source.features)


def _fixed_tensor(kind: Any) -> TensorType | None:
    """Lists of lists count as tensors if their sizes are fixed, as Polars exports its arrays."""
    if is_a(kind, "pyarrow", "FixedShapeTensorType"):
        return tensor_type(kind)
    shape = []
    while is_a(kind, "pyarrow", "FixedSizeListType"):
        shape.append(kind.list_size)
        kind = kind.value_type
    return TensorType(tuple(shape), tuple(range(len(shape))), None) if len(shape) > 1 else None


def _tensors(column: Any, tensor: TensorType, name: str) -> Array:
    """A missing tensor is a gap in each of its values."""
    import pyarrow

    def values_of(lists: Any) -> Any:
        lists = getattr(lists, "storage", lists)
        if not pyarrow.types.is_fixed_size_list(lists.type):
            return lists
        if lists.null_count:
            lists = lists.fill_null(pyarrow.scalar([None] * lists.type.list_size, lists.type))
        return values_of(lists.flatten())

    values = pyarrow.chunked_array(map(values_of, getattr(column, "chunks", [column])))
    return tensor.rows(as_samples(values, name), len(column))


def _from_lists(lists: Lists, name: str, *, is_inner: bool) -> Any:
    """An array for each list. Lists of records become a record of lists."""
    values = _column(lists.values, name, is_inner=True)
    lengths, gaps = lists.lengths, None
    if is_inner and len(sizes := set(lengths[~lists.is_missing].tolist())) == 1:
        # A matrix's missing row is a gap in each of its values.
        lengths = np.full_like(lengths, sizes.pop())
        gaps = np.repeat(lists.is_missing, lengths)
    ends = np.cumsum(lengths).tolist()

    def cut(leaf: Array) -> Array:
        leaf = _as_one_array(leaf, name)
        if gaps is not None and gaps.any():
            leaf = _filled(leaf, gaps, name)
        cells = (leaf[start:end] for start, end in itertools.pairwise([0, *ends]))
        if _kinds(leaf[:1], np.ndarray) and leaf.ndim == 1:  # The inner lists differ in length.
            return _matrices(list(cells), leaf[0], name)
        return np.fromiter(cells, object, len(ends))

    return map_columns(values, cut)


def _as_one_array(values: Array, name: str) -> Array:
    """From objects that are all numbers, or arrays of one shape. Others stay as they are."""
    if values.dtype != object or values.ndim > 1:
        return values
    if _kinds(values, np.ndarray) and len({each.shape for each in values}) == 1:
        return np.stack(list(values))
    if _kinds(values, int, float, np.number, np.bool_):
        with contextlib.suppress(Unfit):  # Loading will name the sample.
            return to_array(values.tolist(), name)
    return np.asarray(values)


def _matrices(cells: list[Array], example: Array, name: str) -> Array:
    """Each cell holds arrays. Unless those of each cell agree, they become a tuple."""
    if all(len({row.shape for row in cell}) <= 1 for cell in cells):
        empty = np.empty((0,) * (example.ndim + 1), example.dtype)
        stacked = (np.stack(list(cell)) if len(cell) else empty for cell in cells)
        return np.fromiter(stacked, object, len(cells))
    if len(set(map(len, cells))) > 1:
        raise _refused(name, "lists of lists that differ in length, which no array can hold")
    return np.fromiter(map(tuple, cells), object, len(cells))


def _present(column: Any) -> tuple[Array, Array, Any] | None:
    """The values that are there, where the others are, and the library's type.

    Without its gaps, each library gives a column in its own dtype.
    """
    if is_a(column, "polars", "Series"):
        return column.drop_nulls().to_numpy(), column.is_null().to_numpy(), column.dtype
    if is_arrow_column(column):
        try:
            is_coded = is_a(column.type, "pyarrow", "DictionaryType")
            column = column.cast(column.type.value_type) if is_coded else column
            present = column.drop_null()
        except NotImplementedError:  # Arrow can't cast or filter its views of strings.
            present = np.fromiter((v for v in column.to_pylist() if v is not None), object)
        return np.asarray(present), np.asarray(column.is_null()), column.type
    if type(column) is PandasObjects or is_a(column, "pandas.api.extensions", "ExtensionArray"):
        import pandas

        is_missing = np.asarray(pandas.isna(column))
        present = column[~is_missing]
        if is_a(present, "pandas", "Categorical"):
            present = present.categories.array[present.codes]
        own = present.dtype  # The base of a date with a time zone is in UTC.
        dtype = getattr(own, "numpy_dtype", getattr(own, "base", None))
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biufmM"
        return np.asarray(present, dtype if is_plain else None), is_missing, column.dtype
    return None


def _arrays_in(values: Array) -> list[Array]:
    if values.dtype != object:
        return [values] if values.ndim > 1 else []
    has_arrays = _kinds(values[:1], np.ndarray)
    return [each for each in values if type(each) is np.ndarray] if has_arrays else []


def _kinds(values: Array, *kinds: type) -> bool:
    """Whether there are objects, and all are of these kinds."""
    found = set(map(type, values))
    return bool(found) and all(issubclass(each, kinds) for each in found)


def _typed(values: Array, name: str) -> Array:
    """Dates, durations and decimals as numbers."""
    if values.dtype == object and _kinds(values[:1], datetime.date, datetime.timedelta):
        if _kinds(values, datetime.date):
            values = np.array([_in_utc(each) for each in values], "M8")
        elif _kinds(values, datetime.timedelta):
            values = np.array([getattr(each, "asm8", each) for each in values], "m8")
    if values.dtype.kind in "mM":
        micro = values.astype(f"{values.dtype.kind}8[us]")
        if (micro.astype(values.dtype) != values).any():
            raise _refused(name, "times that int64 microseconds can't hold")
        return micro.view(np.int64)
    if values.dtype == object and _kinds(values[:1], decimal.Decimal):
        floats = values.astype(np.float64)
        if any(decimal.Decimal(repr(f)) != v for f, v in zip(floats.tolist(), values, strict=True)):
            raise _refused(name, "decimals with more digits than float64 holds")
        return floats
    return values


def _in_utc(date: Any) -> Any:
    if hasattr(date, "asm8"):  # pandas's own, which may have nanoseconds.
        return date.asm8
    return date.astimezone(_UTC).replace(tzinfo=None) if getattr(date, "tzinfo", None) else date


def _filled(values: Array, is_missing: Array, name: str) -> Array:
    has_gaps = bool(is_missing.any())
    if values.dtype == object and _kinds(values[:1], int, float, np.number, np.bool_):
        values = _as_numbers(values, has_gaps, name)
    if not has_gaps:
        return values
    if values.dtype.kind in "biu":
        values = _exact_floats(values, np.float32 if values.dtype == bool else np.float64, name)
    column = np.empty((len(is_missing), *values.shape[1:]), values.dtype)
    column[~is_missing], gap = values, np.empty(1, values.dtype)
    gap[0] = _nothing_like(values) if values.dtype == object else np.nan
    column[is_missing] = gap
    return column


def _as_numbers(values: Array, has_gaps: bool, name: str) -> Array:
    """Python's numbers, where they aren't all of one kind or have gaps between them."""
    kinds = set(map(type, values))
    if _kinds(values, bool, np.bool_):
        return values.astype(bool)
    if kinds == {int, float} and not has_gaps:
        whole = np.array([each for each in values if type(each) is int], object)
        if as_floats(whole) is not whole:  # They are then read as float32, like any Python float.
            return np.fromiter(map(float, values), object)
    if (has_gaps or kinds == {int, float}) and _kinds(values, int, float, np.integer, np.floating):
        return _exact_floats(values, np.float64, name)
    return values


def _exact_floats(values: Array, dtype: type, name: str) -> Array:
    floats: Array = values.astype(dtype)
    large = abs(floats) >= 2**53  # Only Python compares an integer with a float exactly.
    exact = [each.item() if isinstance(each, np.generic) else each for each in values[large]]
    if floats[large].tolist() != exact:
        raise _refused(name, "integers too large for its gaps or fractions: they would be rounded")
    return floats


def _nothing_like(values: Array) -> Any:
    """None, which is a bad sample, if objects of that kind have no empty form."""
    first = values.flat[0] if values.size else ""
    return first[:0] if isinstance(first, (str, bytes, list, np.ndarray)) else None


def _refused(name: str, what: str) -> ValueError:
    return ValueError(f"{name} has {what}. Convert, fill or drop that column, or pass a load.")
