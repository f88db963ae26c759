"""Splits an endless source's lanes for more hosts, so that no item is lost or repeated.

Lane n of 8 has the places n, n + 8, n + 16 and so on. Of 16 lanes, n and n + 8 take turns in those.
"""

from __future__ import annotations

from typing import Any

from tfmpload.plans.streams.config import LanePlace
from tfmpload.plans.streams.stream import Stream


def heir_of(place: Any, lane: int, lanes: int, source: Any) -> Any:
    """The place of this one of so many lanes, from that of the lane which it was a part of."""
    if not isinstance(source, Stream):
        return place + (lane - place) % lanes
    part, share = place.offset[0], place.share
    if (first := part + (lane - part) % lanes) >= len(source.parts):
        return LanePlace(place.epoch + 1, (lane, 0, None))
    if share is not None and share.last[0] > part:  # How its items lie in the parts is not known.
        share = share._replace(size=0)
    if first == part:
        return place._replace(share=share)
    return LanePlace(
        place.epoch, (first, 0, None), share if share and first <= share.last[0] else None
    )
