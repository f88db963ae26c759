"""What stands in a span in place of an index, where a stream, a `Mix` or `Pack` gives the rows.

It is a plain tuple, because a named one takes five times as long to pickle.
"""

from __future__ import annotations

from typing import Any

Item = tuple[Any, ...]

DRAW = 0  # Its number for random draws.
SOURCE = 1  # Its source's number in the `Mix`, or None.
EPOCH = 2  # How often that source had run out before.
LANE = 3
PART = 4  # The part's index. None in a sized source.
NUMBER = 5  # Its place in the part, or its index in the sized source.
DATA = 6  # Its pickle, or a `Failure`. None in a sized source.

OWN_EPOCH = -1  # The epoch of a span whose items each have their own, as an endless loader's do.


def index_of(item: Item) -> Any:
    """As `sample_info` and errors give it."""
    return item[NUMBER] if item[PART] is None else (item[PART], item[NUMBER])
