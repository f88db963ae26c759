"""Passes what a worker logs and warns of to the script, whose handlers and filters it is for."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from logging.handlers import QueueHandler
from typing import Any, NamedTuple

import numpy as np

from tfmpload.script.walk import ATOMS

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


class _ThreadState(threading.local):
    is_muted = False


class _Forwarder(QueueHandler):
    """The worker's one handler for all that goes to the script. Any thread may call it."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)  # It needs no queue.
        self.send: Callable[[bytes], None] = lambda _: None
        self.scripts_handlers: set[tuple[str, ...]] = set()
        self.pid = 0  # The worker's. A child that the user's code forks forwards nothing.
        self.thread = _ThreadState()
        self._allowance, self._time = float(_BURST), time.monotonic()
        self._has_dropped = False

    def route(self, record: logging.LogRecord) -> bool:
        """The last filter of each logger. It hands the record to the handlers itself.

        A module's import adds the same handlers here as in the script. Only the script's get it.
        """
        if os.getpid() != self.pid:
            return True
        if self.thread.is_muted:
            return False
        logger, is_handled = _logger_of(record), False
        while logger is not None:
            for handler in logger.handlers:
                is_own = _describe(logger, handler) not in self.scripts_handlers
                if is_own and not isinstance(handler, logging.NullHandler):
                    is_handled = True
                    if record.levelno >= handler.level:
                        handler.handle(record)
            logger = logger.parent if logger.propagate else None
        if self._is_allowed():
            self.send(pickle.dumps(Logged(vars(self.prepare(record)), is_handled)))
        return False

    def format(self, record: logging.LogRecord) -> str:
        try:
            return record.getMessage()
        except Exception as error:
            return f"{record.msg} (its arguments don't fit: {error})"

    def prepare(self, record: logging.LogRecord) -> Any:
        """A copy that holds only text and numbers, as the script may lack the worker's classes."""
        copy = super().prepare(record)
        copy.stack_info, copy.exc_text = record.stack_info, record.exc_text
        if record.exc_info:
            copy.exc_text = logging.Formatter().formatException(record.exc_info)[-_LONGEST_TEXT:]
        for name, value in vars(copy).items():
            if type(value) not in ATOMS or type(value) is str:
                is_number = isinstance(value, (np.bool_, np.integer, np.float32, np.float64))
                setattr(copy, name, value.item() if is_number else str(value)[:_LONGEST_TEXT])
        return copy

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


_forwarder = _Forwarder()


def _logger_of(record: logging.LogRecord) -> logging.Logger | None:
    found = logging.root.manager.loggerDict.get(record.name, logging.root)
    return found if isinstance(found, logging.Logger) and found.name == record.name else None


def _routed_record(factory: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Makes a record, and sees to it that its logger ends with the forwarder's filter.

    A handler on the root would disable `basicConfig`, and miss the loggers that don't propagate.
    """
    record, route = factory(*arguments, **options), _forwarder.route
    if (logger := _logger_of(record)) is not None and logger.filters[-1:] != [route]:
        logger.filters = [*(each for each in logger.filters if each != route), route]
    return record


def route_records() -> None:
    """Call it again after the user's imports and `setup`, which may have set another factory."""
    if getattr(factory := logging.getLogRecordFactory(), "func", None) is not _routed_record:
        logging.setLogRecordFactory(functools.partial(_routed_record, factory))


def connect(send: Callable[[bytes], None]) -> None:
    """In a worker. From now on its messages go to `send`, each as a pickle."""
    _forwarder.send, _forwarder.pid = send, os.getpid()
    route_records()
    warnings.showwarning = _forwarder.show_warning  # type: ignore[assignment]


def expect_handlers(given: Rules) -> None:
    """Before the user's modules are imported. Their `basicConfig` must not open the log anew."""
    _forwarder.scripts_handlers = given.handlers
    if any(name == "root" for name, *_ in given.handlers) and not logging.root.handlers:
        logging.root.addHandler(logging.NullHandler())


def follow(given: Rules) -> None:
    """After those imports, which may set levels and filters that the script has since changed."""
    for name, level in given.levels.items():
        if (logger := logging.getLogger(name)).level != level:  # A change writes to all loggers.
            logger.setLevel(level)
    if logging.root.manager.disable != given.disabled_up_to:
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
    send_bytes(pickle.dumps(report))


def send_bytes(report: bytes) -> None:
    if os.getpid() == _forwarder.pid:
        _forwarder.send(report)
