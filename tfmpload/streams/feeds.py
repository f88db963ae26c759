"""The items of a whole flow, one by one. Saved statuses depend on this order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any

from tfmpload.executor.buffer import Buffer
from tfmpload.executor.failure import Failure
from tfmpload.order.items import DATA
from tfmpload.order.permutation import derive_key
from tfmpload.order.shares import Shares
from tfmpload.order.sized import Order, SizedPlan
from tfmpload.streams.flow import Flow, Lanes, Later, Places, known, worked_out
from tfmpload.streams.stream import Stream
from tfmpload.streams.windows import Feed, StreamFeed

_INDICES_AT_ONCE = 1024


def feed_of(flow: Flow, start: Places, buffer: Buffer, is_fatal: Callable[[Failure], bool]) -> Feed:
    """Its places are `Places` for a `Mix`, and otherwise the `Lanes` of the one source."""
    feeds = [
        StreamFeed(flow, number, buffer, is_fatal).items(lanes)
        if isinstance(source, Stream)
        else _sized(flow, number, lanes)
        for number, (source, lanes) in enumerate(zip(flow.sources, start.sources, strict=True))
    ]
    return feeds[0] if flow.weights is None else _mixed(feeds, flow.weights, start)


def _sized(flow: Flow, number: int, start: Lanes) -> Feed:
    """Alone, a sized source has the order and the draws that it has without `Pack`."""
    source, lanes = flow.sources[number], flow.lanes(flow.sources[number])
    label = number if flow.is_mix else None
    seed = derive_key(flow.seed, "source", number) if flow.is_mix else flow.seed
    first_draw = seed >> 2 if flow.is_mix else 0
    plan = SizedPlan(Order(len(source), flow.batch_size, flow.sampler, seed))
    length, at = plan.epoch_length, functools.partial(_lanes_at, start, lanes)
    count = min(start.values())
    while True:
        epoch, offset = divmod(count, length)
        like = flow.random_epoch(epoch)
        indices = plan.indices(like, offset, min(offset + _INDICES_AT_ONCE, length)).tolist()
        for draw, index in enumerate(indices, first_draw + plan.draw_number(like, offset)):
            if count >= start.get(lane := count % lanes, count + 1):
                yield (draw, label, epoch, lane, None, index, None), (epoch, at, count)
            count += 1
        if count % length == 0:
            yield None, (epoch + 1, at, count)


def _lanes_at(start: Lanes, lanes: int, count: int) -> Lanes:
    return {lane: max(first, count + (lane - count) % lanes) for lane, first in start.items()}


def _mixed(feeds: list[Feed], weights: tuple[int, ...], start: Places) -> Feed:
    source_at, places = Shares(weights).source_at, [known(lanes) for lanes in start.sources]
    items: dict[int, Any] = {}
    try:
        for source in itertools.compress(range(len(feeds)), weights):
            items[source], places[source] = yield from _next_item(feeds[source])
        turn, epoch = start.turn, min(places[source][0] for source in items)
        while True:
            item, before = items[source := source_at(turn)], places[source]
            yield item, (epoch, _places_at, (turn, *places))
            turn += type(item[DATA]) is not Failure
            items[source], places[source] = yield from _next_item(feeds[source])
            if places[source][0] != before[0]:
                epoch = min(places[source][0] for source in items)
    finally:
        for feed in feeds:
            feed.close()


def _next_item(feed: Feed) -> Generator[Any, None, tuple[Any, Later]]:
    while type(entry := next(feed)) is not tuple or entry[0] is None:
        if type(entry) is not tuple:
            yield entry
    return entry


def _places_at(parts: tuple[Any, ...]) -> Places:
    return Places(tuple(map(worked_out, parts[1:])), parts[0])
