"""Holds SIGTERM back until there is something whole to save."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tfmpload import effects


class HeldSigterm:
    """Only the main thread can catch a signal; on any other this holds nothing back.

    Keras calls no callback when `fit` raises, so the handler may outlive its purpose.
    `is_needed` tells from the main thread's stack whether it has.
    """

    def __init__(self, is_needed: Callable[[FrameType | None], bool]) -> None:
        self.has_come = False
        self._is_needed = is_needed
        self._previous: Any = None

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = effects.swap_sigterm_handler(self._note)

    def release(self) -> None:
        """A signal that has come now does what it would have done: by default, end the process."""
        if signal.getsignal(signal.SIGTERM) == self._note:
            effects.swap_sigterm_handler(self._previous)
        if not self.has_come:
            return
        self.has_come = False
        if callable(self._previous):
            self._previous(signal.SIGTERM, sys._getframe())
        elif self._previous == signal.SIG_DFL:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            effects.swap_sigterm_handler(signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
            sys.exit(128 + signal.SIGTERM)  # A container's first process survives its own signal.

    def let_through(self) -> None:
        """Releases a signal that has come, and holds the next if the process lives on."""
        if self.has_come:
            self.release()
            self.hold()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if not self._is_needed(frame):
            self.release()
