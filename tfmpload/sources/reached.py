"""Digests of the arrays and lists that the user's code reaches, such as the rows of a split.

Statuses store them, so they may never change.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfmpload.errors import without_secrets
from tfmpload.script import files
from tfmpload.script.walk import Reach, Visit
from tfmpload.sources.columns import columns_of, unwrapped
from tfmpload.sources.content import has_rows, rows_of, summary

_MOST = 32
_SHORTEST_DATA = 8  # Fewer floats are a setting, and so is such a tuple.
_SHORTEST_RECORDS = 32  # Fewer callable objects are the steps of a pipeline.


def reached_digests(parts: Mapping[str, Any]) -> dict[str, str]:
    """By a digest of each one's name and length, so that edited code is no other data."""
    columns = {id(column) for column in columns_of(unwrapped(parts.get("source")))}
    tables = [visit for visit in Reach(parts).visits if _is_the_users(visit)]
    found = {}
    for visit in tables:
        with contextlib.suppress(Exception):  # Loading will tell what is wrong with it.
            if id(visit.value) not in columns and (rows := _telling_rows(visit.value)):
                found[len(visit.value), visit.path] = rows
    return {_digest(key): _digest(found[key]) for key in sorted(found, reverse=True)[:_MOST]}


def _is_the_users(visit: Visit) -> bool:
    """Whether it is a table, and neither a row of one nor the inside of a library's object."""
    if not has_rows(visit.value) or isinstance(visit.value, np.memmap):
        return False
    for holder in visit.holders():
        module = type(holder).__module__
        is_library = not files.is_own(module) and not files.is_standard(module)
        if is_library and not module.startswith(("tfmpload.", "torch.utils.data")):
            return False
        if has_rows(holder) and len(holder) >= _SHORTEST_DATA:
            return False
    return True


def _telling_rows(table: Any) -> list[Any]:
    """None of a setting, and of a buffer or a cache that is still blank."""
    rows = list(rows_of(table))
    if len(table) < _SHORTEST_DATA:
        is_names = all(isinstance(row, (str, int, np.integer, np.str_)) for row in rows)
        if isinstance(table, tuple) or not is_names:
            return []
    if len(table) < _SHORTEST_RECORDS and any(map(callable, rows)):
        return []
    rows = [summary(without_secrets(row) if type(row) is str else row) for row in rows]
    return rows if any(row != rows[0] for row in rows) else []


def _digest(value: Any) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=4).hexdigest()
