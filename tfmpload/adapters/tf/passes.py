"""The iterator that TensorFlow's threads call, and a safe end to those calls at exit."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfmpload.adapters.tf import garbage
from tfmpload.errors import Error
from tfmpload.executor.dispatcher import stop_all
from tfmpload.system import effects

_QUIET_SECONDS = 0.25
_PATIENCE_SECONDS = 1.0


class _Activity:
    def __init__(self) -> None:
        self.calls: set[object] = set()
        self.latest = -_QUIET_SECONDS
        self.is_over = False

    def wait_for_quiet(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (now := time.monotonic()) < deadline:
            if not self.calls and now - self.latest > _QUIET_SECONDS:
                return
            time.sleep(0.01)


_activity = _Activity()


class GuardedIterator:
    """Once it has failed, it fails for good.

    A generator would end instead, and a `cache()` behind a `prefetch` would take that for the end
    of the epoch and keep the part as the whole.
    """

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start
        self._batches: Iterator[Any] | None = None
        self._failure: str | None = None

    def __iter__(self) -> GuardedIterator:
        return self

    def __next__(self) -> Any:
        _activity.calls.add(self)
        garbage.fetching_threads.add(threading.get_ident())
        try:
            if _activity.is_over:
                raise Error("The interpreter is exiting.")
            if self._failure is not None:
                raise Error(self._failure)
            self._batches = self._batches or self._start()
            return next(self._batches)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = self._failure or f"{type(error).__name__}: {error}"
            raise
        finally:
            _activity.latest = time.monotonic()
            _activity.calls.discard(self)


def _let_prefetching_end() -> None:
    # Python kills a thread that calls it during finalization, and TensorFlow then waits for that
    # thread for ever. So a prefetch buffer must fill up first: with batches, or else with errors.
    _activity.wait_for_quiet()
    _activity.is_over = True
    stop_all()
    _activity.wait_for_quiet()


effects.at_exit(_let_prefetching_end)
