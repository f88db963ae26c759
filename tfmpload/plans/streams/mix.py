"""`Mix`: several sources in fixed shares."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from tfmpload import checks
from tfmpload.errors import shown
from tfmpload.plans.streams.stream import Stream, as_stream
from tfmpload.sources.columns import as_source
from tfmpload.sources.pydataset import is_sequence

_WHOLE = 2**52


class Mix(checks.Settled):
    """Takes turns between sized sources, streams or both.

    Each source goes through its own order, starts anew when it runs out, and carries on from one
    epoch to the next.

    Args:
        sources: A list of anything that a `Loader` takes as a source, but a `PyDataset`.
        weights: Each source's share of the items, in any unit. None gives them equal shares.
        length: The items in an epoch. None is the sum of the sources' lengths, or no end if one
            is a stream.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        weights: Sequence[float] | None = None,
        *,
        length: int | None = None,
    ) -> None:
        if not isinstance(sources, (list, tuple)) or not sources:
            raise TypeError(f"Mix takes a list of one or more sources, not {shown(sources)}.")
        self.sources = tuple(_member(number, each) for number, each in enumerate(sources))
        self.weights = _weights([1] * len(sources) if weights is None else weights, len(sources))
        self.length = checks.optional_integer("length", length, 1)
        if length is None and not any(isinstance(each, Stream) for each in self.sources):
            self.length = sum(map(len, self.sources))

    def __repr__(self) -> str:
        return f"<Mix of {len(self.sources)} source{'s' * (len(self.sources) > 1)}>"


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """In the same ratios, and small enough for JSON. A tiny one stays above 0."""
    scaled = [weight / max(weights) for weight in weights]
    return tuple(max(round(each / sum(scaled) * _WHOLE), int(each > 0)) for each in scaled)


def _member(number: int, source: Any) -> Any:
    if isinstance(source, Mix) or is_sequence(source):
        remedy = "List its sources here" if isinstance(source, Mix) else "Mix what it reads"
        raise TypeError(
            f"Source {number} is a {type(source).__name__}, which can't be mixed. {remedy}."
        )
    try:
        return as_stream(source) or as_source(source)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Source {number} of the Mix: {error}") from None


def _weights(given: Any, count: int) -> tuple[float, ...]:
    weights = list(given) if hasattr(given, "__iter__") and not isinstance(given, dict) else None
    if weights is None or not all(isinstance(each, numbers.Real) for each in weights):
        raise TypeError(f"weights must be a list of numbers, not {shown(given)}.")
    if len(weights) != count:
        raise ValueError(f"Mix has {count} sources, and {len(weights)} weights.")
    if not all(0 <= each < math.inf for each in weights) or not any(weights):
        raise ValueError(f"weights must be finite, not negative and not all 0: {shown(given)}.")
    return tuple(map(float, weights))
