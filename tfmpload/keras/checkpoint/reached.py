"""Finds the state that a model reaches, beyond the variables that Keras lists for it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfmpload.keras import backends
from tfmpload.script import files
from tfmpload.script.kinds import Kinds
from tfmpload.script.walk import ATOMS, LONG, Entries, Reach, attributes_of

_MOST_VISITS = 2_000_000
_SAMPLED = 1024
_BACKEND = backends.current()
_Optimizer = keras.optimizers.Optimizer
_STATE = (keras.Variable, _Optimizer, *_BACKEND.variable_types)
# They hold no state of the model's, and lead to much else.
_DEAD_ENDS = (
    *_STATE,
    keras.KerasTensor,
    keras.callbacks.Callback,
    keras.DTypePolicy,
    keras.InputSpec,
    *_BACKEND.dead_ends,
)
# What Keras itself keeps in a layer or model, and what it lists in `variables` anyway.
_KERAS_OWN = re.compile(
    r"_(inbound_nodes|outbound_nodes|tracker|call_\w+|nodes\w*|operations_by_depth|self_\w+|losses)"
    r"|(train|test|predict)_function|history|stop_\w+|built|name"
    r"|_jax_state\w*|_eval_epoch_iterator|_?torch_params|training"
)


class Reached:
    """All that the model's attributes and its own code lead to, each by its path.

    Attributes:
        variables: Those that aren't `known`. An optimizer's are under its path.
        unsaved: For each piece of state that no checkpoint holds, a value that changes with it.
    """

    def __init__(self, model: Any, known: list[Any]) -> None:
        reach = Reach({"model": model}, _entries, _MOST_VISITS)
        self.variables: dict[str, list[Any]] = {}
        self.optimizers: dict[str, Any] = {}
        self.unsaved: dict[str, object] = {}
        seen = {id(each) for variable in known for each in (variable, variable.value)}
        kinds = Kinds()
        # An optimizer's variables go by its path, even if one of them has a shorter one.
        for value, path, _ in sorted(
            reach.visits, key=lambda v: not isinstance(v.value, _Optimizer)
        ):
            if isinstance(value, _Optimizer):
                self.optimizers[path] = value
            if (mark := _BACKEND.mark(value)) is not None:
                self.unsaved[path] = mark
            elif isinstance(value, _STATE):
                own = value.variables if isinstance(value, _Optimizer) else [value]
                own = [each for each in own if id(each) not in seen]
                seen.update(id(part) for each in own for part in (each, plain(each)))
                own = [
                    e if isinstance(e, keras.Variable) else _BACKEND.variable(e, path) for e in own
                ]
                if own := [each for each in own if each is not None]:
                    self.variables[path] = own
            elif isinstance(value, keras.random.SeedGenerator):
                continue  # Its state is a variable.
            elif found := kinds.of(value):
                self.unsaved[path] = repr(found[1].state(found[0]))
            elif files.is_own(str(type(value).__module__)) or value is model:
                for name, attribute in attributes_of(value):
                    if not _KERAS_OWN.fullmatch(name) and (mark := _mark(attribute)) is not None:
                        self.unsaved[f"{path}.{name}"] = mark


def plain(variable: Any) -> Any:
    """The backend's own variable or tensor that it is or has."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def _entries(value: Any) -> Entries | None:
    if issubclass(type(value), _DEAD_ENDS):
        return ()
    if (entries := _BACKEND.entries(value)) is not None:
        return entries
    if isinstance(value, keras.Layer):
        return [pair for pair in attributes_of(value) if not _KERAS_OWN.fullmatch(pair[0])]
    # TensorFlow wraps a layer's dicts and tuples in proxies, which only `isinstance` sees through.
    if isinstance(value, Mapping) and not str(type(value).__module__).startswith("tfmpload"):
        pairs = enumerate(value.items() if _is_read_whole(value, value.values()) else ())
        return [(key if type(key) in ATOMS else place, own) for place, (key, own) in pairs]
    if isinstance(value, (list, tuple)):
        return enumerate(value) if _is_read_whole(value, value) else ()
    return None


def _is_read_whole(container: Any, parts: Any) -> bool:
    """A long one is data, unless it begins with a part of a model."""
    return len(container) <= LONG or isinstance(next(iter(parts)), (keras.Layer, *_STATE))


def _mark(value: Any) -> object:
    if type(value) in ATOMS or isinstance(value, np.generic):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(value.flat[:: value.size // _SAMPLED + 1].tobytes())
    if isinstance(value, (list, dict, set)) or type(value).__name__ == "deque":
        parts = value.values() if isinstance(value, dict) else value
        return len(value), [
            repr(p) for p, _ in zip(parts, range(8), strict=False) if type(p) in ATOMS
        ]
    return None
