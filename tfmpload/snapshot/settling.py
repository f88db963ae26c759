"""Gives the modules that a worker has imported the values that they have in the script.

A worker keeps what its own import has made where that is the same, and where it stands for the
worker itself. It also does for itself whatever is set up on first use.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tfmpload.errors import WorkerError
from tfmpload.script import files
from tfmpload.script.generators import after_each_call
from tfmpload.script.walk import dispatcher_in
from tfmpload.snapshot import per_thread, syntax
from tfmpload.snapshot.importing import text_of
from tfmpload.snapshot.values import (
    HIGH_ADDRESS,
    MISSING,
    Address,
    Registration,
    Setting,
    Shipped,
    kind_of,
    role_of,
)

_is_own: dict[Address, bool] = {}  # Whether the worker keeps its own value. Decided at the import.
_lock = threading.RLock()


class Link(NamedTuple):
    """Stands in a pickle for a module's value, so that it stays one object in the worker."""

    address: Address

    def __reduce__(self) -> Any:
        return _linked, (self.address,)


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
        self._kept: set[int] = set()
        self._lost: list[Setting] = []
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
        # Until the job is there, a module may be imported that needs such a name.
        while self._is_unpickled and self._deleted:
            if (address := self._deleted.pop()).get() is not MISSING:
                delattr(address.owner(), address.names[-1])
        if self._is_set_up:
            self._refuse_lost()

    def begin(self) -> None:
        """Call it once the job has been unpickled."""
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
        elif _is_own.setdefault(address, self._stands_for_this_process(setting, own)):
            return
        elif type(value) is Shipped:
            self._settle_object(setting, own, in_place or not files.is_own(address.module))
        elif type(own) is type(value) and own == value:
            return
        elif setting.is_lazy and (not own or own == -1):
            self._postponed[address] = own, setting
            after_each_call[:] = [self._after_first_use]
        elif setting.role == "address" and (value >= HIGH_ADDRESS or _may_be_from_c(address)):
            self._lost.append(setting)
        else:
            self._set(setting, value)

    def finish(self) -> None:
        """Call it after `setup`, which may have made the values that could not travel."""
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
                del self._postponed[setting.address], _is_own[setting.address]
                again.append(setting._replace(is_lazy=False))
            for setting in again:
                self.settle(setting, in_place=True)
            if not self._postponed:
                after_each_call.clear()
            return len(self._given) > before

    def _settle_object(self, setting: Setting, own: Any, in_place: bool) -> None:
        value: Shipped = setting.value
        # The worker has one object under two names here, and the other has given it its parts.
        is_taken = value.parts and id(own) in self._kept and not per_thread.is_holder(own)
        self._kept.add(id(own))
        if value.parts is not None and kind_of(own) == value.kind and not is_taken:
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

    def _stands_for_this_process(self, setting: Setting, own: Any) -> bool:
        """Whether the module computes the value from its process, as it does a pid or a device."""
        role = setting.role
        if setting.address in _is_own or not (role or (setting.value is True and own is False)):
            return False
        address = setting.address.variable() if role else setting.address
        owner, name = address.owner(), address.names[-1]
        is_instance = not isinstance(owner, (type, types.ModuleType, dict, list, tuple))
        module = type(owner).__module__ if is_instance else address.module
        if not role:  # Another module may have worked it out, under the same name.
            is_alias = any(is_own and each.names[-1] == name for each, is_own in _is_own.items())
            return is_alias or syntax.asks_for_accelerator(text_of(module), name)
        if role == "cpu" or role_of(own) != ("cpu" if role == "accelerator" else role):
            return False
        if type(own) is int and own in self._descriptors:
            return False
        is_pointer = role == "address" and own >= HIGH_ADDRESS
        return is_pointer or syntax.is_computed(text_of(module), name)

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


def _may_be_from_c(address: Address) -> bool:
    """A low number counts as a pointer only if its module computes it and can call C."""
    text, name = text_of(address.module), address.variable().names[-1]
    packages = {full.partition(".")[0] for full, _ in syntax.imports(text)}
    return bool(packages & {"ctypes", "cffi"}) and syntax.is_computed(text, name)


def _linked(address: Address) -> Any:
    module = importlib.import_module(address.module)
    if not address.names:
        return vars(module)
    Values.current.apply_one(address)
    return functools.reduce(getattr, address.names, module)
