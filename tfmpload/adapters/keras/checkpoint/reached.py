"""Finds the state that a model reaches, beyond the variables that Keras lists for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

from tfmpload.adapters.keras import backends
from tfmpload.adapters.keras.internals import KERAS_OWN
from tfmpload.script.walk import ATOMS, LONG, Entries, Reach, attributes_of

_MOST_VISITS = 2_000_000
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


class Reached:
    """All that the model's attributes and its own code lead to, each by its path.

    Attributes:
        variables: Those that aren't `known`. An optimizer's are under its path.
        ids: Those of all variables, and of the backend's own inside them.
    """

    def __init__(self, model: Any, known: list[Any]) -> None:
        self.reach = Reach({"model": model}, entries_of, _MOST_VISITS)
        self.ids = {id(each) for variable in known for each in (variable, variable.value)}
        self.variables = variables_in(self.reach, self.ids)


def variables_in(reach: Reach, seen: set[int]) -> dict[str, list[Any]]:
    """Those whose ids are not in `seen`, to which they are added."""
    found = {}
    buffers = _BACKEND.buffer_ids(visit.value for visit in reach.visits)
    # An optimizer's variables go by its path, even if one of them has a shorter one.
    for value, path, _ in sorted(reach.visits, key=lambda v: not isinstance(v.value, _Optimizer)):
        if not isinstance(value, _STATE):
            continue
        own = []
        for each in value.variables if isinstance(value, _Optimizer) else [value]:
            is_keras = isinstance(each, keras.Variable)
            variable = each if is_keras else _BACKEND.variable(each, is_buffer=id(each) in buffers)
            if id(each) not in seen and variable is not None:
                seen.update((id(each), id(plain(each))))
                own.append(variable)
        if own:
            found[path] = own
    return found


def plain(variable: Any) -> Any:
    """The backend's own variable or tensor that it is or has."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def entries_of(value: Any) -> Entries | None:
    if issubclass(type(value), _DEAD_ENDS):
        return ()
    if (entries := _BACKEND.entries(value)) is not None:
        return entries
    if isinstance(value, keras.Layer):
        return [pair for pair in attributes_of(value) if not KERAS_OWN.fullmatch(pair[0])]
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
