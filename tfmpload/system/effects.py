"""Every change that tfmpload makes to the process that uses it.

Other modules decide when a change is needed, and make it through this one. docs/reference.md has
the same list for users. A worker is tfmpload's own process, and is not covered here.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfmpload.system.locks import new_lock

_exit_steps: list[Callable[[], None]] = []
_wrapped: dict[tuple[Any, str], object] = {}
_originals: dict[tuple[Any, str], object] = {}  # Of what is wrapped only for now.
_calls: set[object] = set()  # Of `with_temporary_wraps`, on any thread.
_wrapping = new_lock()


def at_exit(step: Callable[[], None]) -> None:
    """Adds a step to the one exit handler. The last one added runs first."""
    _exit_steps.append(step)


def exit_before_others() -> None:
    """Has the exit handler run before all that are registered so far, such as Ray's."""
    atexit.unregister(_run_exit_steps)
    atexit.register(_run_exit_steps)


@atexit.register
def _run_exit_steps() -> None:
    for step in reversed(_exit_steps):
        step()


def at_fork(**hooks: Callable[[], None]) -> None:
    """Takes the arguments of `os.register_at_fork`. The hooks can never be removed."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def around_garbage_collection(callback: Callable[[Any, dict[str, int]], None]) -> None:
    if callback not in gc.callbacks:
        gc.callbacks.append(callback)


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def fill_standard_descriptors() -> None:
    """Opens the null device on a closed stdin, stdout or stderr.

    Otherwise shared memory could get that number, and whatever is printed would land in a batch.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def swap_wakeup_descriptor(descriptor: int) -> int:
    """Has Python write the number of each signal there. Returns the previous descriptor."""
    return signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)


def swap_sigterm_handler(handler: Any) -> Any:
    """Returns the previous handler, or the default if that was not installed from Python."""
    return signal.signal(signal.SIGTERM, handler) or signal.SIG_DFL


def swap_signal_handler(number: int, handler: Any) -> Any:
    """Returns the previous handler, or the default if that was not installed from Python."""
    return signal.signal(number, handler) or signal.SIG_DFL


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> bool:
    """Has a library's function call `wrapper(original, ...)` from now on. False if it is gone."""
    if (original := getattr(owner, name, None)) is None:
        return False
    wrapped = _wrapping_of.__wrapped__(original, wrapper)
    if _wrapped.setdefault((owner, name), wrapped) is wrapped:
        setattr(owner, name, wrapped)
    return True


def wrap_for_now(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """As `wrap`, until no call of `with_temporary_wraps` is left. Outside one it does nothing."""
    with _wrapping:
        if _calls and (owner, name) not in _originals and hasattr(owner, name):
            _originals[owner, name] = original = getattr(owner, name)
            setattr(owner, name, _wrapping_of(original, wrapper))


def with_temporary_wraps(function: Callable[..., Any], *arguments: Any) -> None:
    call = object()
    try:
        _calls.add(call)
        function(*arguments)
    finally:
        _calls.discard(call)
        with _wrapping:
            for key, original in [] if _calls else list(_originals.items()):
                setattr(*key, original)
                del _originals[key]


@functools.lru_cache(maxsize=64)
def _wrapping_of(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return wrapped


def set_variable(name: str, value: str) -> None:
    os.environ[name] = value


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    # `mock.patch.dict` would empty the environment for a moment, under the other threads.
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def attribute_replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For a name in another library. One that doesn't exist raises AttributeError."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
