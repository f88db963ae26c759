"""Carries the switches of installed libraries to a worker: their public numbers and strings."""

from __future__ import annotations

import collections
import functools
import pickle
import sys
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from tfmpload.script import files
from tfmpload.script.walk import ATOMS, Reach
from tfmpload.snapshot import configuration, first_use, per_thread
from tfmpload.snapshot.roles import role_of
from tfmpload.snapshot.settling import Values
from tfmpload.snapshot.values import MISSING, Address, Setting
from tfmpload.system import effects

# These have thousands of modules, and no switch that `configuration.py` doesn't cover.
_LEFT_OUT = frozenset({"tensorflow", "keras", "ray", "tfmpload", "absl", "sympy", "jax"})
# A worker runs on these, and has its own streams, variables, handlers and filters.
_WORKERS_OWN = frozenset({"logging", "os", "ray", "sys", "tfmpload", "warnings"})
_LONGEST_TEXT, _LONGEST_TUPLE = 4096, 8
_SWITCH_TYPES = ATOMS | {tuple}


class Switches(NamedTuple):
    """Pickles by the module's name, so that a worker opens only those that it imports."""

    attributes: dict[str, bytes]
    options: dict[str, dict[Any, bytes]]


def modules_with_switches() -> list[str]:
    return list(filter(_has_switches, sys.modules.copy()))


def switches(modules: list[str], reach: Reach, packages: Container[str] | None) -> Switches:
    """Collects all of them, as only a worker can tell which differ from a fresh import.

    With `packages`, the strings of all others stay here: one may be the key to a service.
    """
    attributes, role = {}, functools.lru_cache(None, typed=True)(role_of)
    for name in modules:
        found = _switches_of(name, reach)
        if packages is not None and name.partition(".")[0] not in packages:
            found = {key: value for key, value in found.items() if not may_be_secret(value)}
        if found:
            attributes[name] = pickle.dumps([(k, value, role(value)) for k, value in found.items()])
    return Switches(attributes, configuration.pickled(configuration.LIBRARIES))


def switches_in_reach(reach: Reach) -> list[bytes]:
    """Only of the modules that the code refers to. That is quick enough for each pass."""
    return [pickle.dumps(_switches_of(n, reach)) for n in filter(_has_switches, reach.libraries)]


def may_be_secret(value: Any) -> bool:
    return value is not None and not isinstance(value, (int, float, type, types.FunctionType))


def packages_behind(modules: Iterable[str]) -> set[str]:
    """The packages of these modules, those that they have imported in turn, and Python's own."""
    by_package = collections.defaultdict(list)
    for name, module in sys.modules.copy().items():
        by_package[name.partition(".")[0]].append(module)
    found = {*sys.stdlib_module_names, "__main__", "tfmpload"}
    waiting = {name.partition(".")[0] for name in modules}
    while waiting := waiting - found:
        found.add(package := waiting.pop())
        for module in by_package[package] if not files.is_own(package) else ():
            for value in list(files.namespace(module).values()):
                if issubclass(type(value), types.ModuleType):
                    waiting.add(str(files.namespace(value).get("__name__")).partition(".")[0])
                elif issubclass(type(value), (type, types.FunctionType)):
                    waiting.add(str(value.__module__).partition(".")[0])
    return found


def _has_switches(name: str) -> bool:
    root = name.partition(".")[0]
    if root in _LEFT_OUT or root in sys.stdlib_module_names or "._" in f".{name}":
        return False
    return files.namespace(sys.modules.get(name)).get("__name__") == name and not files.is_own(name)


def _switches_of(name: str, reach: Reach) -> dict[tuple[str, ...], Any]:
    """The switches of a module, and of its classes that the code uses."""
    names = files.namespace(sys.modules.get(name)).copy()
    found = _switches_in(names)
    for key, value in names.items() if name in reach.libraries else ():
        is_class = issubclass(type(value), type)
        if is_class and (key in reach.names or any(value is k for k in reach.library_classes)):
            found |= _switches_in(vars(value).copy(), key)
    return found


def _switches_in(names: Mapping[str, Any], *owner: str) -> dict[tuple[str, ...], Any]:
    return {
        (*owner, name): value
        for name, value in names.items()
        if type(value) in _SWITCH_TYPES
        and type(name) is str
        and name[:1] != "_"
        and _is_switch(value)
    }


def _is_switch(value: Any) -> bool:
    if (kind := type(value)) in (str, bytes):
        return len(value) <= _LONGEST_TEXT
    if kind is tuple:
        return len(value) <= _LONGEST_TUPLE and ATOMS.issuperset(map(type, value))
    return kind in ATOMS


def is_patchable(module: str) -> bool:
    return module.partition(".")[0] not in _WORKERS_OWN and not files.is_own(module)


def functions_of_the_script(modules: list[str]) -> list[Address]:
    """The places in these libraries that hold a function which the script has defined."""
    return [
        Address(name, (key,))
        for name in modules
        for key, value in files.namespace(sys.modules.get(name)).copy().items()
        if type(value) is types.FunctionType and value.__module__ == "__main__"
    ]


class Libraries:
    """In a worker, the switches and options that still wait for their library to be imported."""

    current: Libraries | None = None

    def __init__(self, shipped: Switches) -> None:
        self._attributes, self._options = dict(shipped.attributes), dict(shipped.options)
        self._shipped = shipped
        Libraries.current = self

    def apply(self) -> None:
        while names := sys.modules.keys() & {*self._attributes, *self._options}:
            for name in names:
                if (data := self._attributes.pop(name, None)) is not None:
                    _set_switches(name, pickle.loads(data))
                if options := self._options.pop(name, None):
                    configuration.apply(name, options)
        # The user's module may have pinned the trainer's platform as it was imported.
        effects.set_variable("JAX_PLATFORMS", "cpu")
        jax: Any = getattr(sys.modules.get("jax"), "config", None)
        if getattr(jax, "jax_platforms", "cpu") != "cpu":
            jax.update("jax_platforms", "cpu")

    def apply_to_thread(self) -> None:
        per_thread.apply_to_thread()
        for name in sys.modules.keys() & configuration.PER_THREAD:
            configuration.apply(name, self._shipped.options.get(name, {}))


def _set_switches(module: str, shipped: list[tuple[tuple[str, ...], Any, str]]) -> None:
    scope = files.namespace(sys.modules.get(module))
    for names, value, role in shipped:
        own = scope.get(names[0], MISSING) if len(names) == 1 else Address(module, names).get()
        if _is_switch(own) and (type(own), own) != (type(value), value):
            setting = Setting(Address(module, names), value, role)
            is_lazy = first_use.is_unset(own) and first_use.is_set_up_by_library(setting)
            Values.current.settle(setting._replace(is_lazy=is_lazy))
