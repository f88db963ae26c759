"""The exceptions that tfmpload raises, and what keeps secrets out of their texts."""

from __future__ import annotations

import re
from typing import Any

# `pathlib` leaves one slash of the two. An unescaped password may hold any character.
_LOGIN = re.compile(
    r"""(?P<start>\w\w:/{1,2}) [^\s/:?\#\[]{0,256} :(?!:|\d+[/?\#'"]) [^\s@]{0,2048}
        (?:@[^\s/?'"]{0,256})? @
      | (?P<web>https?://) [^\s/?\#'"]{1,2048} @  # A token in the place of the user's name.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WORD = re.compile(r"""[^\s'"<>]+""")
_PARAMETER = re.compile(r"[?#][\w.%~\[\]-]+=")


def without_secrets(text: str) -> str:
    """Puts `***` in the place of the login and the query of each URL in `text`."""
    text = _LOGIN.sub(lambda found: f"{found['start'] or found['web']}***@", text)
    return _WORD.sub(_without_query, text) if "?" in text or "#" in text else text


def _without_query(found: re.Match[str]) -> str:
    word = found[0]
    body = word.rstrip(".,:;)]}")
    # HTTP libraries also quote a URL without its scheme and host, as in `/a.jpg?token=1`.
    starts = [each.start()] if (each := _PARAMETER.search(body)) else []
    if ":/" in body and (start := body.find("?", body.index(":/"), -1)) >= 0:
        starts.append(start)
    return f"{body[: min(starts) + 1]}***{word[len(body) :]}" if starts else word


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
