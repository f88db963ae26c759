"""Lends the script's per-thread values to a thread that reads the loader on its behalf.

Under `fit`, a pass begins on one of TensorFlow's threads. That has none of the context variables,
thread-local values and options such as `np.seterr` of the thread that has called `fit`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfmpload.script.walk import Entries, Reach
from tfmpload.snapshot import configuration, importing, per_thread
from tfmpload.snapshot.usage import Usage

T = TypeVar("T")

_SHORT = 32  # A longer container is data, and is not searched.

_Held = list[tuple[Any, str, dict[str, Any]]]  # Each holder with its name and its entries.


class _Noted:
    """What the calling thread has in these holders, and in the libraries."""

    def __init__(self, parts: Mapping[str, Any], holders: list[tuple[Any, str]]) -> None:
        self.thread, self._parts = threading.get_ident(), parts
        self.options = configuration.read(configuration.PER_THREAD)
        entries = [(holder, name, per_thread.entries(holder)) for holder, name in holders]
        self.values: _Held = [each for each in entries if each[-1]]

    @functools.cached_property
    def settings(self) -> _Held:
        """The values without the caches: a connection may work only on its own thread."""
        if not self.values:
            return []
        usage = Usage(self._parts, importing.snapshot({}))
        return [(*each[:2], usage.thread_settings(*each)) for each in self.values]


class ScriptThread:
    """Until `follow_caller` is called, each thread acts for itself."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._holders: dict[int, tuple[Any, str]] = {}
        self._noted: _Noted | None = None

    def add_holders(self, reach: Reach) -> None:
        for value, path, _ in reach.visits:
            if per_thread.is_holder(value):
                self._holders.setdefault(id(value), (value, path.rpartition(".")[2]))

    def follow_caller(self) -> None:
        """From now on, other threads read with the values that this one has now."""
        self.add_holders(Reach(self._parts, _without_data))
        self._noted = _Noted(self._parts, list(self._holders.values()))

    def follow_nobody(self) -> None:
        self._noted = None

    def call(self, function: Callable[[], T], *, loads: bool = False) -> T:
        """Calls it with the script's values. One that `loads` gets none of the script's caches."""
        if (noted := self._noted) is None or noted.thread == threading.get_ident():
            return function()
        with contextlib.ExitStack() as undo:
            for holder, _, entries in noted.settings if loads else noted.values:
                for name, value in entries.items():
                    undo.callback(_lend(holder, name, value))
            own_options = configuration.swap_for_thread(noted.options)
            undo.callback(configuration.swap_for_thread, own_options)
            return function()


def _without_data(value: Any) -> Entries | None:
    return () if type(value) in (list, tuple, dict) and len(value) > _SHORT else None


def _lend(holder: Any, name: str, value: Any) -> Callable[[], object]:
    """Sets the value on this thread, and returns a function that undoes that."""
    if type(holder) is contextvars.ContextVar:
        return functools.partial(holder.reset, holder.set(value))
    own = threading.local.__getattribute__(holder, "__dict__")
    undo = functools.partial(own.update, {name: own[name]}) if name in own else None
    own[name] = value
    return undo or functools.partial(own.pop, name, None)
