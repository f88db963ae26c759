"""What a model and its callbacks remember from step to step, as arrays and back."""

from __future__ import annotations

import copy
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tfmpload.adapters.keras import backends, internals
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.adapters.keras.checkpoint.reached import Reached, plain
from tfmpload.errors import StatusError
from tfmpload.script.notices import logger

Named = list[tuple[str, Any]]


def reached_by(model: Any) -> Reached:
    return Reached(model, [each for _, each in _variables(model) + _metrics(model)])


def read_model(model: Any, reached: Reached) -> State:
    seed, named = internals.global_seed(), _variables(model)
    variables = _read(model, named, model.non_trainable_variables)
    trainable = set(map(id, model.trainable_variables))
    for entry, (_, variable) in zip(variables, named, strict=True):
        if id(variable) in trainable:
            entry["trainable"] = True
    return {
        "variables": variables,
        "metrics": _read(model, _metrics(model), model.metrics_variables),
        "reached": {path: _read(model, own, []) for path, own in _named(reached).items()},
        "global_seed": None if seed is None else seed.numpy(),
        "backend_random": backends.current().random_state(),
    }


def prepare_model(model: Any, state: State, first_batch: Callable[[], Any]) -> None:
    """Makes the variables that the first step would. Raises StatusError unless the state fits."""
    saved, own = state.get("reached", {}), _named(reached_by(model))
    if _difference(
        state["variables"] + state["metrics"], _variables(model) + _metrics(model)
    ) or any(_difference(entries, own.get(path, [])) for path, entries in saved.items()):
        _build(model, first_batch)
        own = _named(reached_by(model))
    if difference := _difference(state["variables"], _variables(model)):
        raise StatusError(f"It is of another model or optimizer: {difference}.")
    for path in sorted(saved.keys() & own.keys()):
        if difference := _difference(saved[path], own[path]):
            raise StatusError(f"It is of another model or optimizer: in {path}, {difference}.")
    if unused := sorted(saved.keys() - own.keys()):
        raise no_place_for(unused)
    if missing := sorted(own.keys() - saved.keys()):
        logger.warning("The checkpoint has nothing for %s, which starts afresh.", listed(missing))


def no_place_for(paths: list[str]) -> StatusError:
    return StatusError(
        f"It has values for {listed(paths)}, and the script has no such variable as training "
        "begins. Keep each variable under its name, and make it before the first step."
    )


def assign_variables(model: Any, state: State) -> None:
    _assign(model, state["variables"], _variables(model))
    for path, own in _named(reached_by(model)).items():
        if path in state.get("reached", {}):
            _assign(model, state["reached"][path], own)
    if state["global_seed"] is not None:
        internals.global_seed(create=True).assign(state["global_seed"])
    if state.get("backend_random") is not None:
        backends.current().set_random_state(state["backend_random"])


def listed(paths: list[str]) -> str:
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")


def assign_metrics(model: Any, state: State) -> None:
    if difference := _difference(state["metrics"], _metrics(model)):
        warnings.warn(
            f"The checkpoint has other metrics: {difference}. "
            "This epoch's logs will cover only the steps from here on.",
            stacklevel=2,
        )
    else:
        _assign(model, state["metrics"], _metrics(model))


def read_callbacks(callbacks: list[Any]) -> State:
    states = {}
    for key, callback, names in _stateful(callbacks):
        if names:
            states[key] = {name: getattr(callback, name, None) for name in names}
        else:
            states[key] = copy.deepcopy(callback.state_dict())
    return states


def assign_callbacks(callbacks: list[Any], states: State) -> None:
    for key, callback, names in _stateful(callbacks):
        if key not in states:
            continue
        state = copy.deepcopy(states[key])
        if not names:
            callback.load_state_dict(state)
            continue
        if state.get("best") is not None:
            internals.settle_monitor(callback)
        vars(callback).update(state)


