"""Carries the values in the user's modules and classes to a worker, which imports them afresh.

Each value travels on its own, so one that can't be pickled holds up no other. A worker keeps what
its own import has made wherever that is the same.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import importlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from tfmpload.script import files
from tfmpload.script.importing import own_modules
from tfmpload.script.notices import Notices
from tfmpload.script.walk import ATOMS, Reach, codes_in, operands

_MOST_PLAIN_PARTS = 2000
_MOST_PLAIN_BYTES = 1 << 20
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_MISSING: Any = object()
_ACCELERATOR = re.compile(r"(cuda|mps|xpu|/?(device:)?gpu)(:\d+)?", re.IGNORECASE)
_ADDRESSES = range(0x5500 << 32, 0x8000 << 32)  # Where x86-64 has its heap and its libraries.
_ABOUT_THE_PROCESS = re.compile("(^|_)(pid|fd|fileno)(_|$)", re.IGNORECASE)
_ABOUT_ACCELERATORS = re.compile("cuda|gpu", re.IGNORECASE)


class Address(NamedTuple):
    """Where a value lies: in a module, or in a class or function of that."""

    module: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join([self.module, *self.names])

    def owner(self) -> Any:
        owner: Any = sys.modules[self.module]
        for name in self.names[:-1]:
            owner = files.namespace(owner).get(name)
        return owner

    def get(self) -> Any:
        if self.names[-1] in _DEFAULTS:
            return getattr(self.owner(), self.names[-1], _MISSING)
        return files.namespace(self.owner()).get(self.names[-1], _MISSING)


class Setting(NamedTuple):
    address: Address
    value: Any
    is_named: bool  # By code that the workers run.


class Shipped(NamedTuple):
    """A value that is no atom. `open` is None if it could not be pickled."""

    kind: str
    open: Callable[[], Any] | None
    is_large: bool = False


class Link(NamedTuple):
    """Stands in a pickle for a module's value, so that it stays one object in the worker."""

    address: Address

    def __reduce__(self) -> Any:
        return _linked, (self.address,)


def settings_of(reach: Reach) -> Iterator[Setting]:
    """The values that the code names. Small data travels in any case, as for `getattr`."""
    for name, module in own_modules().items():
        if files.namespace(module).get("__name__") != name:  # Another name for a module.
            continue
        for address, value in _members(Address(name, ()), module):
            last = address.names[-2 if address.names[-1] in _DEFAULTS else -1]
            is_named = name in reach.modules and (last in reach.names or last == "__init__")
            if (is_named or _is_plain(value)) and not is_of_this_process(last, value):
                yield Setting(address, value, is_named)


def _members(place: Address, owner: Any) -> Iterator[tuple[Address, Any]]:
    for name, value in list(files.namespace(owner).items()):
        address, kind = Address(place.module, (*place.names, name)), type(value)
        inner = value.__func__ if kind in (staticmethod, classmethod) else value
        if issubclass(kind, types.ModuleType) or not isinstance(name, str):
            continue
        if _is_defined_at(inner, address):
            if issubclass(kind, type) and not issubclass(value, enum.Enum):
                yield from _members(address, value)
            elif kind is types.FunctionType:
                for part in _DEFAULTS:
                    if not _has_only_atoms(defaults := getattr(value, part)):
                        yield Address(place.module, (*address.names, part)), defaults
        elif not name.startswith(("__", "_abc_")):
            is_descriptor = place.names and hasattr(kind, "__get__") and not callable(value)
            if not is_descriptor:
                yield address, value


def _is_defined_at(value: Any, address: Address) -> bool:
    """Also true of what a decorator has made of it."""
    if type(value) is types.FunctionType or issubclass(type(value), type):
        module, name = value.__module__, value.__qualname__
    else:
        module, name = map(files.namespace(value).get, ("__module__", "__qualname__"))
    return (module, name) == (address.module, ".".join(address.names))


def _has_only_atoms(values: Any) -> bool:
    return ATOMS.issuperset(map(type, values.values() if type(values) is dict else values or ()))


