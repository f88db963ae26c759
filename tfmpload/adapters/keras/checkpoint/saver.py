"""Holds a folder for one call of `fit`, and writes its checkpoints in the background."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future

from tfmpload.adapters.keras.checkpoint import together
from tfmpload.adapters.keras.checkpoint.archive import Encoded, FileKind, State
from tfmpload.adapters.keras.checkpoint.claim import Claim, InUse
from tfmpload.adapters.keras.checkpoint.finite import is_finite
from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.adapters.keras.checkpoint.store import Store
from tfmpload.adapters.keras.distributed.processes import Processes
from tfmpload.system import effects

_POLL_SECONDS = 0.2
_AWAITED_BYTES = 8 << 20  # A local file of this size costs a few milliseconds, and is safe at once.

_open: set[Saver] = set()


class Saver:
    """`fit`'s thread calls it. Another thread writes, one file at a time.

    Keras calls no callback when `fit` raises. So a third thread asks `is_needed` now and then,
    and gives the folder up. Until then, that thread calls `on_poll`.

    Without a store it only takes part in the saves, which another process writes.
    """

    def __init__(
        self, store: Store | None, is_needed: Callable[[], bool], processes: Processes
    ) -> None:
        self._processes = processes
        self._store, self._is_needed, self._pid = store, is_needed, os.getpid()
        for other in _open.copy():
            if other._pid == os.getpid() and other.is_over:
                other.close()
        self._release = _held(store.folder) if store else lambda: None
        self.latest: str | None = None  # The file that has the model as it was last saved.
        self.on_poll: Callable[[], None] | None = None
        self.on_close: Callable[[], None] | None = None
        self.is_abandoned = False  # Then the process may end in the middle of a save.
        self._flight: tuple[Future[str], int] | None = None  # With the step that it saves.
        self._closed, self._closing = threading.Event(), threading.RLock()
        _open.add(self)
        threading.Thread(target=self._watch, name="tfmpload-folder", daemon=True).start()

    @property
    def is_over(self) -> bool:
        return not self._is_needed()

    def save(self, read: Callable[[], State]) -> None:
        """Waits for the previous save first, so that there is one copy of the model at most."""
        self.wait()
        encoded = together.encode(state := read(), self._processes)
        if (store := self._store) is None:
            return
        future = Future[str]()
        threading.Thread(
            None, self._write, "tfmpload-saver", (future, store, state, encoded), daemon=True
        ).start()
        self._flight = future, state["total_steps"]
        if encoded.nbytes <= _AWAITED_BYTES and not store.folder.is_remote:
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
        if error is not None and self._store is not None:
            warnings.warn(
                f"Could not save a checkpoint after step {flight[1]}: {error}. The earlier "
                f"ones in {self._store.folder} are whole, and the next save will try again.",
                stacklevel=2,
            )

    def close(self) -> None:
        """Lets a save that is in flight finish."""
        with self._closing:
            if not self._closed.is_set():
                if flight := self._flight:
                    flight[0].exception()
                self._release()
                if self.on_close:
                    self.on_close()
                # They may hold on to all of `fit`'s data.
                self._is_needed, self.on_poll, self.on_close = lambda: False, None, None
                self._closed.set()
                _open.discard(self)

    def _write(self, future: Future[str], store: Store, state: State, encoded: Encoded) -> None:
        try:
            kind = FileKind.FINITE if is_finite(state) else FileKind.NOT_FINITE
            future.set_result(store.save(encoded, kind))
        except BaseException as error:
            future.set_exception(error)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self.is_over:
                self.close()
            elif on_poll := self.on_poll:
                on_poll()


def _held(folder: Folder) -> Callable[[], None]:
    """Keeps other jobs out, and returns what gives the folder up."""
    folder.prepare()
    try:
        is_free, has_locks = folder.lock(), True
    except OSError:
        is_free, has_locks = True, False
    if not is_free:
        raise InUse(folder, "it holds the lock")
    return folder.unlock if has_locks else Claim(folder).release


def _close_all() -> None:
    """A script that dies of an exception finishes its save, and leaves no claim behind."""
    for saver in _open.copy():
        if saver._pid == os.getpid():
            (saver._release if saver.is_abandoned else saver.close)()


effects.at_exit(_close_all)
