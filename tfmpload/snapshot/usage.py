"""Decides which of the script's modules and values the loading code uses."""

from __future__ import annotations

import contextlib
import linecache
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfmpload.script import files
from tfmpload.script.walk import ATOMS, Reach, codes_in
from tfmpload.snapshot import first_use, libraries, per_thread, roles, syntax, values
from tfmpload.snapshot.importing import ImportedFiles, ModuleText
from tfmpload.snapshot.values import MISSING, Address, Setting

_LOOK_UP_BY_STRING = frozenset({"getattr", "globals", "vars", "__dict__"})
_MUTABLE = (dict, list, set)


class Usage:
    """What the parts of a job use, with the files that only the workers will import.

    Attributes:
        reach: All that the code can reach, with every member of the modules that it refers to.
        used: The same, with only those members whose names the code mentions.
        patched: What the user's code has changed in libraries.
        late_imports: The modules that the code imports as it runs, and the script has not so far.
    """

    def __init__(self, parts: Mapping[str, Any], taken: ImportedFiles) -> None:
        self._texts = {n: s.text for n, s in taken.modules.items() if isinstance(s, ModuleText)}
        self._unread_texts = [source.text for source in taken.unread.values()]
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
        stems = {Path(path).stem for path in taken.unread}
        self.late_imports = sorted((self.reach.imports | stems) - sys.modules.keys())
        self._looks_up_by_string = not self.used.names.isdisjoint(_LOOK_UP_BY_STRING)
        self.functions = [v.value for v in self.used.visits if type(v.value) is types.FunctionType]
        for function in filter(self._is_called, self.functions):
            self._codes += codes_in(function.__code__)
        self._names = self.used.names | {function.__name__ for function in self.functions}
        changed = [*changed_by_script(), *_changed_by_modules(self._texts)]
        self._assigned = dict.fromkeys(changed)
        self.modules_with_switches = libraries.modules_with_switches()
        changed += libraries.functions_of_the_script(self.modules_with_switches)
        self.patched = [a for a in dict.fromkeys(changed) if libraries.is_patchable(a.module)]

    def values_of(self, name: str) -> Iterator[tuple[Address, Any]]:
        """The values that a worker needs from a user's module. Small data is always sent."""
        module = sys.modules[name]
        if files.namespace(module).get("__name__") != name:  # It is another name for a module.
            return
        members = dict(values.members(Address(name, ()), module))
        for address, value in members.items():
            is_default = values.name_of(address) != address.names[-1]
            if self.is_named(address) or (not is_default and values.is_plain(value)):
                yield address, value
        text = self._texts.get(name, b"") if name in self.reach.modules else b""
        deleted = [Address(name, (n,)) for n in syntax.defined_names(text) if n not in vars(module)]
        tests_for_names = not self.used.names.isdisjoint({"hasattr", "dir"})
        for address in [*self._assigned, *deleted]:  # Also in places that `members` leaves out.
            is_new = address.module == name and members.keys().isdisjoint(address.with_outer_ones())
            if is_new and (
                address.get() is not MISSING or tests_for_names or self.is_named(address)
            ):
                yield address, address.get()

    def thread_settings(self, holder: Any, variable: str, found: dict[str, Any]) -> dict[str, Any]:
        """Of the entries of a context variable or `threading.local`, those that are no cache."""
        if not found:
            return {}
        texts = [self._texts.get(name, b"") for name in self.reach.modules]
        texts += [*self._unread_texts, *_script_texts()]
        loading = {code.co_name for code in self._codes}
        return per_thread.settings_in(found, type(holder), variable, texts, loading)

    def thread_settings_at(self, address: Address) -> dict[str, Any]:
        if not per_thread.is_holder(holder := address.get()):
            return {}
        variable = str(address.variable().names[-1])
        return self.thread_settings(holder, variable, per_thread.entries(holder))

    def is_named(self, address: Address) -> bool:
        """Whether any code within reach may read it. That is wider than `is_used`."""
        is_reached = self._looks_up_by_string or values.name_of(address) in self.reach.names
        return self.is_used(address) or (is_reached and address.module in self.reach.modules)

    def is_used(self, address: Address) -> bool:
        is_reached = address.module in self.used.modules or not files.is_own(address.module)
        name = values.name_of(address)
        return is_reached and (name in self._names or values.is_special(name))

    def is_watched(self, address: Address) -> bool:
        """Whether a change to it may change the samples."""
        return self.is_used(address) or (
            self._looks_up_by_string and address.module in self.used.modules
        )

    def setting(self, address: Address, value: Any, outer: Setting | None = None) -> Setting:
        """Describes the value for a worker. If it is a part of another value, that is `outer`."""
        name, role = address.names[-1], roles.role_of(value)
        is_entry = address.variable() != address
        is_assigned = address.variable() in self._assigned
        if role and is_assigned and type(value) is int and not roles.is_surely_pointer(role, value):
            role = ""  # It is the user's choice, and looks like a descriptor or address by chance.
        if outer is None:
            is_used = self.is_used(address)
        elif per_thread.is_holder(outer.value):
            is_named = name in self._names or name == per_thread.VALUE
            may_be_cached = "setattr" in self._names or bool(first_use.setters(self._codes, name))
            is_lazy = may_be_cached and type(value) not in ATOMS
            return Setting(address, value, role, outer.is_used and is_named, is_lazy)
        else:
            is_used = outer.is_used and (is_entry or name in self._names)
        if type(value) in ATOMS:
            may_show_set_up = first_use.is_flag(value) or bool(role)
            is_lazy = is_used and may_show_set_up and self.sets_on_first_use(name)
        elif outer is not None and is_entry:
            is_lazy = outer.is_lazy
        else:
            is_lazy = is_used and self._sets_or_fills(name, value)
        return Setting(address, value, role, is_used, is_lazy)

    def sets_on_first_use(self, name: str) -> bool:
        return bool(first_use.guarded_setters(self._codes, name))

    def _sets_or_fills(self, name: str, value: Any) -> bool:
        fills = type(value) in (dict, list) and first_use.may_fill(self._codes, name)
        return fills or bool(first_use.setters(self._codes, name))

    def _is_called(self, function: types.FunctionType) -> bool:
        """Whether a worker may call it. The walk also finds methods that only the script calls."""
        name, owner = function.__name__, function.__qualname__.rpartition(".")[0]
        if not files.is_own(function.__globals__.get("__name__", "")) or name == "__init__":
            return False
        is_method = owner and not owner.endswith("<locals>")
        is_called_by_library = any(name in vars(kind) for kind in self.used.library_classes)
        return not is_method or name in self.used.names or name[:2] == "__" or is_called_by_library


