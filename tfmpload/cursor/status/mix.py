"""Fits a status to a `Mix` that has gained or lost sources since. The others go on where they were.

If the number of sources is the same, each must be what it was. So a source whose files have changed
is refused, and not taken for a new one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import types
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from tfmpload.cursor.exclusions import STATUS_KEY as EXCLUDED
from tfmpload.cursor.status.fields import Status
from tfmpload.errors import StatusError, without_secrets
from tfmpload.plans.streams.stream import Stream
from tfmpload.sources.content import summary

AT_START: Any = object()  # In place of a new source's lanes.
SAVED_AS = "saved_as"  # In a fitted status: each source's number in the saved one, or None.

_IDENTITY = ("parts", "length", "names", "interleave", "window")
_SOURCE_BITS = 56  # The rest of a key in `packed` is the source.
_DEEPEST = 4


def fitted(status: Status, own: Sequence[list[Status]]) -> Status:
    """`own` has for each source the entries that a status may have for it, but for the lanes."""
    saved = status["sources"]
    pairs = _pairs(saved, own)
    _check_lanes(saved, [each[0] for each in own], list(pairs))
    labels = [each.get("label", number) for number, each in enumerate(saved)]
    new_labels = itertools.count(max(labels) + 1)
    sources = [
        {**saved[pairs[number]], "label": labels[pairs[number]]}
        if number in pairs
        else {**entries[0], "lanes": AT_START, "label": next(new_labels)}
        for number, entries in enumerate(own)
    ]
    now = {before: number for number, before in pairs.items()}
    changes = {"sources": sources, SAVED_AS: list(map(pairs.get, range(len(own))))}
    if status["packed"]:
        changes["packed"] = " ".join(_renumbered(status["packed"].split(), now))
    if EXCLUDED in status:
        changes[EXCLUDED] = [
            [step, [[now[source], index] for source, index in indices if source in now]]
            for step, indices in status[EXCLUDED]
        ]
    if len(pairs) < len(saved) and "reached" in status:  # One digest covers all sources' splits.
        status = {**status, "reached": {k: v for k, v in status["reached"].items() if k != "split"}}
    return {**status, **changes}


def reader_digest(source: Any) -> int:
    """Tells apart sources that a status otherwise describes alike, such as generator functions."""
    described = _described(source.read if isinstance(source, Stream) else type(source), _DEEPEST)
    return zlib.crc32(ascii(described).encode())


def _pairs(saved: list[Status], own: Sequence[list[Status]]) -> dict[int, int]:
    """For each source that goes on, its number in the status."""

    pairs: dict[int, int] = {}
    for keys in [(*_IDENTITY, "content", "reader"), (*_IDENTITY, "content"), _IDENTITY]:
        alike = defaultdict[tuple[Any, ...], deque[int]](deque)
        for before in sorted(set(range(len(saved))) - set(pairs.values())):
            alike[tuple(map(saved[before].get, keys))].append(before)
        for number in sorted(set(range(len(own))) - set(pairs)):
            found = max((alike[tuple(map(entry.get, keys))] for entry in own[number]), key=len)
            # New sources are usually added at the end. If not, the items' digests will show it.
            if len(found) > 1 and len(own) < len(saved) and "reader" not in keys:
                raise StatusError(
                    f"The Mix has lost a source, and its source {number} may be any of the sources "
                    f"{list(found)} of the status. Put the lost one back, and give it the weight 0."
                )
            if found:
                pairs[number] = found.popleft()
    if len(pairs) < min(len(own), len(saved)):
        raise StatusError(
            f"The status was saved with another number of sources, {len(saved)}, and only "
            f"{len(pairs)} of those are among the Mix's {len(own)} as they were. At one resume, a "
            "Mix can gain sources or lose some, and the others must be unchanged."
        )
    return pairs


def _check_lanes(saved: list[Status], own: list[Status], kept: list[int]) -> None:
    """An endless `Mix` deals a sized source to as many lanes as its streams have in common."""
    before, now = (math.gcd(*(each.get("interleave", 0) for each in s)) for s in (saved, own))
    if before != now and any(own[number]["parts"] is None for number in kept):
        raise StatusError(
            "The Mix has a source with len(), and has gained or lost a stream whose interleave "
            "differs from the others'. Give a new stream the same interleave. In place of removing "
            "one, give it the weight 0."
        )


def _renumbered(words: list[str], now: dict[int, int]) -> Iterator[str]:
    for word in words:
        name, colon, count = word.partition(":")
        source, rest = divmod(int(name, 16), 1 << _SOURCE_BITS)
        if source in now:
            yield f"{now[source] << _SOURCE_BITS | rest:x}{colon}{count}"


def _described(value: Any, depth: int) -> Any:
    """A function's name, constants and bound values. It calls no code of the user's."""
    parts: list[Any] = []
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        parts = [value.__name__, *code.co_names, *code.co_consts, *(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    elif isinstance(value, (str, range)):
        return without_secrets(str(value))
    else:
        with contextlib.suppress(Exception):
            is_class = isinstance(value, type)
            return value.__name__ if is_class else (type(value).__name__, summary(value))
    return [_described(part, depth - 1) for part in parts] if depth else None
