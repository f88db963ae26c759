"""Tells whether two readings of a stream's part give the same items."""

from __future__ import annotations

import enum
import itertools
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script import files
from tfmpload.script.walk import LONG, attributes_of

_DEEPEST = 6

# An item's leaves by their paths: whether it is a measure, such as pixels, and its digest.
Leaves = dict[str, tuple[bool, int]]


class Likeness(enum.Enum):
    SAME = enum.auto()
    OTHER_BITS = enum.auto()  # The same items in the same order, with a fresh time or noise.
    OTHER_ITEMS = enum.auto()


def leaves_of(item: Any) -> Leaves:
    return {path: (is_measure, zlib.crc32(data)) for path, is_measure, data in _leaves(item, "", 0)}


def leaves_on_any_host(item: Any) -> Leaves:
    """Of an absolute path only the file's name counts, as each host may have its own copy."""
    return {
        path: (is_measure, zlib.crc32(data.rpartition(b"/")[2] if data[:2] == b"'/" else data))
        for path, is_measure, data in _leaves(item, "", 0)
    }


def digest_of(items: Iterable[Leaves]) -> int:
    return zlib.crc32(ascii([sorted(each.items()) for each in items]).encode())


def likeness(first: list[Leaves], second: list[Leaves]) -> Likeness:
    """Other bits are taken for that only if some leaf, such as a label, shows the same order."""
    if first == second:
        return Likeness.SAME
    if [set(each) for each in first] != [set(each) for each in second]:
        return Likeness.OTHER_ITEMS
    shows_order = False
    for path in set().union(*first):
        ones, others = ([each[path] for each in own if path in each] for own in (first, second))
        changed = [pair for pair in zip(ones, others, strict=True) if pair[0] != pair[1]]
        if any(not one[0] or other in ones for one, other in changed):
            return Likeness.OTHER_ITEMS
        shows_order |= not changed and len(set(ones)) > 1
    return Likeness.OTHER_BITS if shows_order else Likeness.OTHER_ITEMS


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, bool, bytes]]:
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu().double()
    if isinstance(value, (bytes, bytearray, memoryview)):
        yield path, False, bytes(value)
    elif isinstance(value, (str, numbers.Number)):
        yield path, isinstance(value, (float, np.floating)), ascii(str(value)).encode()
    elif is_a(value, "PIL.Image", "Image"):
        yield path, True, _pixels(value)
    elif hasattr(type(value), "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        yield path, array.size > 1 or array.dtype.kind == "f", array.tobytes()
    elif depth < _DEEPEST:
        for key, part in itertools.islice(_parts(value), LONG):
            yield from _leaves(part, f"{path}.{key}", depth + 1)


def _pixels(image: Any) -> bytes:
    try:
        return bytes(image.tobytes())
    except Exception:  # `load` will meet the damaged file too, and name it.
        return b""


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if hasattr(type(value), "__array__"):
        return enumerate(np.asarray(value).flat)
    if hasattr(type(value), "__fspath__"):
        return [("path", str(value))]
    return attributes_of(value) if files.is_own(type(value).__module__) else ()
