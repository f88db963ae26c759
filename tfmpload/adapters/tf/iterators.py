"""Tells a loader which tf.data iterator is about to read it, and counts what that hands on.

The generator alone sees neither a `repeat` nor a `prefetch` behind it, nor a loop that is left.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute.input_lib import DistributedDataset

from tfmpload.adapters.origin import origin, routes
from tfmpload.cursor.cursor import Cursor
from tfmpload.cursor.passes import Consumer
from tfmpload.loader import port_of
from tfmpload.system import effects


def watch() -> None:
    for kind in (tf.data.Dataset, DistributedDataset):
        effects.wrap(kind, "__iter__", _opened)


def _opened(original: Callable[[Any], Any], dataset: Any) -> Any:
    iterator, lagging = original(dataset), []
    is_eager = tf.executing_eagerly()
    can_count = is_eager and type(iterator) is OwnedIterator
    for route in routes(dataset):
        port_of(route.loader).follow_caller()
        consumer = Consumer(route.repeats, holder=route.holder)
        cursor = port_of(route.loader).cursor
        if can_count and (found := origin(dataset)) and found.repeats in (1, math.inf):
            consumer.restart = functools.partial(_restart, *map(weakref.ref, (cursor, iterator)))
        if cursor.open(consumer) and route.holder and is_eager:
            consumer.taken = 0 if can_count and not route.obstacle else None
            consumer.is_open = _while_alive(iterator)
            lagging.append(consumer)
    if lagging and can_count:
        iterator.__class__, iterator.consumers = _CountedIterator, lagging
    return iterator


def _restart(cursor: Callable[[], Cursor | None], reference: Callable[[], Any]) -> bool:
    """The user's iterator object stays, and goes on with the batch after the last that it gave."""
    if (iterator := reference()) is None or (own := cursor()) is None:
        return True

    def drain() -> None:
        with contextlib.suppress(tf.errors.OpError):
            while True:
                OwnedIterator._next_internal(iterator)

    if can_restart := tf.executing_eagerly() and hasattr(iterator, "_dataset"):
        own.restart(drain)
        iterator._create_iterator(iterator._dataset)
    return bool(can_restart)


def _while_alive(iterator: Any) -> Callable[[], bool]:
    reference = weakref.ref(iterator)
    return lambda: reference() is not None


class _CountedIterator(OwnedIterator):  # type: ignore[misc]
    """It loses count once a graph reads it."""

    consumers: list[Consumer]

    def _next_internal(self) -> Any:
        if not tf.executing_eagerly():
            self._lose_count()
        try:
            element = super()._next_internal()
        except tf.errors.OutOfRangeError:
            for consumer in self.consumers:
                consumer.is_open = lambda: False
            raise
        for consumer in self.consumers:
            consumer.count(1)
        return element

    def get_next_as_optional(self) -> Any:
        self._lose_count()
        return super().get_next_as_optional()

    @property
    def _type_spec(self) -> Any:
        """A `tf.function` asks for it when it gets the iterator as an argument."""
        self._lose_count()
        return super()._type_spec

    def _lose_count(self) -> None:
        for consumer in self.consumers:
            consumer.taken = None
