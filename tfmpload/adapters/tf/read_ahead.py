"""Notices when `num_workers=0` loads behind a `prefetch` while the trainer draws random numbers.

Both then use the process's global generators at once, and each takes draws of the other's.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator

from tfmpload.cursor.port import Delivery
from tfmpload.samples.draws import global_states
from tfmpload.system import effects

_PAUSES = 3
_PAUSE_SECONDS = 0.02, 1.0
_WATCHED_LOADS = 1000


class ReadAheadWatch:
    """Runs on the generator's thread. Without a `prefetch`, the main thread waits meanwhile."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._is_ahead = self._trainer_draws = False
        self._pauses_left, self._loads_left = _PAUSES, _WATCHED_LOADS

    def over(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        left_as, seconds = None, 0.0
        while self._loads_left > 0:
            self._loads_left -= 1
            if self._is_ahead and self._pauses_left and left_as is not None:
                # A draw shows only between two loads. If loading is the slower side there is
                # no time between them, and a pause as long as a load outlasts the trainer's step.
                self._pauses_left -= 1
                time.sleep(min(max(seconds, _PAUSE_SECONDS[0]), _PAUSE_SECONDS[1]))
            self._trainer_draws |= left_as is not None and left_as != global_states()
            began, was_running = time.monotonic(), _is_main_thread_running()
            if (delivery := next(deliveries, None)) is None:
                return
            self._is_ahead |= was_running or _is_main_thread_running()
            left_as, seconds = global_states(), time.monotonic() - began
            if self._is_ahead and self._trainer_draws:
                self._loads_left = 0
                self._say(
                    "With num_workers=0 behind a prefetch, load runs while the trainer does, and "
                    "both use this process's global random generators. So the draws of both depend "
                    "on timing, and a resume is not exact. Remove the prefetch, or use a worker."
                )
            yield delivery
            del delivery  # Its memory may be needed for the next one.
        yield from deliveries


def _is_main_thread_running() -> bool:
    """False while it is inside TensorFlow, or waits for another thread, as for a trainer."""
    with effects.garbage_collection_paused():  # One within this call can hang Python 3.11.
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
    module = "threading" if frame is None else str(frame.f_globals.get("__name__"))
    return not module.startswith(("tensorflow.", "threading"))
