"""Gives the modules that a worker has imported the values that they have in the script.

A worker keeps a value of its own import if that is equal, or belongs to its process. It also does
for itself whatever is set up on first use. A value that it needs and can't get is an error.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from tfmpload.errors import WorkerError
from tfmpload.script import files
from tfmpload.script.generators import after_each_call
from tfmpload.script.walk import dispatcher_in
from tfmpload.snapshot import first_use, per_thread, roles
from tfmpload.snapshot.importing import text_of
from tfmpload.snapshot.roles import role_of
from tfmpload.snapshot.values import (
    MISSING,
    Address,
    Registration,
    Setting,
    Shipped,
    kind_of,
)

# Whether the worker keeps its own value. It is decided once, as a later snapshot finds it changed.
_is_kept: dict[Address, bool] = {}
_lock = threading.RLock()


class Values:
    """The values that still wait for their module to be imported.

    `is_same` tells whether two objects pickle alike.
    """

    current: Values

    def __init__(self, settings: list[Setting], is_same: Callable[[Any, Any], bool]) -> None:
        self._waiting: dict[str, dict[Address, Setting]] = {}
        for each in settings:
            self._waiting.setdefault(each.address.module, {})[each.address] = each
        self._is_same = is_same
        self._given: list[tuple[Setting, Any]] = []  # With the object that was put in its place.
        self._visited: set[int] = set()  # The ids of the worker's own objects.
        self._lost: list[Setting] = []  # Those that could not be sent or set.
        self._deleted: list[Address] = []
        self._is_unpickled = self._is_set_up = False
        self._descriptors = {number for number in range(64) if role_of(number)}  # tfmpload's own.
        # Flags such as `ready`, which the worker's own first use will set, with their old values.
        self._postponed: dict[Address, tuple[Any, Setting]] = {}
        after_each_call.clear()
        Values.current = self

    def apply(self) -> None:
        """Sets the values of the imported modules. Unpickling one may import further modules."""
        while names := [name for name in list(self._waiting) if name in sys.modules]:
            for name in names:
                for address in list(self._waiting.get(name, ())):
                    self.apply_one(address)
                self._waiting.pop(name, None)
        # Names are deleted last, since a module that the job imports may still need them.
        while self._is_unpickled and self._deleted:
            if (address := self._deleted.pop()).get() is not MISSING:
                delattr(address.owner(), address.names[-1])
        if self._is_set_up:
            self._refuse_lost()

    def after_unpickling(self) -> None:
        self._is_unpickled = True
        self.apply()

    def add_names(self, unfinished: list[str]) -> None:
        """Adds the script's new names to libraries early: an import under way may need them."""
        busy = {name.partition(".")[0] for name in unfinished}
        for name in sys.modules.keys() & self._waiting.keys():
            if name.partition(".")[0] not in busy and not files.is_own(name):
                for address in [a for a in self._waiting.get(name, ()) if a.get() is MISSING]:
                    self.apply_one(address)

    def apply_one(self, address: Address) -> None:
        if setting := self._waiting.get(address.module, {}).pop(address, None):
            self.settle(setting)

    def settle(self, setting: Setting, *, in_place: bool = False) -> None:
        address, value = setting.address, setting.value
        if address.owner() is None:
            return
        own = address.get()
        if value is MISSING:
            self._deleted.append(address)
            return
        if address not in _is_kept:
            _is_kept[address] = self._belongs_to_this_process(setting, own)
        if _is_kept[address] or (type(own) is type(value) and own == value):
            return
        if type(value) is Shipped:
            self._settle_object(setting, own, in_place or not files.is_own(address.module))
        elif setting.is_lazy and first_use.is_unset(own):
            self._postponed[address] = own, setting
            after_each_call[:] = [self._after_first_use]
        elif setting.role == "address" and roles.is_pointer(
            value, text_of(address.module), address.variable().names[-1]
        ):
            self._lost.append(setting)
        else:
            self._set(setting, value)

    def after_setup(self) -> None:
        """`setup` may have made the values that could not be sent. Raises for the others."""
        self._is_set_up = True
        self._given = [pair for pair in self._given if pair[0].address.get() is pair[1]]
        self._refuse_lost()

    def _after_first_use(self) -> bool:
        """Puts back the script's values that a set-up has overwritten. True if there were any."""
        with _lock:
            done = [pair for at, pair in self._postponed.items() if at.get() is not pair[0]]
            if not done:
                return False
            modules = {setting.address.module for _, setting in done}
            again = [setting for setting, _ in self._given if setting.address.module in modules]
            before = len(self._given)
            for _, setting in done:
                del self._postponed[setting.address], _is_kept[setting.address]
                again.append(setting._replace(is_lazy=False))
            for setting in again:
                self.settle(setting, in_place=True)
            if not self._postponed:
                after_each_call.clear()
            return len(self._given) > before

    def _settle_object(self, setting: Setting, own: Any, in_place: bool) -> None:
        value: Shipped = setting.value
        # One object of the worker's may have two names, of which the script has replaced one.
        is_updated = value.parts and id(own) in self._visited and not per_thread.is_holder(own)
        self._visited.add(id(own))
        if value.parts is not None and kind_of(own) == value.kind and not is_updated:
            if type(own) is dict and value.parts:
                for key in own.keys() - {part.address.names[-1] for part in value.parts}:
                    del own[key]
            for part in value.parts:
                self.settle(part)
            if per_thread.is_holder(own):
                per_thread.share(own, [part.address.names[-1] for part in value.parts])
            return
        if value.parts is not None and setting.is_lazy and not own:
            return
        try:
            opened = MISSING if value.open is None else value.open()
        except Exception as error:
            opened, setting = MISSING, setting._replace(role=f"{error!r:.300}")
        if opened is MISSING:
            self._lost.append(setting)
        elif value.is_large or own is MISSING or not self._is_same(own, opened):
            if in_place and type(own) is type(opened) in (list, dict, set) and own is not opened:
                own.clear()
                (own.extend if type(own) is list else own.update)(opened)
                opened = own
            self._set(setting, opened)

    def _belongs_to_this_process(self, setting: Setting, own: Any) -> bool:
        """Whether the worker's import has worked out its own pid, descriptor, pointer or device."""
        address = setting.address
        if setting.role:
            if type(own) is int and own in self._descriptors:
                return False
            return roles.is_counterpart(own, setting.role, *_definition(address.variable()))
        if setting.value is not True or own is not False:
            return False
        # It may say that there is a GPU, or be imported from another module that says so.
        kept_names = {each.names[-1] for each, is_kept in _is_kept.items() if is_kept}
        return address.names[-1] in kept_names or roles.asks_for_accelerator(*_definition(address))

    def _set(self, setting: Setting, value: Any) -> None:
        owner, name = setting.address.owner(), setting.address.names[-1]
        try:
            if type(value) is Registration:
                dispatcher_in(owner).register(*value)
            elif per_thread.is_holder(owner):
                per_thread.set_here(owner, name, value)
            elif isinstance(owner, (type, types.ModuleType, types.FunctionType)):
                setattr(owner, name, value)
            elif type(owner) in (dict, list):
                owner[name] = value
            else:
                object.__setattr__(owner, name, value)
        except (AttributeError, TypeError):
            self._lost.append(setting)
        else:
            self._given.append((setting, value))

    def _refuse_lost(self) -> None:
        for address, value, reason, is_used, is_lazy in self._lost:
            own = address.get()
            if type(value) is Shipped:
                kind, is_there = value.kind, kind_of(own) == value.kind
            else:
                kind, is_there = reason or type(value).__name__, role_of(own) == reason != ""
            if is_used and not is_there and not (is_lazy and (own is MISSING or not own)):
                raise WorkerError(
                    f"The script has set {address}, which the loading code uses, to a value that "
                    f"can't be sent to the workers: {kind}"
                    f"{f', {reason}' if reason and reason != kind else ''}. Set it in setup(), "
                    "or at the top of its module, or pass num_workers=0."
                )
        self._lost = []


def _definition(address: Address) -> tuple[bytes, str]:
    """The text that assigns this variable, and its name. For an attribute, that of its class."""
    owner = address.owner()
    is_instance = not isinstance(owner, (type, types.ModuleType, dict, list, tuple))
    return text_of(type(owner).__module__ if is_instance else address.module), address.names[-1]


def linked(address: Address) -> Any:
    """A pickle calls it in place of a module's value, so that this stays one object."""
    module = importlib.import_module(address.module)
    if not address.names:
        return vars(module)
    Values.current.apply_one(address)
    return functools.reduce(getattr, address.names, module)
