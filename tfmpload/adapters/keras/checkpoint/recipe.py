"""Digests of what the script asks for, to tell a run that is repeated from the next of a sweep.

They must be equal in each run of one script. So they leave out what may vary by itself: names that
Keras has numbered, paths, generators, and the insides of libraries. The status checks the data.
"""

from __future__ import annotations

import argparse
import dis
import functools
import hashlib
import itertools
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil

from tfmpload.adapters.keras import backends, internals
from tfmpload.adapters.keras.checkpoint.reached import Reached
from tfmpload.adapters.keras.internals import KERAS_OWN, SET_BY_FIT
from tfmpload.loader import Loader, port_of
from tfmpload.script import files
from tfmpload.script.walk import (
    LONG,
    Entries,
    Reach,
    Visit,
    attributes_of,
    closure_of,
    codes_in,
    operands,
)
from tfmpload.snapshot.importing import InFile
from tfmpload.sources.content import content_digest

Recipe = dict[str, str]
Recipes = list[dict[str, Any]]  # Each has the `digests` that hold up to its `epochs`.

MODEL, SCHEDULE = "model", "schedule"
OF_DATA = ("loading code", "batch size or steps")
NO_NEWS = ("learning rate", "seed")  # A resume tells of the one, and replaces the other.

_OF_CODE = ("model's code", SCHEDULE, "loading code")  # Bytecode differs between Pythons.
_NOT_SETTINGS = {"name", "module", "registered_name", "shared_object_id", "build_config", "code"}
_NOT_SETTINGS |= {"inbound_nodes", "input_layers", "output_layers", "params"}
_DEEPEST = 8
_MUTATORS = {"append", "extend", "insert", "pop", "clear"}
# They mention all of an object's attributes, and run neither in a step nor in a load.
_NOT_IN_TRAINING = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__"}
_NOT_IN_TRAINING |= {"__setattr__", "__delattr__", "__getstate__", "__setstate__", "get_config"}
_PLATEAU = ("monitor", "factor", "patience", "min_delta", "cooldown", "min_lr")


def recipe_of(
    fit: internals.Fit, reached: Reached, loader: Loader, rates: dict[str, float]
) -> Recipe:
    model, port = fit.model, port_of(loader)
    values = [visit.value for visit in reached.reach.visits]
    groups = [group for each in values for group in backends.current().rate_groups(each)]
    optimizers = [_optimizer(each) for each in values if isinstance(each, keras.Optimizer)]
    maps = {f"map {n}": each for n, (each, _) in enumerate(internals.map_functions(fit.data))}
    parts = {
        MODEL: _layers(model),
        "model's code": _model_code(reached.reach),
        "loss": _settings([getattr(model, "loss", None), fit.class_weight]),
        "optimizer": [optimizers, [_settings(group | {"lr": 0}) for group in groups]],
        "learning rate": list(rates.values()),
        SCHEDULE: list(filter(None, map(_schedule, fit.callbacks))),
        "seed": internals.script_seed(),
        "batch size or steps": [port.batch_size, fit.steps_per_epoch],
        "loading code": _code({**port.parts, **maps}),
    }
    digests = {k: hashlib.sha256(ascii(v).encode()).hexdigest()[:16] for k, v in parts.items()}
    context = {"python": sys.implementation.cache_tag, "keras": keras.__version__}
    return digests | {key: str(own) for key, own in (context | {"built": model.built}).items()}


def with_run(recipes: Recipes, epochs: int, own: Recipe) -> Recipes:
    """A script may train a folder in stages, and repeat the first of them after a restart."""
    earlier = [each for each in recipes if each["epochs"] < epochs]
    if earlier and earlier[-1]["digests"] == own:
        earlier.pop()
    return [*earlier, {"epochs": epochs, "digests": own}]


def differences(recipes: Recipes, epochs: int, own: Recipe) -> list[str]:
    """The parts that are known to differ. Another Python or Keras writes some of them otherwise."""
    saved = next((each for each in recipes if each["epochs"] >= epochs), recipes[-1])["digests"]
    depends = {
        "python": _OF_CODE,
        "keras": (MODEL, "loss", "optimizer"),
        "built": (MODEL, "model's code"),  # Building may add layers.
    }
    unknown = {part for key, parts in depends.items() if saved[key] != own[key] for part in parts}
    known = [key for key in own if key not in depends and key not in unknown]
    return [key for key in known if saved.get(key, own[key]) != own[key]]


