"""Finds what the user's code can reach: through closures, globals, modules and attributes.

It runs none of that code. Each object gets a path, which is the same in the script and in a worker.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dis
import functools
import gc
import itertools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PosixPath, WindowsPath
from typing import Any, NamedTuple

import numpy as np

from tfmpload.script import files

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, PosixPath, WindowsPath})
LONG = 1024  # Of a container with more entries, the walk follows only the first few.
MOST_VISITS = 30_000
CACHED_FUNCTION = type(functools.cache(abs))

_FIRST_FEW = 8
_SHORT = 32  # The entries of a longer container are visited after all code.
_DISPATCHER = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_IMPORT = dis.opmap["IMPORT_NAME"]
_SEQUENCES = (list, tuple, collections.deque)
# The only objects of the standard library, beside containers, that hold the user's objects.
_HOLDERS = (
    types.SimpleNamespace,
    argparse.Namespace,
    threading.local,
    collections.UserDict,
    collections.UserList,
)
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}

Entries = Iterable[tuple[Any, Any]]


class Visit(NamedTuple):
    value: Any
    path: str
    holder: Visit | None  # None for a root, and for what a module or a class holds.

    def holders(self) -> Iterator[Any]:
        visit = self.holder
        while visit is not None:
            yield visit.value
            visit = visit.holder


class Reach:
    """All that can be reached from the roots, nearest first.

    Attributes:
        names: Every name that the user's code mentions.
        imports: What it imports inside functions. After `from a import b`, both `a` and `a.b`.
        modules: The user's modules that a worker has to import for it.
        libraries, library_classes: The installed ones that it refers to.
        key_types: The classes whose instances are keys of a dict or members of a set.
        long: The ids of the containers of which only the first few entries were followed.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        entries_of: Callable[[Any], Entries | None] = lambda _: None,
        most: int = MOST_VISITS,
        *,
        by_names: Iterable[str] | None = None,
        followed: Mapping[int, int] | None = None,
    ) -> None:
        """`entries_of` may say what a value holds, in place of the walk's own rules.

        With `by_names`, a module leads only to its members of these names, and to those that the
        code mentions. `followed` says how many entries to follow in long containers, by their ids.
        """
        self._most, self._entries_followed = most, followed or {}
        self._by_names: list[types.ModuleType] | None = None if by_names is None else []
        self.long: set[int] = set()
        self.visits: list[Visit] = []
        self.names = set(by_names or ())
        self.imports: set[str] = set()
        self.modules: dict[str, types.ModuleType] = {}
        self.libraries: dict[str, types.ModuleType] = {}
        self.library_classes: list[type] = []
        self.key_types: set[type] = set()
        self._is_own = functools.cache(files.is_own)
        self._seen: dict[int, Any] = {}
        self._next: collections.deque[Visit] = collections.deque()
        self._later: collections.deque[Visit] = collections.deque()
        self._add("", roots.items())
        while queue := self._next or self._later or self._queue_named_members():
            if len(self.visits) >= most:
                break
            self.visits.append(visit := queue.popleft())
            if (entries := entries_of(visit.value)) is None:
                self._expand(visit)
            else:
                self._add(visit.path, entries, visit)
                self._add("", [("class", type(visit.value))])

    def forget_values(self) -> None:
        """Keeps only what the walk has learnt of names, modules and classes."""
        for held in (self.visits, self._seen, self._next, self._later):
            held.clear()

    def _queue_named_members(self) -> collections.deque[Visit]:
        for module in self._by_names or ():
            members = members_of(files.namespace(module))
            self._add(module.__name__, [pair for pair in members if pair[0] in self.names])
        return self._next

    def _add(
        self, path: str, entries: Entries, holder: Visit | None = None, *, waits: bool = False
    ) -> None:
        queue, seen = self._later if waits else self._next, self._seen
        for label, value in entries:
            if type(value) in ATOMS or id(value) in seen or len(queue) > self._most:
                continue
            seen[id(value)] = value
            queue.append(Visit(value, f"{path}.{label}" if path else label, holder))

    def _expand(self, visit: Visit) -> None:
        value, kind = visit.value, type(visit.value)
        if kind is types.FunctionType:
            self._function(visit)
        elif issubclass(kind, types.ModuleType):
            self._note_module(name := files.namespace(value).get("__name__", ""))
            if not self._is_own(name) or name == "__main__":
                return
            if self._by_names is None:
                self._add(name, members_of(files.namespace(value)))
            else:
                self._by_names.append(value)
        elif issubclass(kind, type):
            self._class(value)
        elif kind in _WRAPPERS:
            parts = [(name, getattr(value, name)) for name in _WRAPPERS[kind]]
            self._add(visit.path, parts, visit)
        elif kind is CACHED_FUNCTION:  # This also finds the results that it has cached.
            self._add(visit.path, enumerate(gc.get_referents(value)), visit)
        elif not self._container(visit) or kind not in (list, tuple, dict):
            self._instance(visit)

    def _function(self, visit: Visit) -> None:
        function = visit.value
        module, scope = function.__globals__.get("__name__", ""), function.__globals__
        self._add(visit.path, closure_of(function), visit)
        by_name = is_importable(function)
        if by_name or not self._is_own(module):
            self._note_module(module)
        if dispatcher_in(function) and is_importable(function):
            self._note_module(function.__module__)
        if not self._is_own(module):
            return
        self._add(visit.path, enumerate(function.__defaults__ or ()), visit)
        self._add(visit.path, (function.__kwdefaults__ or {}).items(), visit)
        self._add(visit.path, list(vars(function).items()), visit)
        for code in codes_in(function.__code__):
            self.names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
            # The script's other globals don't travel, so an attribute's name must not count.
            names = code.co_names if by_name else operands(code, "LOAD_GLOBAL", "LOAD_NAME")
            self._add(module, [(name, scope[name]) for name in names if name in scope])
            if _IMPORT in code.co_code[::2]:
                self._imports(code, scope.get("__package__"))

    def _imports(self, code: types.CodeType, package: str | None) -> None:
        bases = operands(code, "IMPORT_NAME")
        bases += [f"{package}.{base}".rstrip(".") for base in bases if package]
        names = [*bases, *(f"{b}.{name}" for b in bases for name in operands(code, "IMPORT_FROM"))]
        self.imports.update(names)
        self._add("", [(name, sys.modules.get(name)) for name in names])

    def _class(self, kind: type) -> None:
        module = kind.__module__
        if not isinstance(module, str) or files.is_standard(module):
            return
        if is_importable(kind) or not self._is_own(module):
            self._note_module(module)
        if self._is_own(module):
            self._add(f"{module}.{kind.__name__}", members_of(vars(kind)))
        else:
            self.library_classes.append(kind)
        self._add("", [(base.__name__, base) for base in kind.__bases__])

    def _container(self, visit: Visit) -> bool:
        """Queues the value's entries. Returns False if it is not a container."""
        value, kind = visit.value, type(visit.value)
        entries: Entries
        is_packed = kind.__module__ in ("tfmpload.sources.packed", "tfmpload.sources.shared")
        if issubclass(kind, (set, frozenset)):  # It has no order, so its members can have no path.
            self.key_types.update(map(type, itertools.islice(value, _FIRST_FEW)))
            return True
        if issubclass(kind, dict) or (is_packed and issubclass(kind, Mapping)):
            items, count = (
                (value.items(), len(value)) if is_packed else _builtin_entries(dict, value, "items")
            )
            pairs = list(self._entries_to_follow(value, items, count))
            self.key_types.update(type(key) for key, _ in pairs)
            entries = [(k if type(k) in ATOMS else n, v) for n, (k, v) in enumerate(pairs)]
        else:
            if base := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
                items, count = _builtin_entries(base, value, "__iter__")
            elif (is_packed and issubclass(kind, Sequence)) or is_object_column(value):
                items, count = value, len(value)
            else:
                return False
            entries = list(enumerate(self._entries_to_follow(value, items, count)))
        self._add(visit.path, entries, visit, waits=count > _SHORT)
        return True

    def _entries_to_follow(self, container: Any, items: Iterable[Any], count: int) -> Iterable[Any]:
        if count > max(LONG, most := self._entries_followed.get(id(container), _FIRST_FEW)):
            self.long.add(id(container))
            count = most
        return itertools.islice(items, count)

    def _instance(self, visit: Visit) -> None:
        value, kind = visit.value, type(visit.value)
        module = str(kind.__module__)
        if module.startswith("tfmpload.") and kind.__name__ not in _SOURCE_WRAPPERS:
            return
        if files.is_standard(module) and not issubclass(kind, _HOLDERS):
            return
        self._add(visit.path, attributes_of(value), visit)
        self._add("", [(kind.__name__, kind)])

    def _note_module(self, name: str) -> None:
        if name != "__main__" and (module := sys.modules.get(name)) is not None:
            if self._is_own(name):
                self.modules[name] = module
            elif not files.is_standard(name) and not name.startswith("tfmpload"):
                self.libraries[name] = module


