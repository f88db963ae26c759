"""Keeps track of children that the user's code forks, which inherit more than is good for them."""

from __future__ import annotations

import functools
import os
import select
import threading
import weakref
from typing import Protocol

from tfmpload.system import effects
from tfmpload.system.locks import new_lock


class Inheritance(Protocol):
    def disown(self) -> None:
        """Runs in a forked child, to close what would keep the parent's workers alive."""


class ProcessLock:
    """Gives each process its own lock. An inherited one may be held by a thread that is gone."""

    def __init__(self) -> None:
        self._pid, self._lock = os.getpid(), new_lock()

    def __call__(self) -> threading.RLock:
        if self._pid != os.getpid():
            self._lock = new_lock()
            self._pid = os.getpid()
        return self._lock


lock = new_lock()  # No fork happens while this is held.
inheritances: weakref.WeakSet[Inheritance] = weakref.WeakSet()

_count = 0
_pipes: dict[int, int] = {}  # For each fork, a pipe that closes when the child ends or execs.
_childs_end: list[int] = []


def count() -> int:
    """How many forks there have been; also the number that the next one gets."""
    return _count


def is_held_here() -> bool:
    """Whether this thread holds `lock`."""
    return lock._is_owned()  # type: ignore[attr-defined, no-any-return]


def living() -> list[int]:
    """The numbers of the forks that may still be reading this process's shared memory."""
    with lock:
        poll = select.poll()
        for pipe in _pipes.values():
            poll.register(pipe, select.POLLIN)
        closed = {pipe for pipe, _ in poll.poll(0)}
        for number, pipe in list(_pipes.items()):
            if pipe in closed:
                os.close(_pipes.pop(number))
        return list(_pipes)


def _before() -> None:
    global _count
    lock.acquire()
    number, _count = _count, _count + 1
    if inheritances:
        living()
        _pipes[number], end = os.pipe()
        _childs_end.append(end)


def _in_parent() -> None:
    while _childs_end:
        os.close(_childs_end.pop())
    lock.release()


def _in_child() -> None:
    global lock
    lock = new_lock()
    _childs_end.clear()
    while _pipes:
        os.close(_pipes.popitem()[1])
    for inheritance in list(inheritances):
        inheritance.disown()
    inheritances.clear()


@functools.cache
def watch() -> None:
    effects.at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
