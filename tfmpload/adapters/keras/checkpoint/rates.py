"""The learning rates that are numbers. A schedule is code, and is not saved."""

from __future__ import annotations

from typing import Any

import keras

from tfmpload.adapters.keras import backends
from tfmpload.adapters.keras.checkpoint.reached import Reached


class Rates:
    """Those of every optimizer that the model reaches, by its path."""

    def __init__(self, reached: Reached) -> None:
        self._variables: dict[str, Any] = {}
        self._groups: dict[str, dict[str, Any]] = {}
        for value, path, _ in reached.reach.visits:
            rate = value.learning_rate if isinstance(value, keras.Optimizer) else None
            if isinstance(rate, keras.Variable):
                self._variables[path] = rate
            for number, group in enumerate(backends.current().rate_groups(value)):
                self._groups[f"{path}.param_groups.{number}"] = group

    def read(self) -> dict[str, float]:
        rates = {path: float(each.numpy()) for path, each in self._variables.items()}
        return rates | {path: float(each["lr"]) for path, each in self._groups.items()}

    def assign(self, rates: dict[str, float]) -> None:
        for path, rate in rates.items():
            if path in self._variables:
                self._variables[path].assign(rate)
            else:
                self._groups[path]["lr"] = rate
