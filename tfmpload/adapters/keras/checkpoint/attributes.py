"""Python state that training changes, such as a counter in a callback or in a layer.

Only what has changed since `fit` began is saved. So a constant costs no room, and one that the
script has edited since keeps its new value.
"""

from __future__ import annotations

import argparse
import functools
import operator
import random
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfmpload.adapters.keras import backends
from tfmpload.adapters.keras.checkpoint import training_state, values
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.adapters.keras.checkpoint.reached import Reached, entries_of, variables_in
from tfmpload.adapters.keras.internals import KERAS_OWN, SET_BY_FIT
from tfmpload.errors import without_secrets
from tfmpload.script import files
from tfmpload.script.kinds import Kinds
from tfmpload.script.notices import logger
from tfmpload.script.walk import ATOMS, LONG, Reach, Visit, attributes_of, codes_in, operands

_BACKEND = backends.current()
_MISSING: Any = object()
_FRAMEWORKS = ("builtins", "keras", "tensorflow", "torch", "jax", "flax", "tfmpload")
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class _Slot(NamedTuple):
    """One place that holds a value."""

    holder: Any
    read: Callable[[], Any]
    assign: Callable[[Any], object]
    is_copy: bool = False  # `read` makes a new object each time.
    is_variable: bool = False  # A resume that has no place for it is refused.


class _Start(NamedTuple):
    holder: Any
    value: Any
    mark: object


class Attributes:
    """For one `fit`. Make it once the other callbacks have begun, and before a restore."""

    def __init__(self, callbacks: list[Any], reached: Reached) -> None:
        self._callbacks = callbacks
        found = _Found(reached, callbacks)
        self._starts = {path: _start_of(slot) for path, slot in found.slots.items()}
        self._objects = found.objects
        self._holders = {id(each): each for each in found.objects.values()}  # Seen before.
        self._paths = {  # Of the objects that a resumed script will have made by itself.
            id(each): path
            for path, each in found.objects.items()
            if not isinstance(each, (*values.CONTAINERS, type))
        }
        self._changed: set[str] = set()
        self._unsavable: dict[str, object] = {}
        self._told: set[str] = set()
        self._guards: set[str] = set()

    def note_new_objects(self, reached: Reached) -> None:
        """Those that the first step has built."""
        self.read(reached)

    def keep_saving(self, saved: State) -> None:
        """What an earlier `fit` has changed is state, even if this one leaves it alone."""
        self._changed.update(saved)

    def read(self, reached: Reached) -> State:
        found, saved, failed = _Found(reached, self._callbacks), {}, {}
        covered: set[int] = set()  # What has been saved whole.
        earlier, set_up = set(self._changed), set()
        for path, slot in found.slots.items():
            if id(slot.holder) in covered or (value := slot.read()) is _MISSING:
                continue
            if not self._has_changed(path, slot, value):
                continue
            try:
                saved[path] = {"value": values.encode(value, self._paths, seen := set[int]())}
            except (values.Unsavable, RuntimeError):  # Another thread may be changing it.
                if isinstance(value, values.CONTAINERS):
                    failed[path] = values.mark(value)
                if path not in earlier:
                    set_up.add(id(slot.holder))
                continue
            covered |= seen
            if slot.is_variable:
                saved[path]["is_variable"] = True
            elif not slot.is_copy and (start := self._starts.get(path)):
                saved[path]["in_place"] = start.value is value
        self._holders |= {id(each): each for each in found.objects.values()}
        self._tell_of(failed, saved)
        # A flag that was set along with an open file, say, would keep a resume from opening it.
        self._guards.update(
            path
            for path in saved.keys() - earlier
            if type(saved[path]["value"]) is bool and id(found.slots[path].holder) in set_up
        )
        return {path: entry for path, entry in saved.items() if path not in self._guards}

    def check(self, saved: State, reached: Reached) -> None:
        """Raises StatusError unless all that must be restored can be."""
        found = _Found(reached, self._callbacks)
        wanted = {path: each for path, each in saved.items() if _root(path) in found.roots}
        lost = [path for path in wanted if found.slot(path) is None]
        if variables := [path for path in lost if wanted[path].get("is_variable")]:
            raise training_state.no_place_for(variables)
        for path in wanted.keys() - lost:
            values.decode(wanted[path]["value"], found.objects | self._objects, fills=False)
        if lost:
            text = "The checkpoint has %s, which the script no longer reaches."
            logger.warning(text, training_state.listed(lost))

    def assign(self, saved: State, reached: Reached) -> None:
        self.keep_saving(saved)
        found = _Found(reached, self._callbacks)
        objects = found.objects | self._objects
        for path, entry in saved.items():
            if (slot := found.slot(path)) is not None:
                value, own = values.decode(entry["value"], objects, fills=True), slot.read()
                if own is not value and not (entry.get("in_place") and values.fill(own, value)):
                    slot.assign(value)

    def _has_changed(self, path: str, slot: _Slot, value: Any) -> bool:
        start = self._starts.get(path)
        is_new = id(slot.holder) not in self._holders
        if is_new and (start is None or start.holder is not slot.holder):
            self._starts[path] = _start_of(slot)  # Such as a layer that the first step has built.
            if slot.is_variable:  # The script makes it anew, so it carries nothing over.
                self._changed.discard(path)
        elif path not in self._changed and (start is None or start.mark != values.mark(value)):
            self._changed.add(path)
        return path in self._changed

    def _tell_of(self, failed: dict[str, object], saved: State) -> None:
        """A container that is only filled at the first step holds no state."""
        paths = [
            path
            for path, mark in failed.items()
            if self._unsavable.setdefault(path, mark) != mark
            and path not in self._told
            and not any(other.startswith(f"{path}.") for other in saved)
        ]
        if paths:
            self._told.update(paths)
            logger.warning(
                "Training has changed %s, which a checkpoint can't hold. If the training depends "
                "on it, keep it in numbers and arrays, or give a callback a state_dict for it.",
                training_state.listed(paths),
            )


