"""A loader's status as something that `tf.train.Checkpoint` can save."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfmpload.cursor import Bookmark
from tfmpload.errors import StatusError
from tfmpload.loader import Loader, port_of


class LoaderState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """What `make_dataset` gives as `dataset.trackable`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._followed: Bookmark | None = None

    def follow(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields one pass, and has checkpoints count these batches instead of those read ahead.

        After a `break`, the loader goes on from the first batch that was not yielded.

        Args:
            batches: The dataset, mapped, prefetched, repeated or distributed. It must give one
                element for each of the loader's batches, in order.
        """
        if (mark := self._bookmark()) is not None:  # An earlier pass was left, but not closed.
            mark.go_back()
        mark = self._followed = port_of(self._loader).bookmark()
        try:
            for batch in batches:
                if self._bookmark() is not mark:
                    return
                mark.advance(1)
                yield batch
        finally:
            if self._bookmark() is mark:
                self._followed = None
                mark.go_back()

    def serialize(self) -> str:
        mark = self._bookmark()
        return json.dumps(mark.status() if mark else self._loader.get_status())

    def deserialize(self, string_value: str | bytes) -> None:
        try:
            status = json.loads(string_value)
        except ValueError:
            raise StatusError(
                f"The checkpoint has {string_value!r:.80} where a loader's status should be."
            ) from None
        self._loader.set_status(status)

    def _bookmark(self) -> Bookmark | None:
        return self._followed if self._followed and self._followed.is_current else None
