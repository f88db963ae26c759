"""What `for_keras` and the callbacks need from a backend, as it is where Python runs each step."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfmpload.keras import internals
from tfmpload.loader import Loader

Batches = Iterator[Any]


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

    def dataset(self, loader: Loader) -> Any:
        """Something that Keras takes by itself. With None, it gets `tensors`."""
        return None

    def tensors(self, batches: Batches, *, may_read_ahead: bool) -> Batches:
        return batches

    # For the callbacks.

    def stopwatch(self, model: Any) -> Any:
        return Stopwatch(model)

    def looks_at_a_batch(self, model: Any) -> bool:
        """Whether `fit` may have read a batch before its first callback."""
        return True

    def before_step(self, model: Any, name: str, rows: int) -> None:
        """The model's function of this name is called next. A full batch has so many rows."""

    def first_batch(self, fit: internals.Fit) -> Any:
        return next(iter(fit.batches()))

    def build(self, model: Any, first_batch: Callable[[], Any]) -> bool:
        """Makes the variables that the first step would. False if only running it can."""
        return True

    def steps_for_no_step(self, fit: internals.Fit, logs: dict[str, Any]) -> Iterable[Any]:
        """A resumed epoch may have all steps behind it, and `fit` takes its logs from the last."""
        fit.stand_in_for_last_step(logs)
        return ()

    def replicas(self, model: Any, variable: Any) -> tuple[Any, ...]:
        """The variable's copies, where each has a value of its own."""
        return (variable,)

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """For a `Reach`: what one of the backend's objects holds, if the usual rules can't tell."""
        return None

    def variable(self, value: Any, path: str) -> Any:
        """The value with `numpy` and `assign`, if it is one of `variable_types` that is saved."""
        return value

    def mark(self, value: Any) -> object:
        """For state that no checkpoint holds, a value that changes with it. Otherwise None."""
        return None

    def random_state(self) -> Any:
        """That of a global generator which steps draw from, as arrays."""
        return None

    def set_random_state(self, state: Any) -> None:
        pass
