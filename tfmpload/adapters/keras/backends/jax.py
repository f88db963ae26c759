"""On JAX, Keras moves batches to the devices, and off the CPU it does so one batch ahead.

During an epoch the state lives outside the variables. A callback's `model` property puts it back,
so the callbacks use that only to save.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.backends.base import Backend
from tfmpload.adapters.keras.distributed.jax import placed, to_host


class Jax(Backend):
    dead_ends = (jax.Array,)

    def guarded(self, steps: internals.Steps) -> internals.Steps:
        return internals.running_with(steps, _fetching_first)

    def value_of(self, variable: Any) -> Any:
        return to_host(variable.value) if _spans_processes(variable) else super().value_of(variable)

    def assign(self, variable: Any, value: Any) -> None:
        is_placed = _spans_processes(variable)
        variable.assign(placed(np.asarray(value), variable.value.sharding) if is_placed else value)

    def steps_for_no_step(self, fit: internals.Fit, logs: dict[str, Any]) -> Iterable[Any]:
        """Here `fit` fails without a step, so it gets one that does nothing, unannounced."""
        attributes, train = vars(fit.model), fit.model.train_function

        def once(state: Any, _: Any) -> Any:
            attributes["train_function"] = train
            return logs, state

        attributes["train_function"] = once
        fit.hide_next_step()
        return [(0, 0, None)]


def _fetching_first(call: internals.Call, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(state: Any, iterator: Any) -> Any:
        return function(state, internals.fetch(call, state, iterator).as_it_came())

    return run


def _spans_processes(variable: Any) -> bool:
    return not getattr(variable.value, "is_fully_addressable", True)


BACKEND = Jax()
