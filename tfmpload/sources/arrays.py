"""Tables and arrays of other libraries whose `len()` or `[i]` doesn't mean rows."""

from __future__ import annotations

import functools
import numbers
from typing import Any

from tfmpload.checks import is_a
from tfmpload.samples.composites import SparseParts, canonical, is_sparse, sparse_row
from tfmpload.sources.arrow_values import Restore, restorer

_TABLE_PROTOCOLS = ("__arrow_c_stream__", "__arrow_c_array__", "__dataframe__")
_WITH_ROWS = (
    ("polars", "DataFrame"),
    ("polars", "Series"),
    ("datasets", "Dataset"),
    ("xarray", "DataArray"),
)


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
    """An Arrow table, whose own `[i]` gives a column. A row is a dict of Python's values.

    A tensor is an array, because Python's list of its values has no shape.
    """

    def __getitem__(self, index: int) -> Any:
        row = self.plain_row(index)
        return self._restore(row) if self._restore else row

    def __getstate__(self) -> dict[str, Any]:
        return {"array": self.array}  # Stored fingerprints cover this.

    def plain_row(self, index: int) -> Any:
        return self.array.slice(index, 1).to_pylist()[0]

    @functools.cached_property
    def _restore(self) -> Restore | None:
        import pyarrow

        return restorer(pyarrow.struct(self.array.schema), keeps_float64=False)


def is_foreign(value: Any) -> bool:
    """Whether it is a table or an array by a protocol. It may lack `len()` or `[i]`."""
    if any(hasattr(type(value), name) for name in _TABLE_PROTOCOLS):
        return True
    return is_sparse(value) or _first_size(value) is not None


def _first_size(value: Any) -> int | None:
    """None for all but an array with `[i]` and a known `shape`."""
    shape: Any = getattr(value, "shape", None) if hasattr(type(value), "__getitem__") else None
    try:
        return int(shape[0]) if isinstance(shape[0], numbers.Integral) else None
    except (TypeError, LookupError):
        return None


def by_rows(source: Any, name: str) -> Any:
    """The source itself if its `len()` and `[i]` will do. Not for pandas."""
    if is_sparse(source):
        if source.ndim != 2:
            raise TypeError(f"{name} is sparse with {source.ndim} axes. Reshape it to two.")
        return Shaped(canonical(source))
    if hasattr(source, "__dask_graph__") and hasattr(source, "columns"):
        raise TypeError(f"{name} is a lazy frame, whose [i] is no row. Pass its compute().")
    if any(is_a(source, *kind) for kind in _WITH_ROWS) or is_arrow_column(source):
        return source
    if any(hasattr(type(source), protocol) for protocol in _TABLE_PROTOCOLS):
        table = _from_arrow(source, name)
        if _first_size(source) in (None, len(table)):  # An array may export a row for each value.
            return table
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


def check_first_dimension(dataset: Any, name: str) -> None:
    """The variables of an xarray `Dataset` may be equally long along different dimensions."""
    firsts = {key: variable.dims[0] for key, variable in dataset.items() if variable.dims}
    if len(set(firsts.values())) > 1:
        raise ValueError(
            f"The variables of {name} begin with different dimensions, {firsts}, so their rows "
            "don't belong together. Put that of the samples first, as with "
            ".transpose('time', ...), and leave out the variables that lack it."
        )


def check_names(names: list[Any], name: str) -> None:
    seen: set[Any] = set()
    for each in names:
        if each in seen:
            raise ValueError(
                f"{name} has several columns named {each!r}, and its rows are read as dicts. "
                "Rename or drop one."
            )
        seen.add(each)
