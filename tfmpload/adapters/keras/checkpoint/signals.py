"""Holds SIGTERM and Ctrl-C back until there is something whole to save."""

from __future__ import annotations

import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from tfmpload.adapters.keras.checkpoint.saver import Saver
from tfmpload.script.notices import logger
from tfmpload.system import effects

_NOTICE_SECONDS = 1.0
_HELD = (signal.SIGTERM, signal.SIGINT)


class HeldSignals:
    """Only the main thread can catch a signal; on any other this holds nothing back.

    Keras calls no callback when `fit` raises, so the handler may outlive its purpose.
    `is_needed` tells from the main thread's stack whether it has.
    """

    def __init__(self, is_needed: Callable[[FrameType | None], bool], saver: Saver) -> None:
        self._is_needed, self._saver = is_needed, saver
        self._previous: dict[int, Any] = {}
        self._come: set[int] = set()
        self._pressed_at: float | None = None
        self._presses_heard = 0
        self._has_told = False

    @property
    def have_come(self) -> list[bool]:
        """For each kind of signal."""
        return [number in self._come for number in _HELD]

    def take_over(self, have_come: Iterable[bool]) -> None:
        """Those that any of the job's processes has got count as this one's own."""
        self._come.update(itertools.compress(_HELD, have_come))

    @property
    def ends_fit(self) -> bool:
        """Whether `release` is sure not to return."""
        is_fatal = self._previous.get(signal.SIGTERM) == signal.SIG_DFL
        return signal.SIGINT in self._come or (is_fatal and signal.SIGTERM in self._come)

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _HELD:
            if isinstance(other := signal.getsignal(number), HeldSignals) and other._saver.is_over:
                other._put_back()
            # A Ctrl-C that is ignored, or has a handler of the user's own, is left to the user.
            if number == signal.SIGTERM or signal.getsignal(number) is signal.default_int_handler:
                self._previous[number] = effects.swap_signal_handler(number, self)

    def release(self) -> None:
        """A signal that has come now does what it would have done."""
        self._put_back()
        come, self._come = self._come, set()
        if signal.SIGTERM in come and signal.SIGTERM in self._previous:
            _terminate(self._previous[signal.SIGTERM])
        if signal.SIGINT in come:
            raise KeyboardInterrupt

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and (number in self._come or self._presses_heard > 1):
            self._saver.is_abandoned = True
            self._come.add(number)
            self.release()
        self._come.add(number)
        if number == signal.SIGINT:
            self._pressed_at = self._pressed_at or time.monotonic()
        if not self._is_needed(frame):
            self.release()

    def holds_ctrl_c(self) -> bool:
        """For the thread that hears each Ctrl-C while the main one is inside TensorFlow."""
        self._presses_heard += 1
        self._pressed_at = self._pressed_at or time.monotonic()
        return self._presses_heard == 1 and not self._saver.is_over

    def poll(self) -> None:
        """On another thread, because the main one may be waiting for a step or a save."""
        pressed_at = self._pressed_at
        if pressed_at and time.monotonic() - pressed_at > _NOTICE_SECONDS and not self._has_told:
            self._has_told = True
            logger.warning("Stopping once this step is saved. Press Ctrl-C again to stop at once.")

    def _put_back(self) -> None:
        self._pressed_at = None
        for number, previous in self._previous.items():
            if signal.getsignal(number) is self:
                effects.swap_signal_handler(number, previous)


def _terminate(handler: Any) -> None:
    if callable(handler):
        handler(signal.SIGTERM, sys._getframe())
    elif handler == signal.SIG_DFL:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        effects.swap_signal_handler(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        sys.exit(128 + signal.SIGTERM)  # A container's first process survives its own signal.
