"""Lets Ctrl-C through while the main thread waits for a batch inside TensorFlow.

Python runs signal handlers only on the main thread, and only between bytecodes. But it writes
each signal's number to a wake-up descriptor at once, and another thread can listen there.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from tfmpload.executor.dispatcher import interrupt_waiting
from tfmpload.system import effects

_LOOK_SECONDS = 0.1
_LOOKS = 50


class _Watcher:
    def __init__(self) -> None:
        self.pid = os.getpid()
        effects.fill_standard_descriptors()
        self._heard, wakeup = socket.socketpair()  # Windows takes no pipe.
        self._heard.setblocking(True)
        wakeup.setblocking(False)
        self._wakeup = wakeup.detach()
        self._forward_to: tuple[int, int] | None = None  # A descriptor, and its file's inode.
        threading.Thread(target=self._listen, name="tfmpload-interrupt", daemon=True).start()

    def install(self) -> None:
        previous = effects.swap_wakeup_descriptor(self._wakeup)
        if previous != self._wakeup:  # An event loop may be listening too.
            self._forward_to = None
            with contextlib.suppress(OSError):
                self._forward_to = previous, os.fstat(previous).st_ino

    def uninstall(self) -> None:
        if (previous := effects.swap_wakeup_descriptor(-1)) != self._wakeup:
            effects.swap_wakeup_descriptor(previous)

    def _listen(self) -> None:
        while numbers := self._heard.recv(64):
            with contextlib.suppress(OSError):
                if self._forward_to and os.fstat(self._forward_to[0]).st_ino == self._forward_to[1]:
                    os.write(self._forward_to[0], numbers)
            presses = [_raises_at_once() for number in numbers if number == signal.SIGINT]
            if any(presses):
                _free_main_thread()


def _raises_at_once() -> bool:
    """`CheckpointCallback`'s handler lets the step finish the first time, and the user's may."""
    handler = signal.getsignal(signal.SIGINT)
    if holds := getattr(handler, "holds_ctrl_c", None):
        return not holds()
    return handler is signal.default_int_handler


def _free_main_thread() -> None:
    """Fails the waiting reads for as long as the main thread stays stuck where it was."""
    stuck_at = _main_thread_place()
    with _errors_named_like_the_interrupt():
        for _ in range(_LOOKS):
            time.sleep(_LOOK_SECONDS)
            if _main_thread_place() != stuck_at:
                return
            interrupt_waiting()


@contextlib.contextmanager
def _errors_named_like_the_interrupt() -> Iterator[None]:
    """The main thread's first bytecode, and so KeyboardInterrupt, comes in the failed read's
    exception's `__init__`. Before Python 3.12, pybind11 then raises a RuntimeError about a
    "MISMATCH" instead, unless the two classes have the same name.
    """
    classes = [tf.errors.UnknownError]
    classes += [c for c in Exception.__subclasses__() if c.__qualname__ == "_NotOkStatusException"]
    with contextlib.ExitStack() as stack:
        for each in classes if sys.version_info < (3, 12) else ():
            stack.enter_context(effects.attribute_replaced(each, "__name__", "KeyboardInterrupt"))
        yield


def _main_thread_place() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame, frame.f_lasti)


_watcher: _Watcher | None = None


def watch() -> None:
    """Only the main thread can set this up; on any other it does nothing."""
    global _watcher
    if threading.current_thread() is threading.main_thread():
        if _watcher is None:
            effects.at_fork(after_in_child=_in_forked_child)
        if _watcher is None or _watcher.pid != os.getpid():
            _watcher = _Watcher()
        _watcher.install()


def _in_forked_child() -> None:
    if _watcher is not None:  # The child's signals are not the parent's.
        with contextlib.suppress(ValueError, OSError):
            _watcher.uninstall()
