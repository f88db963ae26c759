"""A cheap digest of some of a source's rows, by which a status notices other data.

It calls no code of the user's. Statuses store it, so it may never change.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.sources.arrays import ArrowRows
from tfmpload.sources.columns import columns_of, unwrapped
from tfmpload.sources.pydataset import Batches

_ROWS = 32
_VALUES = 256  # Of one array.
_PARTS = 16  # Of one container.
_DEEPEST = 4
_LIBRARY_TABLES = (
    ("datasets", "Dataset"),
    ("pandas", "DataFrame"),
    ("pandas", "Series"),
    ("polars", "DataFrame"),
    ("h5py", "Dataset"),
    ("xarray", "DataArray"),
)


def content_digest(source: Any) -> str | None:
    """None for a source that shows no rows."""
    digest, is_empty = hashlib.blake2b(digest_size=8), True
    for column in columns_of(unwrapped(source)):
        with contextlib.suppress(Exception):  # Loading will tell what is wrong with it.
            for row in rows_of(column.sequence if isinstance(column, Batches) else column):
                is_empty = False
                digest.update(ascii(summary(row)).encode())
    return None if is_empty else digest.hexdigest()


def item_digest(item: Any) -> int:
    """The same for one item of a stream."""
    try:
        return zlib.crc32(ascii(summary(item)).encode())
    except Exception:  # Loading will tell what is wrong with it.
        return 0


def has_rows(value: Any) -> bool:
    """Whether it is a table, whose rows can be read without any code of the user's."""
    is_foreign = any(is_a(value, *kind) for kind in _LIBRARY_TABLES)
    return is_foreign or isinstance(value, ArrowRows) or _is_table(value)


def rows_of(column: Any, depth: int = 0) -> Iterator[Any]:
    if is_a(column, "datasets", "Dataset"):  # As Arrow has them: no image is decoded.
        table = column.with_format("arrow")[_places(len(column))]
        for name in sorted(table.column_names):
            yield from table[name].to_pylist()
    elif is_a(column, "pandas", "DataFrame") or is_a(column, "pandas", "Series"):
        yield from column.iloc[_places(len(column))].to_numpy().tolist()
    elif is_a(column, "polars", "DataFrame"):
        yield from column[_places(len(column))].rows()
    elif is_a(column, "h5py", "Dataset"):  # The start of a row, which may be a whole volume.
        corner = [slice(0, 4)] * (column.ndim - 1)
        yield from (column[(place, *corner)] for place in _places(len(column)))
    elif isinstance(column, ArrowRows):
        yield from map(column.plain_row, _places(len(column)))
    elif is_a(column, "xarray", "DataArray") and not depth:  # Single values, with their labels.
        import pyarrow

        for place in _places(column.size):
            at = tuple([each] for each in np.unravel_index(place, column.shape))
            yield from pyarrow.table(column[at]).to_pylist()
    elif _is_table(column):
        yield from (column[place] for place in _places(len(column)))
    elif depth < _DEEPEST:  # An object of the user's, or torch's `Subset`: the lists that it holds.
        for name, part in sorted(getattr(column, "__dict__", {}).items()):
            if not name.startswith("_") and hasattr(type(part), "__getitem__"):
                with contextlib.suppress(Exception):
                    yield from rows_of(part, depth + 1)


def _is_table(value: Any) -> bool:
    is_array = is_a(value, "torch", "Tensor") or is_a(
        value, "pandas.api.extensions", "ExtensionArray"
    )
    return is_array or isinstance(value, (list, tuple, range, np.ndarray))


def _places(length: int) -> list[int]:
    count = min(length, _ROWS)
    return [place * (length - 1) // max(count - 1, 1) for place in range(count)]


def summary(value: Any, depth: int = 0) -> Any:
    """Builtin values, whose text is the same in every process and version."""
    if isinstance(value, (str, os.PathLike)):  # Without the folder, so that the data may move.
        return str(value).replace("\\", "/").rpartition("/")[2][-_VALUES:]
    if isinstance(value, bytes):
        return len(value), value[-_VALUES:]
    if value is None or type(value) in (bool, int, float):
        return value
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu().numpy()
    if depth >= _DEEPEST:
        return None
    if isinstance(value, (np.ndarray, np.generic)):
        values = np.asarray(value).flat[
            : min(value.size, 1 << 16) : min(value.size, 1 << 16) // _VALUES + 1
        ]
        return [summary(each, depth + 1) for each in values.tolist()]
    if isinstance(value, dict):
        value = [value[key] for key in sorted(itertools.islice(value, _PARTS), key=str)]
    elif not isinstance(value, (list, tuple)):
        value = [part for name, part in getattr(value, "__dict__", {}).items() if name[:1] != "_"]
    return [summary(part, depth + 1) for part in value[:_PARTS]]
