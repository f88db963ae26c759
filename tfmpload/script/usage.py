"""Decides which of the script's modules and values the loading code uses."""

from __future__ import annotations

import contextlib
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tfmpload.script import files, libraries, syntax, values
from tfmpload.script.importing import Snapshot, Source
from tfmpload.script.values import MISSING, Address, Setting
from tfmpload.script.walk import ATOMS, Reach, codes_in

_LOOK_UP_BY_STRING = frozenset({"getattr", "globals", "vars", "__dict__"})


class Usage:
    """What the parts of a job use, with the files that only the workers will import.

    Attributes:
        reach: All that the code may come upon.
        used: Of that, what it mentions by name.
        patched: What the user's code has changed in libraries.
    """

    def __init__(self, parts: Mapping[str, Any], taken: Snapshot) -> None:
        roots, self._codes = dict(parts), list[types.CodeType]()
        for path, text, _ in taken.unread.values():
            for name, _ in syntax.imports(text):
                for each in (name, name.rpartition(".")[0]):
                    roots[f"import {each}"] = sys.modules.get(each)
            with contextlib.suppress(SyntaxError, ValueError):  # A worker will tell.
                self._codes += codes_in(compile(text, path, "exec", dont_inherit=True))
        names = {name for code in self._codes for name in code.co_names}
        self.reach, self.used = Reach(roots), Reach(roots, by_names=names)
        self.reach.names |= names
        self._looks_up = not self.used.names.isdisjoint(_LOOK_UP_BY_STRING)
        self.functions = [v.value for v in self.used.visits if type(v.value) is types.FunctionType]
        self._codes += [
            c for f in self.functions if self._is_called(f) for c in codes_in(f.__code__)
        ]
        self._names = self.used.names | {function.__name__ for function in self.functions}
        changed = [*changed_by_script(), *_changed_by_modules(taken)]
        self._assigned = dict.fromkeys(changed)
        changed += libraries.functions_of_the_script()
        self.patched = [a for a in dict.fromkeys(changed) if libraries.is_patchable(a.module)]

    def values_of(self, name: str) -> Iterator[tuple[Address, Any]]:
        """Those of the user's module that have to travel. Small data does in any case."""
        module = sys.modules[name]
        if files.namespace(module).get("__name__") != name:  # It is another name for a module.
            return
        members = dict(values.members(Address(name, ()), module))
        for address, value in members.items():
            is_default = values.name_of(address) != address.names[-1]
            if self.is_named(address) or (not is_default and values.is_plain(value)):
                yield address, value
        for address in self._assigned:  # Also in places that `members` leaves out.
            if address.module == name and members.keys().isdisjoint(address.with_outer_ones()):
                yield address, address.get()

    def is_named(self, address: Address) -> bool:
        is_reached = self._looks_up or values.name_of(address) in self.reach.names
        return self.is_used(address) or (is_reached and address.module in self.reach.modules)

    def is_used(self, address: Address) -> bool:
        is_reached = address.module in self.used.modules or not files.is_own(address.module)
        name = values.name_of(address)
        return is_reached and (name in self._names or values.is_special(name))

    def is_watched(self, address: Address) -> bool:
        """Whether a change to it may change the samples."""
        return self.is_used(address) or (self._looks_up and address.module in self.used.modules)

    def setting(self, address: Address, value: Any, outer: Setting | None = None) -> Setting:
        """`outer` is the one that this is a part of."""
        name, role = address.names[-1], values.role_of(value)
        is_entry = address.variable() != address
        is_assigned = address.variable() in self._assigned
        if role and is_assigned and type(value) is int and value < values.HIGH_ADDRESS:
            role = ""  # It is the user's choice, and looks like a descriptor or address by chance.
        if outer is None:
            is_used = self.is_used(address)
        else:
            is_used = outer.is_used and (is_entry or name in self._names)
        if type(value) in ATOMS:
            # Anything else can simply be sent, along with whatever was set up beside it.
            is_flag = type(value) in (bool, int) and value == 1
            is_lazy = is_used and (is_flag or bool(role)) and self.sets_on_first_use(name)
        elif outer is not None and is_entry:
            is_lazy = outer.is_lazy
        else:
            is_lazy = is_used and bool(
                syntax.setters(self._codes, name) or self._fills(name, value)
            )
        return Setting(address, value, role, is_used, is_lazy)

    def sets_on_first_use(self, name: str) -> bool:
        return bool(syntax.first_use_setters(self._codes, name))

    def _fills(self, name: str, value: Any) -> bool:
        codes = self._codes if type(value) in (dict, list) else ()
        return any(name in code.co_names and syntax.adds_entries(code) for code in codes)

    def _is_called(self, function: types.FunctionType) -> bool:
        """A class is reached with all its methods, also with those that only the script calls."""
        name, owner = function.__name__, function.__qualname__.rpartition(".")[0]
        if not files.is_own(function.__globals__.get("__name__", "")) or name == "__init__":
            return False
        is_method = owner and not owner.endswith("<locals>")
        is_called_by_library = any(name in vars(kind) for kind in self.used.library_classes)
        return not is_method or name in self.used.names or name[:2] == "__" or is_called_by_library


def changed_by_script() -> Iterator[Address]:
    scope = files.namespace(sys.modules.get("__main__"))
    entries: list[Any] = list(linecache.cache.values())
    cells = [each[2] for each in entries if len(each) == 4 and each[1] is None]  # A notebook's.
    texts = [*cells, linecache.getlines(scope.get("__file__") or "")]
    if "-c" in sys.orig_argv[:-1]:
        texts.append([sys.orig_argv[sys.orig_argv.index("-c") + 1]])
    for lines in texts:
        yield from _changed_by("".join(lines).encode(errors="replace"), scope)


def _changed_by_modules(taken: Snapshot) -> Iterator[Address]:
    for name, source in taken.modules.items():
        if isinstance(source, Source):
            found = _changed_by(source.text, files.namespace(sys.modules.get(name)))
            yield from (address for address in found if address.module != name)


def _changed_by(text: bytes, scope: Mapping[str, Any]) -> Iterator[Address]:
    """What this text, which has these globals, assigns or changes in modules and their classes."""
    imported = {name: sys.modules.get(full) for full, name in syntax.imports(text)}
    for (first, *names), is_assigned in syntax.changed_names(text):
        value, address = scope.get(first, imported.get(first)), None
        for name in names:
            if issubclass(type(value), types.ModuleType):
                address = Address(value.__name__, ())
            elif address is None and issubclass(type(value), type):
                address = Address(str(value.__module__), tuple(value.__qualname__.split(".")))
            address = address and address.inner(name)
            value = files.namespace(value).get(name, MISSING)
        is_changed = value is not MISSING and (is_assigned or type(value) in (dict, list, set))
        if is_changed and address is not None and address.get() is value:
            yield address
