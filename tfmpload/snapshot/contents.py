"""Pickles a job, and beside it each of the script's values, so that none holds up another."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from tfmpload.script import files
from tfmpload.script.walk import ATOMS, attributes_of
from tfmpload.snapshot import libraries, per_thread, pickling, roles, values
from tfmpload.snapshot.payload import Payload
from tfmpload.snapshot.settling import linked
from tfmpload.snapshot.usage import Usage
from tfmpload.snapshot.values import MISSING, Address, Registration, Setting, Shipped
from tfmpload.sources.shared import shared_containers

_COMPARED_BYTES = 1 << 20
_MOST_DEPTH = 6  # Of the parts of a value.
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_NEVER_LINKED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Shippable(Protocol):
    """What the snapshot needs to know of a job."""

    parts: dict[str, Any]  # All that it holds of the user's, by the names of their arguments.

    def with_source(self, source: Any) -> Shippable:
        """A copy that reads the same items from elsewhere."""

    def setup(self) -> None: ...


class Deferred(NamedTuple):
    """It is unpickled as the function's result."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> Any:
        return self.function, self.arguments


class Contents:
    """The pickles of a job, and the values that go with them.

    Attributes:
        modules: The names of all that a worker may import for the pickles so far.
        handles: The ids of the objects that stay behind, as each worker has its own.
        per_thread: What is sent for each context variable and `threading.local` that the code uses.
    """

    def __init__(self, usage: Usage) -> None:
        reach = usage.reach
        self.settings: list[Setting] = []
        self.modules = {*reach.modules, *reach.imports, *usage.used.names.intersection(sys.modules)}
        self.handles: set[int] = set()
        self.per_thread: dict[Address, list[Setting]] = {}
        self._usage, self._shared = usage, shared_containers(reach)
        self._locks: dict[int, Deferred] = {}
        # By its id, the address under which an object travels. Other pickles only refer to that.
        self._homes = {id(vars(m)): Address(name, ()) for name, m in reach.modules.items()}
        named = [pair for name in reach.modules for pair in usage.values_of(name)]
        for address, value in named:  # Of an object that has several names, the first counts.
            is_linked = type(value) not in (*ATOMS, tuple, Registration) and value is not MISSING
            if is_linked and usage.is_named(address) and not issubclass(type(value), _NEVER_LINKED):
                self._homes.setdefault(id(value), address)
        self._links = {key: Deferred(linked, (home,)) for key, home in self._homes.items()}
        self._add([*named, *[(address, address.get()) for address in usage.patched]])

    def add_values_of(self, modules: Iterable[str]) -> None:
        for name in modules:
            is_new = name not in self._usage.reach.modules and name != "__main__"
            if is_new and name in sys.modules and files.is_own(name):
                self._add(self._usage.values_of(name))

    def keep_secrets_outside(self, packages: set[str]) -> None:
        """A worker that imports another package after all then says what it lacks."""
        kept = Shipped(
            "it stays here, as the code did not seem to use its package", None, False, None
        )
        for place, (address, *_) in enumerate(self.settings):
            is_outside = address.module.partition(".")[0] not in packages
            if is_outside and libraries.may_be_secret(address.get()):
                self.settings[place] = Setting(address, kept, is_used=True)

    def pickled(self, job: Shippable) -> Payload:
        """Raises a TypeError that names the part that can't be pickled."""
        proxies = {**self._shared, **self._links}
        try:
            return pickling.pack(job, "The loading code", proxies, self.modules)
        except TypeError:
            for handle in self._opened_on_first_use():
                self.handles.add(id(handle))
                proxies[id(handle)] = Deferred(type(None))
        for name, part in job.parts.items():
            pickling.pack(part, name, proxies)
        return pickling.pack(job, "The loading code", proxies, self.modules)

    def _opened_on_first_use(self) -> list[Any]:
        """What the script has opened by reading an item itself. Each worker will do the same."""
        is_lazy = functools.cache(self._usage.sets_on_first_use)
        holders = [v.value for v in self._usage.reach.visits if values.is_open_to_parts(v.value)]
        return [
            value
            for holder in [*holders, sys.modules["__main__"]]
            for name, value in attributes_of(holder)
            if type(value) not in ATOMS and is_lazy(name) and self._packed(value) is None
        ]

    def _add(self, found: Iterable[tuple[Address, Any]]) -> None:
        self.settings += [self._shipped(self._usage.setting(*pair), ()) for pair in found]

    def _shipped(self, setting: Setting, outer: tuple[int, ...]) -> Setting:
        """`outer` has the ids of the values that it is a part of."""
        address, value = setting.address, setting.value
        if type(value) in ATOMS or value is MISSING:
            return setting
        is_home = self._homes.get(id(value), address) == address
        payload, parts = self._packed(value, is_home=is_home), None
        if payload is None or (is_home and _has_part_with_role(value, _MOST_DEPTH // 2)):
            outer, parts = (*outer, id(value)), []
            is_holder = per_thread.is_holder(value)
            found = self._usage.thread_settings_at(address) if is_holder else values.parts_of(value)
            for name, part in found.items() if len(outer) < _MOST_DEPTH else ():
                if id(part) not in outer:
                    inner = self._usage.setting(address.inner(name), part, setting)
                    parts.append(self._shipped(inner, outer))
            if is_holder and self._usage.is_watched(address.variable()):
                self.per_thread[address] = parts
        elif type(value) is Registration and value.origin():
            parts = []  # The worker's import has most likely made the same.
        if payload is None:
            if type(value) in _LOCKS:
                self._locks.setdefault(id(value), Deferred(_LOCKS[type(value)]))
            if not values.is_open_to_parts(value) and type(value) is not Registration:
                self.handles.add(id(value))
            payload = self._packed(value, with_new_locks=True)
        elif any(roles.is_surely_pointer(part.role, part.value) for part in parts or ()):
            payload = None
        opener = payload and functools.partial(pickling.unpack, payload)
        is_large = payload is not None and payload.nbytes > _COMPARED_BYTES
        return setting._replace(value=Shipped(values.kind_of(value), opener, is_large, parts))

    def _packed(
        self, value: Any, *, is_home: bool = True, with_new_locks: bool = False
    ) -> Payload | None:
        proxies = {**(self._locks if with_new_locks else {}), **self._shared, **self._links}
        if is_home and id(value) in self._links:
            del proxies[id(value)]
            value = self._shared.get(
                id(value), self._locks.get(id(value), value) if with_new_locks else value
            )
        try:
            return pickling.pack(value, "", proxies, self.modules)
        except TypeError:
            return None


def _has_part_with_role(value: Any, depth: int) -> bool:
    """Any small number may be a descriptor, so those count only in the user's own objects."""
    parts = values.parts_of(value).values() if depth and values.is_open_to_parts(value) else ()
    wanted: tuple[str, ...] = ("address", "pid", "accelerator")
    if files.is_own(type(value).__module__):
        wanted += ("descriptor",)
    return any(
        roles.role_of(part).startswith(wanted) or _has_part_with_role(part, depth - 1)
        for part in parts
    )