def has_stopped_early(callbacks: list[Any], states: State) -> bool:
    return any(
        "stopped_epoch" in names
        and (state := states.get(key)) is not None
        and state["stopped_epoch"] > 0
        and state["wait"] >= max(callback.patience, 1)
        for key, callback, names in _stateful(callbacks)
    )


def _stateful(callbacks: list[Any]) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Each with a key that outlasts a change of their order, and its attributes, if known."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        kinds = [
            (k, names) for k, names in internals.CALLBACK_STATE.items() if isinstance(callback, k)
        ]
        if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
            kinds.append((type(callback), ()))
        for kind, names in kinds:
            key = f"{kind.__name__} {getattr(callback, 'monitor', '')}".strip()
            seen[key] += 1
            yield f"{key} {seen[key]}", callback, names


def _variables(model: Any) -> Named:
    # `variables` has the seeds of Dropout and its like, which `weights` leaves out.
    named = _plainly_named(model.variables)
    for _, optimizer in sorted(vars(model).items()):  # A GAN has more than one.
        if isinstance(optimizer, keras.optimizers.Optimizer):
            named += [(type(optimizer).__name__, each) for each in optimizer.variables]
    return named


def _named(reached: Reached) -> dict[str, Named]:
    """The path says what they are, and a `tf.Variable`'s name says little."""
    return {path: [("variable", each) for each in own] for path, own in reached.variables.items()}


def _metrics(model: Any) -> Named:
    return _plainly_named(model.metrics_variables)


def _plainly_named(variables: list[Any]) -> Named:
    """Without the numbers that Keras adds, which depend on what the process has built before."""
    return [(re.sub(r"_\d+$", "", each.name), each) for each in variables]


def _read(model: Any, variables: Named, local: list[Any]) -> list[State]:
    """Each replica has a value of its own for the `local` ones, such as its moving mean."""
    local_ids, entries = set(map(id, local)), []
    for name, variable in variables:
        entry: State = {"name": name, "value": backends.current().value_of(variable)}
        if id(variable) in local_ids and len(replicas := _replicas(model, variable)) > 1:
            parts = [np.asarray(each.numpy()) for each in replicas]
            if not all(np.array_equal(part, entry["value"]) for part in parts):
                entry["replicas"] = parts
        entries.append(entry)
    return entries


def _assign(model: Any, entries: list[State], variables: Named) -> None:
    for entry, (_, variable) in zip(entries, variables, strict=True):
        backends.current().assign(variable, entry["value"])
        if len(replicas := _replicas(model, variable)) == len(entry.get("replicas", ())):
            for replica, value in zip(replicas, entry["replicas"], strict=True):
                replica.assign(value)


def _replicas(model: Any, variable: Any) -> tuple[Any, ...]:
    return backends.current().replicas(model, plain(variable))


def _difference(entries: list[State], variables: Named) -> str | None:
    saved = [f"{e['name']} {np.shape(e['value'])} {e['value'].dtype}" for e in entries]
    own = [f"{name} {tuple(each.shape)} {_dtype(plain(each))}" for name, each in variables]
    for number, pair in enumerate(itertools.zip_longest(saved, own, fillvalue="missing")):
        if pair[0] != pair[1]:
            return (
                f"variable {number} is {pair[0]} there and {pair[1]} here "
                f"({len(saved)} and {len(own)} in all)"
            )
    return None


def _dtype(variable: Any) -> str:
    return str(getattr(variable.dtype, "name", variable.dtype)).removeprefix("torch.")


def _build(model: Any, first_batch: Callable[[], Any]) -> None:
    if not backends.current().build(model, first_batch):
        # Only running the step shows which variables it makes.
        rehearse(model, model.train_step, first_batch())


def rehearse(model: Any, step: Callable[[Any], Any], data: Any) -> None:
    """Runs a step, and takes back what it has done to the variables."""
    variables = [*_variables(model), *itertools.chain(*_named(reached_by(model)).values())]
    before = _read(model, variables, [])
    step(data)
    _assign(model, before, variables)
