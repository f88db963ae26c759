"""A loader's status as something that `tf.train.Checkpoint` can save."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfmpload.errors import StatusError
from tfmpload.loader import Loader
from tfmpload.status import Status


class Bookmark:
    """The position of a consumer that the loader's reader runs ahead of.

    It begins where the loader's next pass does.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.position = loader._progress.start
        self._generation = loader._progress.generation

    @property
    def is_current(self) -> bool:
        """False once anything has set the loader's position."""
        return self._generation == self.loader._progress.generation

    def advance(self, batches: int) -> None:
        self.position = self.loader._progress.plan.advance(self.position, batches)

    def status(self) -> Status:
        return self.loader._codec.encode(self.loader._progress.place(self.position))

    def go_back(self) -> None:
        """The loader's next pass will start here."""
        self.loader._seek(self.loader._progress.place(self.position))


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
        mark = self._followed = Bookmark(self._loader)
        try:
            for batch in batches:
                if self._bookmark() is not mark:
                    return
                mark.advance(1)
                yield batch
        finally:
            if self._bookmark() is mark:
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
