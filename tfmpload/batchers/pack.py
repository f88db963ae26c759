"""`Pack`, and the worker's side of it: a sample as bytes, which the parent can cut and join."""

from __future__ import annotations

import functools
import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfmpload import checks
from tfmpload.executor.failure import Failure
from tfmpload.executor.functions import Function
from tfmpload.plans.streams.config import NOTHING
from tfmpload.samples.arrays import Array, Unfit, to_array
from tfmpload.samples.composites import as_dict

OWN_KEYS = ("segment_ids", "positions")

_REMEDY = "Pack takes a 1-D array of numbers, or a dict of such arrays of one length."
_EMPTY = "", b"", 0

# For each array: its key, its dtype, and whether it was a list of Python's numbers.
Fields = tuple[tuple[str, np.dtype[Any], bool], ...]


class Pack(checks.Settled):
    """A `collate` that joins samples into rows of `length`, as for a language model.

    A sample is a 1-D array, or a dict of such arrays of one length. A batch is a dict: the
    sample's keys, or `"tokens"`, and `"segment_ids"` and `"positions"`.

    Args:
        length: The places in a row.
        split: Continue a sample in the next row. If not, one that is too long is a bad sample.
        value: What to fill the unused places with, or a dict of that by key, with 0 for the rest.
    """

    def __init__(
        self, length: int, *, split: bool = True, value: float | Mapping[str, float] = 0
    ) -> None:
        self.length, self.split = checks.integer("length", length, 1), checks.flag("split", split)
        for each in value.values() if isinstance(value, Mapping) else [value]:
            if not isinstance(each, (numbers.Real, np.bool_)):
                raise TypeError(f"Pack's value must be a number, not {each!r:.80}.")
        self.value = value

    def __repr__(self) -> str:
        return f"Pack({self.length}, split={self.split}, value={self.value!r})"


def flat_sample(pack: Pack, load: Function | None, item: Any) -> tuple[str, bytes, int] | Failure:
    """The sample's `Fields` as text, its tokens as records of those, and their number."""
    if item is NOTHING:
        return _EMPTY
    sample = item if load is None else load(item)
    length = len(sample) if type(sample) is np.ndarray and sample.ndim == 1 else 0
    if length and (pack.split or length <= pack.length) and (text := _bare_text(sample.dtype)):
        return text, sample.tobytes(), length
    try:
        sample = as_dict(sample)
        return _flat(pack, sample if isinstance(sample, Mapping) else {"tokens": sample})
    except Unfit as unfit:
        return Failure(str(unfit)).about(item)


def unflattened(flat: tuple[str, bytes, int]) -> dict[str, Any] | None:
    """The sample that `flat_sample` has got, or None if it has no tokens."""
    text, data, length = flat
    if not length:
        return None
    values = np.frombuffer(data, record_of(fields := fields_of(text)))
    return {
        key: values[f"f{n}"].tolist() if is_python else values[f"f{n}"]
        for n, (key, _, is_python) in enumerate(fields)
    }


@functools.lru_cache(maxsize=64)
def fields_of(text: str) -> Fields:
    return tuple((key, np.dtype(dtype), is_python) for key, dtype, is_python in json.loads(text))


@functools.lru_cache(maxsize=64)
def record_of(fields: Fields) -> np.dtype[Any]:
    return np.dtype([(f"f{n}", dtype.newbyteorder("=")) for n, (_, dtype, _) in enumerate(fields)])


def records(fields: Fields, arrays: list[Array]) -> bytes:
    tokens = np.empty(len(arrays[0]), record_of(fields))
    for number, array in enumerate(arrays):
        tokens[f"f{number}"] = array
    return tokens.tobytes()


def _flat(pack: Pack, sample: Mapping[Any, Any]) -> tuple[str, bytes, int]:
    fields, arrays = [], []
    for key in sorted(sample, key=str):
        if not isinstance(key, str) or key in OWN_KEYS:
            raise Unfit(f"has the key {key!r}.\nPack takes strings, and adds {OWN_KEYS} itself.")
        arrays.append(array := to_array(value := sample[key], key))
        if array.ndim != 1 or array.dtype.kind not in "biuf":
            kind = "text" if array.dtype.hasobject else array.dtype
            raise Unfit(f"has {key} as {kind} of shape {array.shape}.\n{_REMEDY}")
        fields.append((key, array.dtype, isinstance(value, (list, tuple))))
    if len(lengths := set(map(len, arrays))) != 1:
        raise Unfit(f"has arrays of the lengths {sorted(lengths)}.\n{_REMEDY}")
    if (length := lengths.pop()) > pack.length and not pack.split:
        raise Unfit(
            f"has {length} tokens, and a row only {pack.length} places.\n"
            "Cut it in load(), or pass Pack(..., split=True)."
        )
    return (_text(own := tuple(fields)), records(own, arrays), length) if length else _EMPTY


@functools.lru_cache(maxsize=64)
def _bare_text(dtype: np.dtype[Any]) -> str | None:
    return _text((("tokens", dtype, False),)) if dtype.kind in "biuf" and dtype.isnative else None


@functools.lru_cache(maxsize=64)
def _text(fields: Fields) -> str:
    return json.dumps([(key, dtype.name, is_python) for key, dtype, is_python in fields])
