"""Tables and arrays of other libraries whose `len()` or `[i]` doesn't mean rows."""

from __future__ import annotations

import numbers
from typing import Any

from tfmpload.checks import is_a
from tfmpload.samples.composites import SparseParts, canonical, is_sparse, sparse_row

_TABLE_PROTOCOLS = ("__arrow_c_stream__", "__arrow_c_array__", "__dataframe__")


class Shaped:
    """An array that tells its length only by its `shape`, as Zarr's and SciPy's do."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def __getitem__(self, index: int) -> Any:
        return self.array[index]


class SparseRows(Shaped):
    """A CSR matrix whose rows go straight into batches. SciPy's own `[i]` is slow."""

    def __getitem__(self, index: int) -> SparseParts:
        matrix = self.array
        entries = slice(*matrix.indptr[index : index + 2].tolist())
        return sparse_row(matrix.shape[1], matrix.indices[entries], matrix.data[entries])


class ArrowRows(Shaped):
    """An Arrow table, whose own `[i]` gives a column. A row is a dict of Python's values."""

    def __getitem__(self, index: int) -> Any:
        return self.array.slice(index, 1).to_pylist()[0]


def is_foreign(value: Any) -> bool:
    """Whether it is a table or an array by a protocol. It may lack `len()` or `[i]`."""
    if any(hasattr(type(value), name) for name in _TABLE_PROTOCOLS):
        return True
    shape = getattr(value, "shape", None) if hasattr(type(value), "__getitem__") else None
    try:
        return is_sparse(value) or isinstance(shape[0], numbers.Integral)  # type: ignore[index]
    except (TypeError, LookupError):
        return False


def by_rows(source: Any, name: str) -> Any:
    """The source itself if its `len()` and `[i]` will do. Not for pandas."""
    if is_sparse(source):
        if source.ndim != 2:
            raise TypeError(f"{name} is sparse with {source.ndim} axes. Reshape it to two.")
        return Shaped(canonical(source))
    if hasattr(source, "__dask_graph__") and hasattr(source, "columns"):
        raise TypeError(f"{name} is a lazy frame, whose [i] is no row. Pass its compute().")
    has_rows = [("polars", "DataFrame"), ("polars", "Series"), ("datasets", "Dataset")]
    if any(is_a(source, *kind) for kind in has_rows) or is_arrow_column(source):
        return source
    if any(hasattr(type(source), protocol) for protocol in _TABLE_PROTOCOLS):
        return _from_arrow(source, name)
    return Shaped(source) if is_foreign(source) and not has_len(source) else source


def is_arrow_column(value: Any) -> bool:
    return is_a(value, "pyarrow", "Array") or is_a(value, "pyarrow", "ChunkedArray")


def has_len(value: Any) -> bool:
    try:
        len(value)
    except TypeError:
        return False
    return True


def _from_arrow(source: Any, name: str) -> Any:
    try:
        import pyarrow.interchange
    except ImportError:
        raise TypeError(
            f"{name} is a {type(source).__name__}, which is read through Arrow. Install pyarrow, "
            "or pass a dict of its columns as NumPy arrays."
        ) from None
    if hasattr(source, "__arrow_c_stream__"):
        column = pyarrow.chunked_array(source)
    elif hasattr(source, "__arrow_c_array__"):
        column = pyarrow.chunked_array([pyarrow.array(source)])
    else:
        column = pyarrow.interchange.from_dataframe(source).to_struct_array()
    if not pyarrow.types.is_struct(column.type):  # One column, whose own [i] is a row.
        return source if hasattr(source, "__getitem__") and has_len(source) else column
    names = [field.name for field in column.type]
    check_names(names, name)
    return ArrowRows(pyarrow.table(column.flatten(), names))


def check_names(names: list[Any], name: str) -> None:
    seen: set[Any] = set()
    for each in names:
        if each in seen:
            raise ValueError(
                f"{name} has several columns named {each!r}, and its rows are read as dicts. "
                "Rename or drop one."
            )
        seen.add(each)
