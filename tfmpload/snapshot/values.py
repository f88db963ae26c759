"""The values in the user's modules and classes, and the form in which they travel.

A worker imports those modules afresh, and then gets each value on its own: see `settling.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import io
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script import files
from tfmpload.script.walk import ATOMS, LONG, attributes_of, dispatcher_in, function_in
from tfmpload.snapshot import per_thread


class _Missing(enum.Enum):
    MISSING = 0


MISSING: Any = _Missing.MISSING  # It is the same object in a worker.

_MOST_PLAIN_PARTS = 2000
_MOST_PLAIN_BYTES = 1 << 20
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_REGISTER = "register("
_RECORDS = (types.SimpleNamespace, argparse.Namespace)


class Address(NamedTuple):
    """Where a value lies: in a module, or in a class, function, object or container of that."""

    module: str
    names: tuple[Any, ...]

    def __str__(self) -> str:
        return ".".join([self.module, *map(str, self.names)])

    def inner(self, name: Any) -> Address:
        return Address(self.module, (*self.names, name))

    def with_outer_ones(self) -> list[Address]:
        return [Address(self.module, self.names[: n + 1]) for n in range(len(self.names))]

    def variable(self) -> Address:
        """For an entry of a container, the variable or attribute that holds that."""
        is_entry = type(self.owner()) in (dict, list, tuple)
        return Address(self.module, self.names[:-1]).variable() if is_entry else self

    def owner(self) -> Any:
        owner: Any = sys.modules.get(self.module)
        for name in self.names[:-1]:
            owner = _entries(owner).get(name)
        return owner

    def get(self) -> Any:
        if self.names[-1] in _DEFAULTS:
            return getattr(self.owner(), self.names[-1], MISSING)
        return _entries(self.owner()).get(self.names[-1], MISSING)


def _entries(owner: Any) -> Mapping[Any, Any]:
    if type(owner) in (list, tuple):
        return dict(enumerate(owner))
    if type(owner) is dict:
        return owner
    if per_thread.is_holder(owner):
        return per_thread.entries(owner)
    if dispatcher_in(owner):
        return {**files.namespace(owner), **_registrations(owner)}
    has_slots = hasattr(type(owner), "__slots__")
    return dict(attributes_of(owner)) if has_slots else files.namespace(owner)


class Registration(NamedTuple):
    """One of a `singledispatch` function's implementations."""

    kind: type
    function: Any

    def origin(self) -> str:
        """Where a module defines the function. Empty for a closure, and for the script's own."""
        function = self.function
        if type(function) is not types.FunctionType or function.__module__ == "__main__":
            return ""
        place = f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}"
        return "" if "<locals>" in place else place


def _registrations(member: Any) -> dict[str, Registration]:
    pairs = list(dispatcher.registry.items()) if (dispatcher := dispatcher_in(member)) else []
    return {f"{_REGISTER}{k.__module__}.{k.__qualname__})": Registration(k, f) for k, f in pairs}


class Setting(NamedTuple):
    address: Address
    value: Any  # On its way to a worker, an atom, a `Shipped` or `MISSING`.
    role: str = ""  # See `roles.py`.
    is_used: bool = False  # The code that the workers run mentions it.
    is_lazy: bool = False  # That code sets it on first use.


class Shipped(NamedTuple):
    """A value other than a number or string. `open` is None if it could not be pickled.

    It has `parts` if it holds something that only a worker can make, such as a connection. The
    worker then keeps its own object of the same `kind`, and sets the parts in that one.
    """

    kind: str
    open: Callable[[], Any] | None
    is_large: bool
    parts: list[Setting] | None


