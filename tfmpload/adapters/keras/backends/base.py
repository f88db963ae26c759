"""What `for_keras` and the callbacks need from a backend, as it is where Python runs each step."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from tfmpload.adapters.keras import internals

Batches = Iterator[Any]
Access = tuple[Callable[[], Any], Callable[[Any], object]]  # Reads some state, and sets it.


class Stopwatch:
    """Times `fit`'s calls for its next batch. In any other loop it has no figure."""

    def __init__(self, model: Any) -> None:
        self.model, self.seconds = model, math.nan

    def attach(self, fit: internals.Fit) -> None:
        self.seconds = 0.0
        fit.filter_batches(self._timed)

    def time_next_step(self) -> None:
        pass

    def _timed(self, batches: Iterable[Any]) -> Batches:
        began = time.perf_counter()
        for batch in batches:
            self.seconds += time.perf_counter() - began
            yield batch
            began = time.perf_counter()


class Backend:
    variable_types: tuple[type, ...] = ()  # Beside Keras's own.
    dead_ends: tuple[type, ...] = ()  # They hold no state of a model's, and lead to much else.

    # For `for_keras`.

    reads_tf_data = False  # If not, Keras gets `tensors`.

    def tensors(self, batches: Batches, *, may_read_ahead: bool) -> Batches:
        return batches

    def guarded(self, steps: internals.Steps) -> internals.Steps:
        """The same steps, in which an error from the data leaves the model as it was."""
        return steps

    # For the callbacks.

    def stopwatch(self, model: Any) -> Any:
        return Stopwatch(model)

    def looks_at_a_batch(self, model: Any) -> bool:
        """Whether `fit` may have read a batch before its first callback."""
        return True

    def before_step(self, model: Any, name: str, rows: int) -> None:
        """The model's function of this name is called next. A full batch has so many rows."""

    def watch_for_random_ops(self, model: Any, found: set[str]) -> None:
        """Adds the names of the next step's ops that draw from a state which can't be saved."""

    def first_batch(self, fit: internals.Fit) -> Any:
        return next(iter(fit.batches()))

    def build(self, model: Any, first_batch: Callable[[], Any]) -> bool:
        """Makes the variables that the first step would. False if only running it can."""
        return True

    def steps_for_no_step(self, fit: internals.Fit, logs: dict[str, Any]) -> Iterable[Any]:
        """A resumed epoch may have all steps behind it, and `fit` takes its logs from the last."""
        fit.stand_in_for_last_step(logs)
        return ()

    def value_of(self, variable: Any) -> Any:
        """As an array. If the variable spans processes, all of them must ask for it."""
        return np.asarray(variable.numpy())

    def assign(self, variable: Any, value: Any) -> None:
        variable.assign(value)

    def replicas(self, model: Any, variable: Any) -> tuple[Any, ...]:
        """The variable's copies, where each has a value of its own."""
        return (variable,)

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """For a `Reach`: what one of the backend's objects holds, if the usual rules can't tell."""
        return None

    def buffer_ids(self, values: Iterable[Any]) -> set[int]:
        """Those of the plain tensors that these modules have declared as their state."""
        return set()

    def variable(self, value: Any, *, is_buffer: bool) -> Any:
        """The value with `numpy` and `assign`, if it is one of `variable_types` that is saved."""
        return value

    def inner_state(self, value: Any) -> Access | None:
        """For one of the backend's objects whose state is neither a variable nor an attribute."""
        return None

    def rate_groups(self, value: Any) -> list[dict[str, Any]]:
        """For an optimizer of the backend's own: the dicts that have a learning rate as "lr"."""
        return []

    def to_array(self, value: Any) -> Any:
        """A copy, if the value is a dense tensor that has numbers. Otherwise None."""
        if isinstance(value, (np.ndarray, np.generic)) or not keras.ops.is_tensor(value):
            return None
        try:
            array = np.array(keras.ops.convert_to_numpy(value))
        except Exception:  # It is left over from tracing a graph, or from an earlier step.
            return None
        return None if array.dtype.hasobject else array

    def is_on_host(self, tensor: Any) -> bool:
        """Where that makes a difference to the code that uses it."""
        return False

    def from_array(self, array: Any, *, on_host: bool) -> Any:
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def fill(self, current: Any, value: Any) -> bool:
        """Overwrites a tensor with another, if tensors can change and these two are alike."""
        return False

    def random_state(self) -> Any:
        """That of a global generator which steps draw from, as arrays."""
        return None

    def set_random_state(self, state: Any) -> None:
        pass