def _script_texts() -> list[bytes]:
    scope = files.namespace(sys.modules.get("__main__"))
    entries: list[Any] = list(linecache.cache.values())
    cells = [each[2] for each in entries if len(each) == 4 and each[1] is None]  # A notebook's.
    texts = [*cells, linecache.getlines(scope.get("__file__") or "")]
    if "-c" in sys.orig_argv[:-1]:
        texts.append([sys.orig_argv[sys.orig_argv.index("-c") + 1]])
    return ["".join(lines).encode(errors="replace") for lines in texts]


def changed_by_script() -> Iterator[Address]:
    for text in _script_texts():
        yield from _changed_by(text, "__main__")


def _changed_by_modules(texts: Mapping[str, bytes]) -> Iterator[Address]:
    for name, text in texts.items():
        yield from (address for address in _changed_by(text, name) if address.module != name)


def _changed_by(text: bytes, module: str) -> Iterator[Address]:
    """What this module's text assigns, deletes or changes in modules and their classes."""
    scope = files.namespace(sys.modules.get(module))
    imported = {name: sys.modules.get(full) for full, name in syntax.imports(text)}
    for (first, *names), action in syntax.changed_names(text):
        value: Any = scope.get(first, imported.get(first))
        address = None
        for name in names:
            if issubclass(type(value), types.ModuleType):
                address = Address(value.__name__, ())
            elif address is None and issubclass(type(value), type):
                address = Address(str(value.__module__), tuple(value.__qualname__.split(".")))
            address = address and address.inner(name)
            value = files.namespace(value).get(name, MISSING)
        if value is MISSING:
            is_changed = (
                action == "delattr" and address is not None and files.is_own(address.module)
            )
        else:
            is_changed = action == "setattr" or (action == "mutate" and type(value) in _MUTABLE)
        if is_changed and address is not None and address.get() is value:
            yield address
