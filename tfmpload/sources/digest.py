"""A digest of a source's file names in order, by which a status knows its source again.

Statuses store it, so it may never change.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfmpload.sources.columns import PandasObjects, columns_of, unwrapped

_NAMES = (str, os.PathLike)
_CHUNK = 1 << 16


def names_digest(source: Any, backslash: str = "/") -> str | None:
    """None for a source without strings or paths, or one whose items only `[i]` can tell.

    A backslash counts as a slash, as on Windows. In format 1 it counted as itself.
    """
    columns = columns_of(unwrapped(source))
    # Saved statuses hold digests that leave pandas columns out wherever another one has names.
    of_pandas = [np.asarray(column) for column in columns if type(column) is PandasObjects]
    return _digest(columns, backslash) or _digest(of_pandas, backslash)


def _digest(columns: list[Any], backslash: str) -> str | None:
    digest = hashlib.blake2b(digest_size=8)
    found = False
    for column in columns:
        for name_of in _name_fields(column):
            found = True
            # The folder that they share is left out, so that the data may move.
            chunks = functools.partial(_chunks, column, name_of, backslash)
            extremes = [pick(names) for names in chunks() for pick in (min, max)]
            start = os.path.commonprefix(extremes).rfind("/") + 1  # noqa: RUF071
            for names in chunks():
                text = "\0".join([name[start:] for name in names]) + "\0"
                digest.update(text.encode("utf-8", "surrogatepass"))
    return digest.hexdigest() if found else None


def _name_fields(column: Any) -> list[Callable[[Any], Any]]:
    is_text_array = type(column) is np.ndarray and column.ndim == 1 and column.dtype.kind in "OUT"
    if not isinstance(column, (list, tuple)) and not is_text_array:
        return []
    first = column[0]
    if isinstance(first, _NAMES):
        return [lambda item: item]
    if not isinstance(first, (tuple, list, dict)):
        return []
    keys = sorted(first, key=str) if isinstance(first, dict) else range(len(first))
    return [_field(key) for key in keys if isinstance(first[key], _NAMES)]


def _field(key: Any) -> Callable[[Any], Any]:
    def field(item: Any) -> Any:
        try:
            return item[key]
        except (LookupError, TypeError):
            return None

    return field


def _chunks(column: Any, name_of: Callable[[Any], Any], backslash: str) -> Iterator[list[str]]:
    for start in range(0, len(column), _CHUNK):
        names = map(name_of, column[start : start + _CHUNK])
        yield [
            os.fsdecode(name).replace("\\", backslash) if isinstance(name, _NAMES) else ""
            for name in names
        ]
