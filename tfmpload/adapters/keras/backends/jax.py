"""On JAX, Keras moves batches to the devices, and off the CPU it does so one batch ahead.

During an epoch the state lives outside the variables. A callback's `model` property puts it back,
so the callbacks use that only to save.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.backends.base import Backend


class Jax(Backend):
    dead_ends = (jax.Array,)

    def steps_for_no_step(self, fit: internals.Fit, logs: dict[str, Any]) -> Iterable[Any]:
        """Here `fit` fails without a step, so it gets one that does nothing, unannounced."""
        attributes, train = vars(fit.model), fit.model.train_function

        def once(state: Any, _: Any) -> Any:
            attributes["train_function"] = train
            return logs, state

        attributes["train_function"] = once
        fit.hide_next_step()
        return [(0, 0, None)]


BACKEND = Jax()
