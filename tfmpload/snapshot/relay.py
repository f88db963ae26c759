"""Hands the workers' log records and warnings to the script's handlers and filters."""

from __future__ import annotations

import functools
import logging
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from typing import Any

from tfmpload.script.notices import Notices
from tfmpload.snapshot import data_files
from tfmpload.snapshot.reporting import Dropped, Imported, Logged, Probed, Warned
from tfmpload.system.locks import new_lock

_MOST_BYTES = 16 << 20
_MOST_REMEMBERED = 10_000
_FIRST_PATIENCE_SECONDS = 0.5
_PATIENCE_SHARE = 0.02
_FLOOD = (
    "The workers log or warn more than can be passed on, and some of it is left out. "
    "Log less for each sample, or raise the logger's level."
)


class Relay:
    """The dispatcher adds reports, and a thread of the relay's own delivers them.

    So a slow handler holds up no loading. That thread lives only while there are reports.
    """

    def __init__(self, notices: Notices) -> None:
        self.checksums: dict[str, int] = {}  # Of the files that workers have read by themselves.
        self.edited: str | None = None  # One of which they have read different texts.
        self.files = data_files.FileWatch()
        self._notices = notices
        self._reports: deque[bytes] = deque()
        self._nbytes = 0
        self._has_dropped = False
        self._lock = new_lock()
        self._thread: threading.Thread | None = None
        self._shown: dict[Any, Any] = {}  # `warnings` notes here what it need not show again.
        self._digests: dict[int, bytes] = {}  # Of each probe.
        self._has_told_of_state = False
        self._began, self._waited = time.monotonic(), 0.0

    def forget_files(self, *, are_local: bool) -> None:
        """For new workers, which have read none yet."""
        self.checksums, self.edited = {}, None
        self.files = data_files.FileWatch(are_local=are_local)

    def add(self, reports: list[bytes]) -> None:
        with self._lock:
            for report in reports:
                if report.startswith(data_files.MARK):  # It must be known before the next result.
                    self.files.add(report)
                elif self._nbytes < _MOST_BYTES:
                    self._nbytes += len(report)
                    self._reports.append(report)
                else:
                    self._has_dropped = True
            if self._thread is None and self._reports:
                self._thread = threading.Thread(
                    target=self._run, name="tfmpload-relay", daemon=True
                )
                self._thread.start()

    def catch_up(self) -> None:
        """Lets a batch's messages come before the batch, if that takes little of the time."""
        if self._thread is not None:
            began = time.monotonic()
            patience = _FIRST_PATIENCE_SECONDS + _PATIENCE_SHARE * (began - self._began)
            self.flush(min(patience - self._waited, _FIRST_PATIENCE_SECONDS))
            self._waited += time.monotonic() - began

    def flush(self, seconds: float) -> None:
        with self._lock:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread() and seconds > 0:
            thread.join(seconds)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._reports:
                    self._thread = None
                    return
                self._nbytes -= len(report := self._reports.popleft())
            try:
                self._deliver(pickle.loads(report))
                if self._has_dropped:
                    self._notices.say(_FLOOD)
            except Exception:  # From a handler or a filter of the script's.
                traceback.print_exc()

    def _deliver(self, report: Logged | Warned | Probed | Imported | Dropped) -> None:
        if isinstance(report, Logged):
            self._log(report)
        elif isinstance(report, Warned):
            self._warn(report)
        elif isinstance(report, Probed):
            self._compare(report)
        elif isinstance(report, Imported):
            if self.checksums.setdefault(report.path, report.checksum) != report.checksum:
                self.edited = report.path
        else:
            self._has_dropped = True

    def _log(self, report: Logged) -> None:
        record = logging.makeLogRecord(report.record)
        logger = logging.getLogger(record.name)
        if record.name == "tfmpload" and record.levelno == logging.WARNING:
            self._notices.say(record.msg)
        elif logger.isEnabledFor(record.levelno) and (
            logger.hasHandlers() or not report.is_handled
        ):
            logger.handle(record)

    def _warn(self, report: Warned) -> None:
        text, categories, file, line, module = report
        found = (
            functools.reduce(
                lambda o, n: getattr(o, n, None), name.split("."), sys.modules.get(own)
            )
            for own, name in categories
        )
        category: Any = next(k for k in found if isinstance(k, type) and issubclass(k, Warning))
        if len(self._shown) > _MOST_REMEMBERED:
            self._shown.clear()
        try:
            warnings.warn_explicit(text, category, file, line, module or file, self._shown)
        except Warning:  # The worker had another filter, as during its imports.
            warnings.showwarning(text, category, file, line)

    def _compare(self, report: Probed) -> None:
        first = self._digests.setdefault(report.probe, report.digest)
        if first != report.digest and not self._has_told_of_state:
            self._has_told_of_state = True
            self._notices.say(
                f"As a check, {report.subject} was loaded again with the same draws, and came out "
                "different. The loading code has state that tfmpload doesn't control, such as the "
                "time, a server, or a generator inside a compiled library. So another run or a "
                "resume gives other bits. To avoid that, draw from tfmpload.rng()."
            )
