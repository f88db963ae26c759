"""Checks for arguments, with errors that say what was expected and what came."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
import weakref
from typing import Any

import numpy as np

_in_use = weakref.WeakValueDictionary[int, Any]()


class Settled:
    """An object whose arguments count only as they were when it was made, or first used.

    An assignment to one of their names raises from then on.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name[:1] != "_" and _in_use.get(id(self)) is self and (remedy := self._remedy(name)):
            raise AttributeError(f"{type(self).__name__}.{name} can't be changed now. {remedy}")
        super().__setattr__(name, value)

    def _remedy(self, name: str) -> str | None:
        if name not in inspect.signature(type(self)).parameters:
            return None
        return "Make a new loader with the new value, and go on there with set_status()."


def settle(*values: Any) -> None:
    """A user's subclass is left alone: it may well read its own attributes."""
    for value in values:
        if isinstance(value, Settled) and type(value).__module__.startswith("tfmpload."):
            _in_use[id(value)] = value


def is_a(value: Any, module: str, kind: str) -> bool:
    """Without importing the library. A user's own module may have the same name."""
    found = getattr(sys.modules.get(module), kind, None)
    return isinstance(found, type) and isinstance(value, found)


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def optional_integer(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else integer(name, value, minimum)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def optional_seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds or None, not {value}.")
    return float(value)


def choice(name: str, value: Any, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value
