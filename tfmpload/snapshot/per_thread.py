"""Context variables and `threading.local` objects, which hold other values on each thread.

Every thread of a worker gets the values of the thread that begins the pass. What the loading code
only caches there, such as a connection, stays behind.
"""

from __future__ import annotations

import contextvars
import threading
from typing import Any

VALUE = "get()"  # The name that a context variable's value has among `entries`.

_given: dict[tuple[int, str], tuple[Any, Any]] = {}


def is_holder(value: Any) -> bool:
    return issubclass(type(value), (threading.local, contextvars.ContextVar))


def entries(holder: Any) -> dict[str, Any]:
    """What this thread has set in it."""
    if type(holder) is not contextvars.ContextVar:
        return dict(threading.local.__getattribute__(holder, "__dict__"))
    context = contextvars.copy_context()
    return {VALUE: context[holder]} if holder in context else {}


def set_here(holder: Any, name: str, value: Any) -> None:
    if type(holder) is contextvars.ContextVar:
        holder.set(value)
    else:
        threading.local.__setattr__(holder, name, value)


def share(holder: Any, names: list[str]) -> None:
    """In a worker. Threads that begin later get what this one has under these names."""
    for name, value in entries(holder).items():
        if name in names:
            _given[id(holder), name] = holder, value


def apply_to_thread() -> None:
    for (_, name), (holder, value) in list(_given.items()):
        set_here(holder, name, value)
