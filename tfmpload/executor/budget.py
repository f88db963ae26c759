"""The memory that tfmpload takes. All loaders and pools of a process share one budget."""

from __future__ import annotations

import os
import weakref
from typing import Protocol

from tfmpload.executor import resources
from tfmpload.executor.environment import MALLOC_KEEPS_BYTES

# For batches beyond those that keep the workers busy, and as much again for freed slots.
_SURPLUS_BYTES = 512 << 20
_MOST_SURPLUS_BYTES = 256 << 20  # For one buffer.
_MOST_GROWTH = 1 << 30


class Member(Protocol):
    def shrink(self) -> None:
        """Gives back what it holds beyond its share. Called on any thread."""


class _Budget:
    """Members join and leave on any thread, so each step is one operation on the dict."""

    def __init__(self) -> None:
        self.members: dict[int, weakref.ref[Member]] = {}
        self.nbytes = 0
        self.pid = os.getpid()


_budget = _Budget()


def join(member: Member) -> None:
    global _budget
    if _budget.pid != os.getpid():
        _budget = _Budget()
    others = _budget.members.copy()
    _budget.members[id(member)] = weakref.ref(member)
    _budget.nbytes = resources.available_memory() // 4
    for reference in others.values():
        if (other := reference()) is not None:
            other.shrink()


def leave(member: Member) -> None:
    _budget.members.pop(id(member), None)


def buffer_bytes() -> int:
    """The most that one buffer holds, whatever its `capacity`."""
    return _budget.nbytes // max(len(_budget.members), 1)


def surplus_bytes() -> int:
    """What one buffer may spend on loading further ahead than it needs to."""
    share = _SURPLUS_BYTES // max(len(_budget.members), 1)
    return min(share, _MOST_SURPLUS_BYTES, buffer_bytes())


def growth_limit(memory: int, workers: int) -> int:
    """How much a worker may grow: 1 GiB, or less where all together would take over a quarter.

    Memory that malloc has been told to keep is no leak, so the limit stays well above that.
    """
    setting = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    kept = int(setting) if setting.isdecimal() else MALLOC_KEEPS_BYTES
    return max(min(_MOST_GROWTH, memory // (4 * workers)), kept + MALLOC_KEEPS_BYTES // 2)
