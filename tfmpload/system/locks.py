"""Locks that a Ctrl-C can't leave held.

In Python 3.14, KeyboardInterrupt can come after a `with` statement has taken a lock and before it
guards it. The main thread then keeps the lock, and any other thread that needs it hangs.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import weakref

# These hold none of the locks while they read a loader.
_CALLERS = ("tfmpload.adapters.", "tfmpload.loader", "tfmpload.calls.pool")

_locks: set[weakref.ref[threading.RLock]] = set()


def new_lock() -> threading.RLock:
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def release_leaked() -> None:
    """For a read that KeyboardInterrupt has ended. Within another read, it is left to that one."""
    for frame, _ in traceback.walk_stack(sys._getframe(1).f_back):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tfmpload.") and not module.startswith(_CALLERS):
            return
    for reference in _locks.copy():
        with contextlib.suppress(RuntimeError):  # This thread doesn't hold it, or no longer.
            while (lock := reference()) is not None:
                lock.release()
