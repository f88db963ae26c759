"""Takes one level off a nested column of Arrow, Polars or pandas: its records, lists or maps."""

from __future__ import annotations

import itertools
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.samples.arrays import Array
from tfmpload.sources.arrays import ArrowRows, is_arrow_column
from tfmpload.sources.columns import PandasObjects


class Lists(NamedTuple):
    """A column of lists. A map counts as a list of records, each with a `key` and a `value`."""

    values: Any  # Those of all lists, as one column of the same library.
    lengths: Array
    is_missing: Array


def fields_of(source: Any) -> dict[str, Any] | None:
    """The columns of a table, or of a column of records. A missing record is a gap in each."""
    source = _in_arrow(source)
    if type(source) is ArrowRows:
        return dict(zip(source.array.column_names, source.array.columns, strict=True))
    if is_arrow_column(source) and is_a(source.type, "pyarrow", "StructType"):
        return dict(zip([field.name for field in source.type], source.flatten(), strict=True))
    if is_a(source, "polars", "Series") and is_a(source.dtype, "polars", "Struct"):
        source = source.struct.unnest()
    if is_a(source, "polars", "DataFrame"):
        return source.to_dict()  # type: ignore[no-any-return]
    records = _present_objects(source, dict)
    if not records or not records[0] or any(each.keys() != records[0].keys() for each in records):
        return None
    return {
        name: _objects([each[name] if type(each) is dict else None for each in source])
        for name in records[0]
    }


def lists_of(column: Any, *, is_inner: bool) -> Lists | None:
    """None for any other column, and for one of pandas whose lists are arrays as they are."""
    column = _in_arrow(column)
    if is_arrow_column(column):
        is_list = hasattr(column.type, "value_field") or is_a(column.type, "pyarrow", "MapType")
        return _arrow_lists(column) if is_list else None
    if is_a(column, "polars", "Series"):
        return _polars_lists(column)
    lists = _present_objects(column, list, np.ndarray, *[tuple] * is_inner)
    if not lists or any(type(each) is np.ndarray and not each.ndim for each in lists):
        return None
    if not is_inner and all(map(_is_plain_array, lists)):
        return None
    is_missing = np.array([not isinstance(each, (list, tuple, np.ndarray)) for each in column])
    lengths = np.zeros(len(column), np.int64)
    lengths[~is_missing] = list(map(len, lists))
    if all(type(each) is np.ndarray and each.dtype.kind in "mM" for each in lists):
        times = np.concatenate(lists)  # pandas has no unit that is longer than a second.
        times = times.astype(np.promote_types(times.dtype, f"{times.dtype.kind}8[s]"))
        return Lists(sys.modules["pandas"].array(times), lengths, is_missing)
    values = list(itertools.chain.from_iterable(lists))
    if _are_entries_of_maps(values):
        values = [{"key": key, "value": value} for key, value in values]
    return Lists(_objects(values), lengths, is_missing)


def _in_arrow(column: Any) -> Any:
    """For a nested column that pandas keeps in Arrow's format."""
    if is_a(column, "pandas.arrays", "ArrowExtensionArray"):
        own = column.__arrow_array__()
        return own if own.type.num_fields else column
    return column


def _arrow_lists(column: Any) -> Lists:
    import pyarrow.compute

    if pyarrow.types.is_map(kind := column.type):
        entry = pyarrow.struct([kind.key_field, kind.item_field])
        entries = _arrow_lists(column.cast(pyarrow.list_(entry)))
        table = pyarrow.table(entries.values.flatten(), ["key", "value"])
        return entries._replace(values=ArrowRows(table))
    lengths = np.array(pyarrow.compute.list_value_length(column).fill_null(0), np.int64)
    return Lists(pyarrow.compute.list_flatten(column), lengths, np.asarray(column.is_null()))


def _polars_lists(column: Any) -> Lists | None:
    if is_a(column.dtype, "polars", "Map"):
        column = column.map.entries()
    if not is_a(column.dtype, "polars", "List"):
        return None
    lengths = column.list.len().fill_null(0)
    values = column.filter(lengths > 0).explode()  # An empty list may explode into a gap.
    return Lists(values, lengths.to_numpy().astype(np.int64), column.is_null().to_numpy())


def _present_objects(column: Any, *kinds: type) -> list[Any]:
    """Those of a pandas column that are no gaps. Empty unless all are of these kinds."""
    if type(column) is not PandasObjects:
        return []
    import pandas

    first = next((each for each in column if each is not None and each is not pandas.NA), None)
    if type(first) not in (*kinds, float):  # NaN is a gap too.
        return []
    present = column[~pandas.isna(np.asarray(column))].tolist()
    return present if set(map(type, present)).issubset(kinds) else []


def _is_plain_array(cell: Any) -> bool:
    if type(cell) is np.ndarray and cell.dtype != object:
        return cell.dtype.kind not in "mM"
    return all(issubclass(kind, (numbers.Number, str, bytes)) for kind in set(map(type, cell)))


def _are_entries_of_maps(values: list[Any]) -> bool:
    """pandas gets a map as a list of pairs. Pairs of numbers alone are the rows of a matrix."""
    if not all(type(each) is tuple and len(each) == 2 for each in values):
        return False
    return not all(isinstance(part, numbers.Number) for each in values for part in each)


def _objects(values: list[Any]) -> PandasObjects:
    return np.fromiter(values, object, len(values)).view(PandasObjects)
