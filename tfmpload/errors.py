"""The exceptions that tfmpload raises."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """Base of tfmpload's own errors."""


class SampleError(Error):
    """A sample could not be loaded, or doesn't fit the others.

    Attributes:
        index: Its index in the source; a list of them if a whole batch failed at once.
        item: `source[index]`, or None where that can't be had safely.
        epoch: The epoch in which it failed.
        traceback: The worker's traceback or stack, as text.
    """

    def __init__(
        self,
        message: str,
        index: Any = None,
        item: Any = None,
        epoch: int | None = None,
        traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.index = index
        self.item = item
        self.epoch = epoch
        self.traceback = traceback

    def with_note(self, note: str) -> SampleError:
        """A copy whose message also says why it is raised after all."""
        message = f"{self.args[0]}\n{note}"
        return type(self)(message, self.index, self.item, self.epoch, self.traceback)

    def __str__(self) -> str:
        # tf.data keeps only an exception's text, so the traceback has to be part of it.
        return f"{self.args[0]}\n\n{self.traceback}".rstrip()


class SampleTimeout(SampleError):
    """A sample took longer than `timeout`, twice."""


class WorkerError(Error):
    """The workers could not start."""


class StatusError(Error):
    """A status or checkpoint doesn't fit this loader."""