def _schedule(callback: Any) -> object:
    """None for a callback that sets no learning rate."""
    if isinstance(callback, keras.callbacks.ReduceLROnPlateau):
        return _settings([getattr(callback, name) for name in _PLATEAU])
    if isinstance(callback, keras.callbacks.LearningRateScheduler):
        return _code({"schedule": callback.schedule})
    reach = Reach({"callback": callback}, _entries_of)
    codes = _codes(reach)
    assigned = {name for code in codes for name in operands(code, "STORE_ATTR")}
    if "learning_rate" in assigned or {"learning_rate", "assign"} <= reach.names:
        return _code({"callback": callback})
    return None


def _layers(model: Any) -> list[object]:
    layers = internals.all_layers(model)
    return [_layer(each) for each in layers if not isinstance(each, keras.layers.InputLayer)]


def _layer(layer: Any) -> object:
    if isinstance(layer, keras.layers.TorchModuleWrapper):  # Its config holds its weights.
        return [_public(each, None) for each in layer.module.modules()]
    if isinstance(layer, (keras.Sequential, keras.Function)):  # Its layers are listed too.
        return type(layer).__name__
    return _settings(layer), layer.trainable


def _optimizer(optimizer: Any) -> object:
    """A rate that is a number is compared by itself."""

    def without_rate(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        rest = {key: without_rate(value) for key, value in config.items()}
        return rest | {"learning_rate": 0} if isinstance(rest.get("learning_rate"), float) else rest

    return type(optimizer).__name__, _settings(without_rate(_config(optimizer)))


def _config(value: Any) -> Any:
    try:
        return value.get_config()
    except Exception:  # A class of the user's need not have one.
        return dict(_public(value, None))


def _settings(value: Any, depth: int = 0) -> object:
    """The numbers and words in a value."""
    if type(value) is float and _is_clock(value):
        return "clock"
    if isinstance(value, (np.generic, bool, int, float, type(None))):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, str):
        return "path" if "/" in value or "\\" in value else str.__str__(value)
    if isinstance(value, (types.FunctionType, type)):
        return value.__name__
    if depth < _DEEPEST and isinstance(value, (dict, list, tuple)) and len(value) <= LONG:
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return _unordered(
            (_settings(key), _settings(own, depth + 1))
            for key, own in pairs
            if key not in _NOT_SETTINGS
        )
    if depth < _DEEPEST and _is_of_keras(value):
        return type(value).__name__, _settings(_config(value), depth + 1)
    return type(value).__name__


def _is_clock(value: float) -> bool:
    """Whether it is a time at which this process has been running, to many digits."""
    if value < 1 or len(repr(value)) < 10:
        return False
    age = time.time() - psutil.Process().create_time() + 1
    return any(0 <= now() - value <= age for now in (time.time, time.monotonic, time.perf_counter))


def _is_of_keras(value: Any) -> bool:
    is_derived = any(str(base.__module__).startswith("keras.") for base in type(value).__mro__)
    return is_derived and hasattr(type(value), "get_config")


def _public(value: Any, names: set[str] | None) -> list[tuple[str, object]]:
    """Its plain attributes: those with these names, or all that are public."""
    return [
        (name, _settings(own))
        for name, own in attributes_of(value)
        if (name[:1] != "_" if names is None else name in names)
        and name != "training"
        and _is_constant(own)
    ]


def _is_constant(value: Any) -> bool:
    """A list or a dict may be a log or a cache."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value[:LONG]))
    return isinstance(value, (np.generic, bool, int, float, str, type(None)))


def _model_code(reach: Reach) -> list[object]:
    """Its arrays are left out, because they may be weights that were drawn without a seed."""
    names = {name for name in _names(reach)[0] if not KERAS_OWN.fullmatch(name)}
    return _unordered(_own_part(visit, names) for visit in reach.visits)


def _code(roots: Mapping[str, Any]) -> list[object]:
    """The user's functions that the roots reach, and the settings and tables that those use."""
    reach = Reach(roots, _entries_of)
    names, changing = _names(reach)
    found: list[object] = [_file(each) for each in roots.values() if isinstance(each, InFile)]
    found += [_public(each, None) for each in roots.values() if _is_ours(each)]
    for visit in reach.visits:
        if isinstance(value := visit.value, keras.Layer):
            found.append(_layers(value))
        elif (own := _own_part(visit, names)) is not None:
            found.append(own)
        elif isinstance(value, types.FunctionType):
            found.append(value.__qualname__)
        elif _is_table(visit):
            found += [content_digest(value)] * (visit.path.rpartition(".")[2] not in changing)
        elif callable(value) and not _is_ours(value):  # Such as a library's transform.
            found.append((type(value).__name__, _public(value, None)))
    return _unordered(found)


def _unordered(parts: Iterable[object]) -> list[object]:
    """A dict that was filled from a set has another order in each process."""
    return sorted(filter(None, parts), key=ascii)