def members(place: Address, owner: Any) -> Iterator[tuple[Address, Any]]:
    """The values of a module, with those in the classes and functions that it defines."""
    for name, value in list(files.namespace(owner).items()):
        address, kind = place.inner(name), type(value)
        inner = function_in(value)
        if not isinstance(name, str) or name.startswith(("_abc_", "__annotate")):
            continue
        yield from [(address.inner(n), each) for n, each in _registrations(value).items()]
        if issubclass(kind, types.ModuleType):
            if str(files.namespace(value).get("__name__")).rpartition(".")[2] != name:
                yield address, value
        elif not _is_defined_at(inner, address):
            is_descriptor = place.names and hasattr(kind, "__get__") and not callable(value)
            is_pythons = is_descriptor or is_special(name)
            if not is_pythons or _is_patch(inner, address):
                yield address, value
        elif kind is types.FunctionType:
            yield from members(address, value)
            yield from ((address.inner(n), d) for n in _DEFAULTS if (d := getattr(value, n)))
        elif issubclass(kind, type) and not issubclass(value, enum.Enum):
            yield from members(address, value)


def is_special(name: Any) -> bool:
    return str(name)[:2] == str(name)[-2:] == "__"


def _is_patch(value: Any, address: Address) -> bool:
    """Whether it is a function that the user has written in another module."""
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else None
    return home is not None and home != address.module and files.is_own(home)


def name_of(address: Address) -> Any:
    """The name by which code refers to it. For defaults and registrations, their function's."""
    last = address.names[-1]
    return address.names[-2] if last in _DEFAULTS or str(last).startswith(_REGISTER) else last


def _is_defined_at(value: Any, address: Address) -> bool:
    """Whether it is the function or class defined there, with or without a decorator."""
    if issubclass(type(value), (type, types.FunctionType)):
        module, name = value.__module__, value.__qualname__
    else:
        module, name = map(files.namespace(value).get, ("__module__", "__qualname__"))
    return (module, name) == (address.module, ".".join(address.names))


def is_plain(value: Any) -> bool:
    """Whether it is small data, which costs next to nothing to send."""
    parts = [value]
    for part in parts:
        kind = type(part)
        if kind in ATOMS or issubclass(kind, (enum.Enum, PurePath, np.generic, np.dtype, range)):
            continue
        if kind is np.ndarray and not part.dtype.hasobject and part.nbytes <= _MOST_PLAIN_BYTES:
            continue
        if kind in _RECORDS or dataclasses.is_dataclass(kind):
            part = files.namespace(part)
        elif not issubclass(kind, (list, tuple, set, frozenset, dict)):
            return False
        if len(parts) + len(part) > _MOST_PLAIN_PARTS:
            return False
        parts += [*part, *dict.values(part)] if isinstance(part, dict) else part
    return True


def is_open_to_parts(value: Any) -> bool:
    """Whether all of its entries or attributes can be set one by one."""
    if (kind := type(value)) is dict:
        return len(value) <= LONG and ATOMS.issuperset(map(type, value))
    if kind in (list, tuple):
        return len(value) <= LONG
    is_own = files.is_own(str(kind.__module__)) and not issubclass(kind, (type, threading.local))
    return kind in _RECORDS or is_own


def parts_of(value: Any) -> dict[Any, Any]:
    return dict(_entries(value)) if is_open_to_parts(value) else public_atoms(value)


def public_atoms(value: Any) -> dict[str, Any]:
    """An object's public numbers and strings, unless its class is from the standard library."""
    names = {} if files.is_standard(str(type(value).__module__)) else files.namespace(value)
    return {n: part for n, part in names.items() if type(part) in ATOMS and str(n)[:1] != "_"}


def kind_of(value: Any) -> str:
    """Describes a value that may be unpicklable, such as by its class and the file it reads."""
    about: object = len(value) if type(value) in (list, tuple) else None
    with contextlib.suppress(Exception):
        if isinstance(value, io.IOBase) and not value.writable():
            about = os.path.basename(value.name)  # type: ignore[attr-defined]
        elif type(value) is Registration:
            about = value.origin()
        elif is_a(value, "sqlite3", "Connection"):
            about = os.path.basename(value.execute("PRAGMA database_list").fetchone()[2])
    return type(value).__qualname__ + (f" of {about}" if about else "")
