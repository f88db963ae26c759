"""Holds a folder for one call of `fit`, and writes its checkpoints in the background."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tfmpload.keras.checkpoint import archive
from tfmpload.keras.checkpoint.archive import State
from tfmpload.keras.checkpoint.store import InUse, Store

_POLL_SECONDS = 0.2
_AWAITED_BYTES = 8 << 20  # A local file of this size costs a few milliseconds, and is safe at once.

_open: set[Saver] = set()


class Saver:
    """`fit`'s thread calls it. Another thread writes, one file at a time.

    Keras calls no callback when `fit` raises. So a third thread asks `is_needed` now and then,
    and gives the folder up.
    """

    def __init__(self, store: Store, is_needed: Callable[[], bool]) -> None:
        self._store, self._is_needed, self._pid = store, is_needed, os.getpid()
        for other in _open.copy():
            if other._pid == os.getpid() and not other._is_needed():
                other.close()
        store.folder.prepare()
        if not store.folder.lock():
            raise InUse(store.folder, "it holds the lock")
        self.latest: str | None = None  # The file that has the model as it was last saved.
        self._writer = ThreadPoolExecutor(1, "tfmpload-saver")
        self._flight: tuple[Future[str], int] | None = None  # With the step that it saves.
        self._closed, self._closing = threading.Event(), threading.Lock()
        _open.add(self)
        threading.Thread(target=self._watch, name="tfmpload-folder", daemon=True).start()

    def save(self, read: Callable[[], State]) -> None:
        """Waits for the previous save first, so that there is one copy of the model at most."""
        self.wait()
        encoded = archive.encode(state := read())
        self._flight = self._writer.submit(self._store.save, encoded), state["total_steps"]
        if encoded.nbytes <= _AWAITED_BYTES and not self._store.folder.is_remote:
            self.wait()

    def poll(self) -> None:
        """Reports on a save that has ended."""
        if self._flight is not None and self._flight[0].done():
            self.wait()

    def wait(self) -> None:
        if (flight := self._flight) is None:
            return
        error = flight[0].exception()
        self._flight, self.latest = None, None if error else flight[0].result()
        if isinstance(error, InUse):
            raise error
        if error is not None:
            warnings.warn(
                f"Could not save a checkpoint after step {flight[1]}: {error}. The earlier "
                f"ones in {self._store.folder} are whole, and the next save will try again.",
                stacklevel=2,
            )

    def close(self) -> None:
        """Lets a save that is in flight finish."""
        with self._closing:
            if not self._closed.is_set():
                self._writer.shutdown()
                self._store.folder.unlock()
                self._is_needed = lambda: False  # It may hold on to all of `fit`'s data.
                self._closed.set()
                _open.discard(self)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if not self._is_needed():
                self.close()