def _own_part(visit: Visit, names: set[str]) -> object:
    """For the user's functions, objects and configs: what of them is used. Otherwise None."""
    value, holder = visit.value, visit.holder and visit.holder.value
    if _is_own_function(value):
        return [] if value.__name__ in _NOT_IN_TRAINING else _function(value)
    if isinstance(value, (type, types.ModuleType)):
        module = value.__module__ if isinstance(value, type) else value.__name__
        return _public(value, names) if files.is_own(str(module)) else []
    if isinstance(value, dict) or (isinstance(value, tuple) and callable(holder)):
        return _entries(value, names, is_whole=type(holder) is functools.partial)
    is_namespace = isinstance(value, (types.SimpleNamespace, argparse.Namespace))
    is_own = is_namespace or files.is_own(str(type(value).__module__))
    return _public(value, names) if is_own else None


def _names(reach: Reach) -> tuple[set[str], set[str]]:
    """Those that the user's code only reads, and those that it changes."""
    changing = _changed_by(codes := _codes(reach))
    words = (each for code in codes for each in (*code.co_names, *code.co_consts))
    return {each for each in words if type(each) is str} - changing, changing


def _codes(reach: Reach) -> list[types.CodeType]:
    own = (visit.value for visit in reach.visits if _is_own_function(visit.value))
    functions = (each for each in own if each.__name__ not in _NOT_IN_TRAINING)
    return [code for function in functions for code in codes_in(function.__code__)]


def _changed_by(codes: list[types.CodeType]) -> set[str]:
    """The names of counters, clocks, logs and caches: what the code sets again, or adds to."""
    names = {name for code in codes for name in operands(code, "STORE_ATTR")}
    for code in codes:
        steps = list(dis.Bytecode(code))
        words = [step.argval if type(step.argval) is str else "" for step in steps]
        # `name[key] = value` loads the name and the key just before it stores.
        names.update(words[n - 2] for n, step in enumerate(steps) if step.opname == "STORE_SUBSCR")
        names.update(name for name, method in itertools.pairwise(words) if method in _MUTATORS)
    return names


def _is_table(visit: Visit) -> bool:
    """An array or a list that the user's code holds, such as the rows of a fold."""
    holder, kind = visit.holder and visit.holder.value, type(visit.value)
    is_own = (
        holder is None or _is_own_function(holder) or files.is_own(str(type(holder).__module__))
    )
    is_in_source = visit.path.partition(".")[0] == "source"  # The status checks that.
    is_list = (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not callable(visit.value)
    )
    return is_list and is_own and not is_in_source


def _entries(container: Any, names: set[str], *, is_whole: bool) -> object:
    """Of a config only what the code names, and of a `partial`'s arguments all."""
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    wanted = (pair for pair in pairs if is_whole or pair[0] in names)
    small = wanted if len(container) <= LONG else ()
    return _unordered((_settings(key), _settings(own)) for key, own in small if _is_constant(own))


def _entries_of(value: Any) -> Entries | None:
    """Of other libraries' objects, the walk enters only transforms and datasets."""
    if isinstance(value, keras.callbacks.Callback):
        return [pair for pair in attributes_of(value) if pair[0] not in SET_BY_FIT]
    if isinstance(value, (keras.Layer, keras.Variable, keras.Metric)):
        return ()
    module = str(type(value).__module__)
    is_part = callable(value) or hasattr(type(value), "__getitem__")
    return None if is_part or files.is_own(module) or files.is_standard(module) else ()


def _is_ours(value: Any) -> bool:
    return str(type(value).__module__).startswith("tfmpload.") and callable(value)


def _is_own_function(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType)
    return is_function and files.is_own(value.__globals__.get("__name__", ""))


def _function(function: Any) -> object:
    """Its code without line numbers or docstring, and the constants that it reads."""
    codes = list(codes_in(function.__code__))
    written = {name for code in codes for name in operands(code, "STORE_GLOBAL", "STORE_DEREF")}
    names = sorted({name for code in codes for name in operands(code, "LOAD_GLOBAL")} - written)
    used = [function.__globals__.get(name) for name in names]
    used += [value for name, value in closure_of(function) if name not in written]
    used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    text = [(code.co_code, code.co_names, list(_literals(code, function))) for code in codes]
    return text, [_settings(each) for each in used if _is_constant(each)]


def _literals(code: types.CodeType, function: Any) -> Iterator[object]:
    for each in code.co_consts:
        if isinstance(each, frozenset):
            yield sorted(map(repr, each))
        elif not isinstance(each, types.CodeType) and each != function.__doc__:
            yield _settings(each)


def _file(function: InFile) -> object:
    return function.name, hashlib.sha256(Path(function.path).read_bytes()).hexdigest()