def _is_plain(value: Any) -> bool:
    parts = [value]
    for part in parts:
        kind = type(part)
        if kind in ATOMS or issubclass(kind, (enum.Enum, PurePath, np.generic, np.dtype, range)):
            continue
        if kind is np.ndarray and not part.dtype.hasobject and part.nbytes <= _MOST_PLAIN_BYTES:
            continue
        if kind in (types.SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind):
            part = files.namespace(part)
        elif not issubclass(kind, (list, tuple, set, frozenset, dict)):
            return False
        if len(parts) + len(part) > _MOST_PLAIN_PARTS:
            return False
        parts += [*part, *dict.values(part)] if isinstance(part, dict) else part
    return True


def is_of_this_process(name: str, value: Any) -> bool:
    """A worker has its own id, descriptors and addresses, and no GPU."""
    kind = type(value)
    if kind is str or (kind.__module__, kind.__name__) == ("torch", "device"):
        return bool(_ACCELERATOR.fullmatch(str(value)))
    if kind is int and (value in _ADDRESSES or _ABOUT_THE_PROCESS.search(name)):
        return True
    return kind in (bool, int) and bool(_ABOUT_ACCELERATORS.search(name))


def is_done_flag(address: Address, value: Any) -> bool:
    """Whether it says that something has been set up, which a worker has yet to do for itself."""
    is_flag = value is True or (type(value) is int and address.names[-1].startswith("_"))
    return is_flag and is_lazy(address)


def is_lazy(address: Address) -> bool:
    """Whether a function both looks at the name and assigns it, as in `if _x is None: _x = ...`."""
    name, place = address.names[-1], "ATTR" if len(address.names) > 1 else "GLOBAL"
    for member in list(files.namespace(address.owner()).values()):
        function = member.__func__ if type(member) in (staticmethod, classmethod) else member
        for code in codes_in(function.__code__) if type(function) is types.FunctionType else ():
            steps = (f"LOAD_{place}", f"STORE_{place}") if name in code.co_names else ()
            if steps and all(name in operands(code, step) for step in steps):
                return True
    return False


class Values:
    """In a worker, the values that still wait for their module to be imported.

    `is_same` tells whether two values that are no atoms pickle alike.
    """

    current: Values

    def __init__(self, shipped: dict[Address, Any], is_same: Callable[[Any, Any], bool]) -> None:
        self._waiting: dict[str, dict[Address, Any]] = {}
        for address, value in shipped.items():
            self._waiting.setdefault(address.module, {})[address] = value
        self._is_same, self._notices = is_same, Notices()
        self._lost: list[tuple[Address, str]] = []
        self._is_set_up = False
        Values.current = self

    def apply(self) -> None:
        """A value may import further modules as it is unpickled."""
        while names := [name for name in list(self._waiting) if name in sys.modules]:
            for name in names:
                for address in list(self._waiting.get(name, ())):
                    self.apply_one(address)
                self._waiting.pop(name, None)
        if self._is_set_up:
            self.report_lost()

    def apply_one(self, address: Address) -> None:
        value = self._waiting.get(address.module, {}).pop(address, _MISSING)
        if value is _MISSING or address.owner() is None:
            return
        own = address.get()
        if type(value) is not Shipped:
            if type(own) is not type(value) or (own != value and not is_done_flag(address, value)):
                self._set(address, value)
            return
        try:
            opened = _MISSING if value.open is None else value.open()
        except Exception:
            opened = _MISSING
        if opened is _MISSING:
            self._lost.append((address, value.kind))
        elif value.is_large or own is _MISSING or not self._is_same(own, opened):
            self._set(address, opened)

    def report_lost(self) -> None:
        """Call it after `setup`, which may have made the values that could not travel."""
        self._is_set_up, lost, self._lost = True, self._lost, []
        for address, kind in lost:
            if type(address.get()).__qualname__ != kind and not is_lazy(address):
                self._notices.say(
                    f"{address} is a {kind} in the script, which can't be sent to the workers. "
                    "They have what its module's import gives. If load needs it, set it in setup()."
                )

    def _set(self, address: Address, value: Any) -> None:
        try:
            setattr(address.owner(), address.names[-1], value)
        except (AttributeError, TypeError):
            self._lost.append((address, type(value).__qualname__))


def _linked(address: Address) -> Any:
    module = importlib.import_module(address.module)
    if not address.names:
        return vars(module)
    Values.current.apply_one(address)
    return functools.reduce(getattr, address.names, module)
