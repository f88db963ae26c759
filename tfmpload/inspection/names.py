"""How a report, a picture and a log call a sample, without running any code of the user's."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from tfmpload.executor.failure import short_repr
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.stream import Stream
from tfmpload.sources.columns import is_plain, unwrapped

_MOST_MEMBERS = 4


def item_at(source: Any, index: Any) -> tuple[Any, ...]:
    """`(item,)`, or nothing if that is not at hand. `index` is as `exclude` takes it."""
    if isinstance(source, Mix):
        return item_at(source.sources[index[0]], index[1])
    if not isinstance(source, Stream) and is_plain(source := unwrapped(source)):
        with contextlib.suppress(IndexError):
            return (source[index],)
    return ()


def about(source: Any, index: Any) -> str:
    """Its item, or the part of a stream that it is in. Empty if that says nothing new."""
    if isinstance(source, Mix):
        return about(source.sources[index[0]], index[1])
    if isinstance(source, Stream):
        part = about(source.parts, index[0])
        return f"in {part}" if part not in ("", "None") else ""
    text = "".join(map(_text, item_at(source, index)))
    return "" if text == str(index) else text


def _text(item: Any) -> str:
    """Columns give a tuple, often with a label as one of NumPy's scalars."""
    members = item[:_MOST_MEMBERS] if type(item) is tuple else [item]
    return ", ".join(short_repr(m.item() if isinstance(m, np.generic) else m) for m in members)


def name_of(source: Any, index: Any) -> str:
    return f"{index} ({text})" if (text := about(source, index)) else str(index)
