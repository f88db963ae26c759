"""`Stream`, and the sources that are taken as one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfmpload import checks
from tfmpload.checks import is_a
from tfmpload.errors import shown
from tfmpload.executor import functions
from tfmpload.plans.streams import hugging_face
from tfmpload.script import files
from tfmpload.sources.columns import as_source, is_sized

MOST_LANES = 4096


class Stream(checks.Settled):
    """A source of unknown length: the items that `read` gives for each of the parts.

    Args:
        parts: A sequence, such as of files, URLs or ids.
        read: Takes a part and returns an iterable of items, the same ones each time. It runs in
            the workers. May be `"file.py:name"`.
        interleave: With `shuffle`, the parts that are open at once. It is part of the order.
        window: With `shuffle`, the items that are held in memory and permuted together.
        endless: Go on through the epochs in one pass.
    """

    is_read_in_caller = False
    features: Any = None  # Those of a Hugging Face stream, if it knows them.
    iterable: Any = None  # The object that was given as the source, if it is read as one part.
    by_shard: Stream | None = None  # How a stored status may have counted that object's items.

    def __init__(
        self,
        parts: Sequence[Any],
        read: Callable[[Any], Iterable[Any]] | str,
        *,
        interleave: int = 8,
        window: int = 4096,
        endless: bool = False,
    ) -> None:
        if isinstance(parts, (str, bytes, os.PathLike, Mapping)) or not is_sized(parts):
            raise TypeError(
                f"parts must be a sequence, not the {type(parts).__name__} {shown(parts)}. "
                "Pass [path] for one file, or sorted(...) for several."
            )
        if not len(parts):
            raise ValueError("parts is empty. Check the path or the pattern that made it.")
        self.parts = as_source(list(parts) if isinstance(parts, (list, tuple)) else parts)
        self.read = functions.checked("read", read)
        if checks.integer("interleave", interleave, 1) > MOST_LANES:
            raise ValueError(f"interleave must be at most {MOST_LANES}, not {interleave}.")
        self.interleave, self.window = int(interleave), checks.integer("window", window, 1)
        self.endless = checks.flag("endless", endless)

    def __repr__(self) -> str:
        count = len(self.parts)
        return (
            f"<{'Endless stream' if self.endless else 'Stream'} of {count} part{'s' * (count > 1)}>"
        )

    def stated_length(self) -> int | None:
        """The `len` of the iterable that was given as the source, if it has one."""
        try:
            return len(self.iterable)
        except (TypeError, NotImplementedError):
            return None


def as_stream(source: Any) -> Stream | None:
    """None for a source that has `len()` and `[i]`, or is no source at all."""
    if isinstance(source, Stream):
        return source
    if hugging_face.is_dataset(source):
        return _from_hugging_face(source)
    if is_a(source, "tensorflow.python.types.data", "DatasetV2"):
        stream = Stream(range(1), functools.partial(_call, source.as_numpy_iterator))
        stream.is_read_in_caller = True
        return stream
    if inspect.isgenerator(source) or is_a(source, "tensorflow.data", "Iterator"):
        raise TypeError(
            "source is a generator object, which can't be started again for the next epoch or a "
            "resume. Pass its function: generate, not generate(). If that takes arguments, pass "
            "lambda: generate(...)."
        )
    if is_sized(source) or isinstance(source, (str, bytes, os.PathLike, np.ndarray)):
        return None
    if hasattr(type(source), "__iter__"):
        # The standard library's, such as a set, a file or a `map`, have no order or only one pass.
        if files.is_standard(type(source).__module__):
            return None
        stream = Stream(range(1), functools.partial(itself, source))
        stream.iterable = source
        return stream
    return _from_function(source) if callable(source) else None


def _from_function(function: Any) -> Stream:
    try:
        with contextlib.suppress(ValueError):  # It is built in, and has no signature.
            inspect.signature(function).bind()
    except TypeError as error:
        raise TypeError(
            f"A function as source takes no arguments, but this one is {error}. Pass "
            "lambda: function(...), or tfmpload.Stream(parts, function) to call it for each part."
        ) from None
    return Stream(range(1), functools.partial(_call, function))


def _from_hugging_face(dataset: Any) -> Stream:
    read = functools.partial(hugging_face.read_shard, dataset)
    whole, by_shard = Stream(range(1), functools.partial(itself, dataset)), None
    if hugging_face.is_row_by_row(dataset, allows_batches=True):
        by_shard = Stream(range(dataset.num_shards), read)
        by_shard.features = dataset.features
        if hugging_face.is_row_by_row(dataset) or dataset.num_shards == 1:
            return by_shard
        whole = Stream([None], read)
    whole.iterable, whole.by_shard, whole.features = dataset, by_shard, dataset.features
    return whole


def itself(iterable: Any, _: int) -> Any:
    """`opening.py` reads a copy of it."""
    return iterable


def _call(function: Any, _: int) -> Any:
    return function()