# Those of tfmpload's own classes that hold the user's code or data.
_SOURCE_WRAPPERS = ("Batches", "Cached", "Columns", "PyDataset", "Sources")


def attributes_of(value: Any) -> list[tuple[str, Any]]:
    """An instance's own attributes, with those in slots."""
    found = list(files.namespace(value).items())
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found.append((name, slot.__get__(value)))
    return found


def closure_of(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def is_object_column(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.dtype == object and value.ndim == 1


def is_importable(value: Any) -> bool:
    """Whether a function or class can be imported, so that a pickle holds only its name."""
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = files.namespace(found).get(name)
    return found is value or (type(found) in _WRAPPERS and getattr(found, "__func__", 0) is value)


def function_in(member: Any) -> Any:
    """What a static method, a class method or a property calls. Any other member stays as it is."""
    is_wrapper = type(member) in (staticmethod, classmethod, property)
    return getattr(member, _WRAPPERS[type(member)][0]) if is_wrapper else member


def dispatcher_in(member: Any) -> Any:
    """The `singledispatch` function that it is or calls, if any."""
    member = member.dispatcher if type(member) is functools.singledispatchmethod else member
    is_one = type(member) is types.FunctionType and member.__code__ is _DISPATCHER
    return member if is_one else None


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def operands(code: types.CodeType, *operations: str) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname in operations]


def _builtin_entries(base: type, container: Any, method: str) -> tuple[Iterable[Any], int]:
    """Its entries and their number, by the builtin's methods and not a subclass's."""
    return getattr(base, method)(container), base.__len__(container)  # type: ignore[attr-defined]


def members_of(names: Mapping[str, Any]) -> Entries:
    """Of a module or class, without Python's own bookkeeping and its lazy annotations."""
    return [
        (name, value)
        for name, value in list(names.items())
        if name[:2] != "__" or (callable(value) and not name.startswith("__annotate"))
    ]