class _Found:
    """The slots that the model and the callbacks reach now, each by its path."""

    def __init__(self, reached: Reached, callbacks: list[Any]) -> None:
        self.slots: dict[str, _Slot] = {}
        self.objects: dict[str, Any] = {}
        self._kinds, self._open = Kinds(), set[int]()
        self._seen = {id(visit.value) for visit in reached.reach.visits}
        reaches = {"model": reached.reach}
        for name, callback in _named(callbacks):
            others = {id(each) for each in callbacks if each is not callback}
            reaches[name] = Reach({name: callback}, functools.partial(self._entries, others))
        self.roots = set(reaches)
        self._names = {name for reach in reaches.values() for name in reach.names}
        self._seen = set()
        variable_ids = set(reached.ids)
        for root, reach in reaches.items():
            for visit in reach.visits:
                if id(visit.value) not in self._seen:
                    self._seen.add(id(visit.value))
                    self._add(root, visit)
            for path, own in variables_in(reach, variable_ids).items():
                for number, each in enumerate(own):
                    holder = getattr(each, "tensor", each)
                    slot = _Slot(holder, each.numpy, each.assign, is_copy=True, is_variable=True)
                    self.slots[f"{_under(root, path)}:{number}"] = slot
                    self.objects[f"{_under(root, path)}:{number}"] = holder
        if "random" in self._names:
            self.slots["model:random"] = _Slot(random, random.getstate, random.setstate, True)
            state = functools.partial(np.random.get_state, legacy=False)
            self.slots["model:numpy.random"] = _Slot(np.random, state, np.random.set_state, True)
            self.objects |= {"random": random, "numpy.random": np.random}

    def slot(self, path: str) -> _Slot | None:
        """Also for an attribute that training will add."""
        place, _, name = path.rpartition(".")
        holder = self.objects.get(place)
        if path in self.slots or holder is None or isinstance(holder, values.CONTAINERS):
            return self.slots.get(path)
        return _attribute(holder, name) if name.isidentifier() else None

    def _entries(self, other_callbacks: set[int], value: Any) -> Any:
        """From a callback, the walk enters no library that has nothing to do with training."""
        if id(value) in self._seen or id(value) in other_callbacks:
            return ()
        if isinstance(value, keras.callbacks.Callback):
            return [pair for pair in attributes_of(value) if pair[0] not in SET_BY_FIT]
        module = str(type(value).__module__)
        is_entered = _is_framework(type(value)) or files.is_own(module) or files.is_standard(module)
        return entries_of(value) if is_entered or isinstance(value, (type, keras.Layer)) else ()

    def _add(self, root: str, visit: Visit) -> None:
        value, path = visit.value, _under(root, visit.path)
        if without_secrets(path) != path:  # A dict's key may be a URL.
            return
        if isinstance(value, type):
            self.objects[values.class_path(value)] = value
        self.objects[path] = value
        if access := _BACKEND.inner_state(value):
            name = f"{path}:{type(value).__name__}"
            self.slots[name] = _Slot(value, *access, is_copy=True, is_variable=True)
            self._open.update(map(id, _BACKEND.rate_groups(value)))
        elif isinstance(value, types.FunctionType):
            if files.is_own(value.__globals__.get("__name__", "")):
                self._add_function(root, path, value)
        elif str(type(value).__module__).partition(".")[0] in ("keras", "tensorflow") and (
            self._kinds.of(value)
        ):
            pass  # Its state is a variable.
        elif generator := self._kinds.of(value):
            own, kind = generator
            access = functools.partial(kind.state, own), functools.partial(kind.restore, own)
            self.slots[f"{path}:state"] = _Slot(value, *access, is_copy=True)
        elif isinstance(value, (dict, list, tuple)):
            if id(value) in self._open or visit.holder is None:
                self._add_entries(path, value)
        elif _is_stateful_helper(value):
            for key in value.state_dict():
                self.slots[f"{path}:{key}"] = _in_state_dict(value, key)
        else:
            for name in self._attribute_names(value):
                self._put(f"{path}.{name}", _attribute(value, name))

    def _put(self, path: str, slot: _Slot) -> None:
        if without_secrets(path) == path:
            self.slots[path] = slot
            self._open.add(id(slot.read()))

    def _add_function(self, root: str, path: str, function: types.FunctionType) -> None:
        """Its `nonlocal` and `global` names. A list that it appends to is taken for a log."""
        cells, scope = _assigned_by(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            read = functools.partial(_content_of, cell)
            self._open.add(id(read()))
            if name in cells:
                assign = functools.partial(setattr, cell, "cell_contents")
                self._put(f"{path}:{name}", _Slot(function, read, assign))
        names, module = function.__globals__, function.__globals__.get("__name__")
        for name in scope:
            read = functools.partial(names.get, name, _MISSING)
            slot = _Slot(function, read, functools.partial(operator.setitem, names, name))
            self._put(f"{root}/{module}:{name}", slot)

    def _add_entries(self, path: str, container: Any) -> None:
        if len(container) > LONG:
            return
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            self._open.add(id(value))
            if type(key) in ATOMS and not isinstance(container, tuple):
                read = functools.partial(_entry_of, container, key)
                assign = functools.partial(operator.setitem, container, key)
                self._put(f"{path}.{key}", _Slot(container, read, assign))

    def _attribute_names(self, value: Any) -> list[str]:
        """Keras and torch keep their own books in a layer. What the user's code names is state."""
        kind: Any = type(value)
        if isinstance(value, (type, types.ModuleType)):
            module = value.__module__ if isinstance(value, type) else value.__name__
            names = self._names if files.is_own(str(module)) else set()
        elif isinstance(value, keras.callbacks.Callback):
            names = set() if _is_framework(kind) else self._names | _names_in(kind)
            names = names - set(SET_BY_FIT)
        elif isinstance(value, keras.Layer):
            names = self._names | _names_in(kind)
        elif files.is_own(str(kind.__module__)) or isinstance(value, _NAMESPACES):
            names = self._names
        else:
            names = (
                self._names
                if _is_framework(kind) and not files.is_standard(kind.__module__)
                else set()
            )
        own = [name for name, _ in attributes_of(value) if name in names and name[:2] != "__"]
        if isinstance(value, keras.Layer):
            own = [name for name in own if not KERAS_OWN.fullmatch(name)]
            own += ["trainable"] * ("trainable" in self._names)
        return own


def _named(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    """A callback with a `state_dict` has said itself what its state is."""
    count: Counter[str] = Counter()
    for each in callbacks:
        is_ours = type(each).__module__.startswith("tfmpload.")
        if not is_ours and not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            count[name := type(each).__name__] += 1
            yield f"{name} {count[name]}", each


def _under(root: str, path: str) -> str:
    """The path of a global or a class doesn't say from where it was reached."""
    return path if path == root or path.startswith(f"{root}.") else f"{root}/{path}"


def _root(path: str) -> str:
    return path.replace("/", ".").replace(":", ".").partition(".")[0]


def _start_of(slot: _Slot) -> _Start:
    value = slot.read()
    return _Start(slot.holder, None if slot.is_copy else value, values.mark(value))


def _attribute(holder: Any, name: str) -> _Slot:
    def assign(value: Any) -> None:
        if isinstance(holder, (type, keras.Layer)):
            setattr(holder, name, value)
        else:
            object.__setattr__(holder, name, value)

    return _Slot(holder, lambda: getattr(holder, name, _MISSING), assign)


def _in_state_dict(holder: Any, key: str) -> _Slot:
    def assign(value: Any) -> None:
        holder.load_state_dict({**holder.state_dict(), key: value})

    return _Slot(holder, lambda: holder.state_dict().get(key, _MISSING), assign, is_copy=True)


def _is_stateful_helper(value: Any) -> bool:
    """Such as torch's schedulers and its gradient scaler, but no module and no dataset."""
    has = functools.partial(hasattr, type(value))
    is_other = any(map(has, ("__iter__", "__getitem__", "named_buffers")))
    return has("state_dict") and has("load_state_dict") and not is_other


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _entry_of(container: Any, key: Any) -> Any:
    has = key in container if isinstance(container, dict) else key < len(container)
    return container[key] if has else _MISSING


def _is_framework(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _FRAMEWORKS


@functools.lru_cache(1024)
def _names_in(kind: type) -> set[str]:
    """Those that a class's own methods mention, also if it is an installed library's."""
    bases = [base for base in kind.__mro__ if not _is_framework(base)]
    methods = [each for base in bases for each in vars(base).values()]
    codes = [each.__code__ for each in methods if isinstance(each, types.FunctionType)]
    return {name for code in codes for inner in codes_in(code) for name in inner.co_names}


@functools.lru_cache(4096)
def _assigned_by(code: types.CodeType) -> tuple[set[str], list[str]]:
    """The names in its closure that the code assigns to, and the global ones."""
    cells = {name for inner in codes_in(code) for name in operands(inner, "STORE_DEREF")}
    return cells, [name for inner in codes_in(code) for name in operands(inner, "STORE_GLOBAL")]
