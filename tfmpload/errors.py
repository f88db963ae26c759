"""The exceptions that tfmpload raises, and what keeps secrets out of their texts."""

from __future__ import annotations

import logging
import re
import traceback
import urllib.parse
from collections.abc import Iterable
from typing import Any

_LOGIN = re.compile(
    r"""(?P<start>\w\w:/{1,2})              # pathlib leaves one slash of the two.
        [^\s/:?\#\[]{0,256} :(?!:|\d+[/?\#'"])  # A user's name, and then no port.
        (?: (?P<password>[^\s@]{0,2048} (?:@[^\s/?'"]{0,256})?) @
          | [^\s@'"]{1,256} (?=\.\.\.|…) )  # A library has shortened the URL.
      | (?P<web>https?://) (?P<token>[^\s/:?\#'"]{1,2048}) @  # In the place of a user's name.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WORD = re.compile(r"""[^\s'"<>]+""")
_PARAMETER = re.compile(r"[?#][\w.%~\[\]-]+=")
# A shorter value is more likely a setting, and may turn up in the text for another reason.
_SECRET_VALUE = re.compile(r"""[?&#][^\s=&?#]+=([^\s&'"]{8,})""")
_LONGEST_URL = 8192


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Puts `***` in the place of the login and the query of each URL in `text`.

    The secrets of the URLs in the `known` texts are also hidden where they stand alone.
    """
    text = _LOGIN.sub(lambda found: f"{found['start'] or found['web']}***@", text)
    if "?" in text or "#" in text:
        text = _WORD.sub(_without_query, text)
    secrets = {secret for each in known if ":/" in each for secret in _secrets_in(each)}
    for secret in sorted(filter(text.__contains__, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    return text


def shown(value: Any, most: int = 80) -> str:
    """For an error's text. The secrets go first, as a URL that is cut short can't be recognised."""
    return without_secrets(repr(value)[:_LONGEST_URL])[:most]


def safe_traceback(error: BaseException, known: Iterable[str] = ()) -> tuple[str, str, bool]:
    """The exception's own lines, its whole traceback, and whether those had a secret to hide.

    Libraries quote parts of a URL, as urllib does with "nonnumeric port: 'password@host'". So the
    URLs in the variables of the failed calls count as `known`.
    """
    variables = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
    values = (value for each in variables for value in list(each.values()))
    known = [*known, *(v for v in values if type(v) is str and len(v) < _LONGEST_URL)]
    described = traceback.TracebackException.from_exception(error)
    own, whole = "".join(described.format_exception_only()).strip(), "".join(described.format())
    hidden = without_secrets(whole, known)
    return without_secrets(own, known), hidden, hidden != whole


def safe_cause(error: BaseException) -> BaseException | None:
    """For `raise ... from`. Python prints a cause in full, so one with a secret is left out."""
    return None if safe_traceback(error)[2] else error


def _secrets_in(text: str) -> set[str]:
    logins = [found["password"] or found["token"] for found in _LOGIN.finditer(text)]
    found = set(filter(None, [*logins, *_SECRET_VALUE.findall(text)]))
    return found | set(map(urllib.parse.unquote, found))


def _without_query(found: re.Match[str]) -> str:
    word = found[0]
    body = word.rstrip(".,:;)]}")
    # HTTP libraries also quote a URL without its scheme and host, as in `/a.jpg?token=1`.
    starts = [each.start()] if (each := _PARAMETER.search(body)) else []
    if ":/" in body and (start := body.find("?", body.index(":/"), -1)) >= 0:
        starts.append(start)
    return f"{body[: min(starts) + 1]}***{word[len(body) :]}" if starts else word


def _hide_in_log(record: logging.LogRecord) -> bool:
    if (hidden := without_secrets(text := record.getMessage())) != text:
        record.msg, record.args = hidden, ()
    return True


logging.getLogger("tfmpload").addFilter(_hide_in_log)


class Error(Exception):
    """Base of tfmpload's own errors. Their texts show no URL's login or query."""

    def __init__(self, *texts: Any) -> None:
        super().__init__(*(without_secrets(t) if isinstance(t, str) else t for t in texts))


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
        self.traceback = without_secrets(traceback)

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
