"""Digests of 64 bits, by which `check` finds equal samples. 0 stands for none."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tfmpload.samples.arrays import TEXT, Array
from tfmpload.samples.spec import Spec

_LARGEST_FILE = 16 << 20  # Of a larger one, `load` is likely to read only a part.
_LEAST_CONTENT = 64  # Bytes. Anything shorter may be an index or a name, with any meaning.
_DEEPEST = 4


@functools.lru_cache(maxsize=1024)
def digests_of_spec(spec: Spec) -> tuple[int, int]:
    """32 bits for its nesting, dtypes and ranks, and 32 for its shapes."""
    form = [(leaf.dtype.name, len(leaf.shape), int(leaf.origin)) for leaf in spec.leaves]
    texts = ascii((spec.names, form, getattr(spec.tree, "kind", None))), ascii(spec.shapes)
    return xxhash.xxh32_intdigest(texts[0].encode()), xxhash.xxh32_intdigest(texts[1].encode())


def digest_of_sample(spec: Spec, contents: list[Any]) -> int:
    """`contents` has `bytes_of` each leaf."""
    digest = digests_of_spec(spec)[1]
    for each in contents:
        digest = xxhash.xxh3_64_intdigest(each, digest)
    return digest or 1


def bytes_of(values: Array) -> Any:
    """For a flat array."""
    return ascii(values.tolist()).encode() if values.dtype == TEXT else values.view(np.uint8)


def digest_of_item(item: Any) -> int:
    """Of what a sample is made from, with each file's bytes in place of its name.

    There is none for an item that is only a number or a name, which each `load` may take otherwise.
    """
    parts: list[Any] = []
    try:
        has_content = _collect(item, parts, 0)
    except (OSError, TypeError, ValueError):
        return 0
    digests = np.array([xxhash.xxh3_64_intdigest(each) for each in parts], np.uint64)
    return (xxhash.xxh3_64_intdigest(digests.tobytes()) or 1) if has_content else 0


def _collect(value: Any, parts: list[Any], depth: int) -> bool:
    """Raises TypeError for what can't be compared."""
    if isinstance(value, (str, os.PathLike)) and os.path.isfile(value):
        parts.append(_of_file(os.fspath(value)))
        return True
    if isinstance(value, (Mapping, tuple, list)) and depth < _DEEPEST:
        members = value.values() if isinstance(value, Mapping) else value
        start, has_content = len(parts), [_collect(each, parts, depth + 1) for each in members]
        return any(has_content) or len(parts) - start >= _LEAST_CONTENT
    if isinstance(value, (str, os.PathLike, numbers.Number, type(None))):
        parts.append(ascii(str(value)).encode())
    elif isinstance(value, bytes):
        parts.append(value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        parts.append(bytes_of(np.ravel(value)))
    else:
        raise TypeError(type(value))
    return len(parts[-1]) >= _LEAST_CONTENT


def _of_file(path: str) -> bytes:
    if (status := os.stat(path)).st_size > _LARGEST_FILE:
        return os.fsencode(os.path.realpath(path))
    return _of_contents(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _of_contents(path: str, *version: int) -> bytes:
    return xxhash.xxh3_128_digest(Path(path).read_bytes())
