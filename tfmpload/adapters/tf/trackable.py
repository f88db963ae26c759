"""A loader's status as something that `tf.train.Checkpoint` can save."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfmpload.adapters.origin import routes
from tfmpload.cursor.passes import Consumer
from tfmpload.errors import StatusError
from tfmpload.loader import Loader, port_of


class LoaderState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """What `make_dataset` gives as `dataset.trackable`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._follower: Consumer | None = None

    def follow(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields one pass, and has the status count these batches instead of those read ahead.

        After a `break`, the loader goes on from the first batch that was not yielded.

        Args:
            batches: The dataset, mapped, prefetched, repeated or distributed. It must give one
                element for each of the loader's batches, in order.
        """
        for route in routes(batches):
            if route.loader is self._loader and route.obstacle:
                raise StatusError(
                    f"After {route.obstacle}, the elements are no longer the loader's batches, so "
                    "follow can't tell where to resume. Shuffle and batch with the arguments of "
                    "make_dataset, and filter its source."
                )
        self._leave(self._follower)  # An earlier pass may have been left, but not closed.
        cursor = port_of(self._loader).cursor
        follower = Consumer(repeats=True, taken=0, holder="tf.data", has_claim=True)
        follower.is_open = lambda: True
        cursor.open(follower)
        self._follower, own = follower, cursor.current
        try:
            for batch in batches:
                if not cursor.is_open(own):
                    return
                follower.count(1)
                yield batch
        finally:
            self._leave(follower)

    def serialize(self) -> str:
        return json.dumps(self._loader.get_status())

    def deserialize(self, string_value: str | bytes) -> None:
        try:
            status = json.loads(string_value)
        except ValueError:
            raise StatusError(
                f"The checkpoint has {string_value!r:.80} where a loader's status should be."
            ) from None
        self._loader.set_status(status)

    def _leave(self, follower: Consumer | None) -> None:
        if follower is not None and follower.has_claim:
            cursor = port_of(self._loader).cursor
            follower.has_claim, follower.is_open, place = False, lambda: False, cursor.place()
            if cursor.current.consumer is follower and cursor.current.read:
                cursor.seek(place)
