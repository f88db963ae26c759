"""Passes what a worker logs and warns of to the script, whose handlers and filters it is for."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfmpload.script.walk import ATOMS
from tfmpload.system import effects

_LONGEST_TEXT = 1 << 14
_BURST, _PER_SECOND = 10_000, 1_000  # Messages that may come at once, and in each second after.

ClassName = tuple[str, str]  # A module and a name in it.


class Logged(NamedTuple):
    record: dict[str, Any]
    is_handled: bool  # By a handler that only the worker has.


class Warned(NamedTuple):
    text: str
    categories: list[ClassName]  # Its class and the bases of that. The script may lack the first.
    file: str
    line: int
    module: str | None


class Dropped(NamedTuple):
    """The worker has begun to leave messages out."""


class Probed(NamedTuple):
    """See `chunks/probe.py`."""

    probe: int
    subject: str
    digest: bytes


class Imported(NamedTuple):
    """A file of the user's that the worker has read from disk, as the script has not sent it."""

    path: str
    checksum: int


class Rules(NamedTuple):
    """What the script has told `logging` and `warnings`."""

    levels: dict[str, int]
    disabled_up_to: int
    handlers: set[tuple[str, ...]]
    filters: list[tuple[Any, ...]]


def rules() -> Rules:
    named = logging.root.manager.loggerDict.copy().values()
    loggers = [logging.root, *(each for each in named if isinstance(each, logging.Logger))]
    return Rules(
        {each.name: each.level for each in loggers if each.level or each is logging.root},
        logging.root.manager.disable,
        {_describe(each, handler) for each in loggers for handler in each.handlers},
        [(action, text, _name(kind), *rest) for action, text, kind, *rest in warnings.filters],
    )


def _describe(logger: logging.Logger, handler: logging.Handler) -> tuple[str, ...]:
    return logger.name, type(handler).__name__, getattr(handler, "baseFilename", "")


def _name(kind: Any) -> Any:
    return (
        tuple(map(_name, kind)) if isinstance(kind, tuple) else (kind.__module__, kind.__qualname__)
    )


class _ByName(type):
    """A filter's category, which matches without an import of the module that defines it."""

    wanted: Any

    def __subclasscheck__(cls, other: type) -> bool:
        return any(name == cls.wanted or name in cls.wanted for name in map(_name, other.__mro__))


class _Reporter(threading.local):
    is_muted = False


class _Forwarder:
    """A worker has one. Any of its threads may call it."""

    def __init__(self) -> None:
        self.send: Callable[[bytes], None] = lambda _: None
        self.handlers: set[tuple[str, ...]] = set()
        self.pid = 0
        self.thread = _Reporter()
        self._allowance, self._time = float(_BURST), time.monotonic()
        self._has_dropped = False

    def call_handlers(self, original: Callable[..., None], start: Any, record: Any) -> None:
        if os.getpid() != self.pid:
            return original(start, record)
        if self.thread.is_muted:
            return None
        # A handler that the script has too, as a module has added it, gets the record only there.
        logger, is_handled = start, False
        while logger is not None:
            for handler in logger.handlers:
                is_own = _describe(logger, handler) not in self.handlers
                if is_own and not isinstance(handler, logging.NullHandler):
                    is_handled = True
                    if record.levelno >= handler.level:
                        handler.handle(record)
            logger = logger.parent if logger.propagate else None
        if self._is_allowed():
            self.send(pickle.dumps(Logged(_portable(record), is_handled)))

    def show_warning(self, message: Any, category: Any, file: str, line: int, *_: Any) -> None:
        if os.getpid() != self.pid:
            sys.stderr.write(warnings.formatwarning(message, category, file, line))
        elif not self.thread.is_muted and self._is_allowed():
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            scope = next((f.f_globals for f in frames if f.f_code.co_filename == file), {})
            text, categories = str(message)[:_LONGEST_TEXT], list(map(_name, category.__mro__))
            self.send(pickle.dumps(Warned(text, categories, file, line, scope.get("__name__"))))

    def _is_allowed(self) -> bool:
        before, self._time = self._time, time.monotonic()
        self._allowance = min(self._allowance + (self._time - before) * _PER_SECOND, _BURST)
        if self._allowance >= 1:
            self._allowance -= 1
            return True
        if not self._has_dropped:
            self._has_dropped = True
            self.send(pickle.dumps(Dropped()))
        return False


def _portable(record: logging.LogRecord) -> dict[str, Any]:
    """As text and numbers: the script may lack the classes of the arguments."""
    try:
        text = record.getMessage()
    except Exception as error:
        text = f"{record.msg} (its arguments don't fit: {error})"
    fields: dict[str, Any] = {**vars(record), "msg": text, "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)[-_LONGEST_TEXT:]
    for name, value in fields.items():
        if type(value) not in ATOMS or type(value) is str:
            is_number = isinstance(value, (np.bool_, np.integer, np.float32, np.float64))
            fields[name] = value.item() if is_number else str(value)[:_LONGEST_TEXT]
    return fields


_forwarder = _Forwarder()


def connect(send: Callable[[bytes], None]) -> None:
    """In a worker. From now on its messages go to `send`, each as a pickle."""
    _forwarder.send, _forwarder.pid = send, os.getpid()
    effects.wrap(logging.Logger, "callHandlers", _forwarder.call_handlers)
    warnings.showwarning = _forwarder.show_warning  # type: ignore[assignment]


def expect_handlers(given: Rules) -> None:
    """Before the user's modules are imported. Their `basicConfig` must not open the log anew."""
    _forwarder.handlers = given.handlers
    if any(name == "root" for name, *_ in given.handlers) and not logging.root.handlers:
        logging.root.addHandler(logging.NullHandler())


def follow(given: Rules) -> None:
    """After those imports, which may set levels and filters that the script has since changed."""
    for name, level in given.levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(given.disabled_up_to)
    warnings.resetwarnings()
    warnings.filters[:] = [  # type: ignore[index]
        (action, text, _ByName("Category", (Warning,), {"wanted": name}), *rest)
        for action, text, name, *rest in given.filters
    ]
    warnings.showwarning = _forwarder.show_warning  # type: ignore[assignment]


def mute(is_muted: bool) -> None:
    """Drops, or again passes on, what this thread logs and warns of."""
    _forwarder.thread.is_muted = is_muted


def send(report: Probed | Imported) -> None:
    if os.getpid() == _forwarder.pid:  # And not a child that the user's code has forked.
        _forwarder.send(pickle.dumps(report))
