"""Finds the steps whose own loss is not finite, or far above that of the recent ones.

It works on the number that Keras gives every callback, so it reads nothing from a device.
"""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any, NamedTuple

import keras

from tfmpload.adapters.keras import internals
from tfmpload.cursor.passes import ReadBatch
from tfmpload.cursor.port import Port
from tfmpload.inspection.names import name_of
from tfmpload.plans.exclusions import ids_of, public_index
from tfmpload.script.notices import logger

_WINDOW, _FEWEST = 50, 5  # Recent steps.
# A spike lies so many times as far above the recent median as the highest recent loss does. A loss
# that has become small has a long tail of its own, so there it takes more.
_FACTOR, _FACTOR_WHEN_SMALL = 4, 30
_LEAST_RISE = 0.25  # Of the median.
_PART_OF_FIRST, _MANIFOLD = 0.1, 100  # It also rises by that of the first loss, or of the median.
_NEW_LEVEL_AFTER = 3  # Spikes in a row.
_ROUNDING = 5e-7  # Of a mean that is kept in float32.
_MOST_SPIKES, _MOST_NAMED = 1000, 64


class Spike(NamedTuple):
    step: int  # The loader's `global_step`.
    loss: float


class Detector:
    """Takes the steps' own losses, one after the other."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._first_level: float | None = None
        self._in_a_row = 0

    def is_spike(self, loss: float, noise: float = 1.0, error: float = 0.0) -> bool:
        """`noise` is above 1 for a short batch. The loss may be off by `error`."""
        is_spike = len(self._recent) >= _FEWEST and self._is_far_above(loss, noise, error)
        self._in_a_row = self._in_a_row + 1 if is_spike else 0
        if not is_spike or self._in_a_row >= _NEW_LEVEL_AFTER:
            self._recent.append(loss)
        if self._first_level is None and len(self._recent) == _FEWEST:
            self._first_level = sorted(self._recent)[_FEWEST // 2]
        return is_spike

    def _is_far_above(self, loss: float, noise: float, error: float) -> bool:
        if loss <= (top := max(self._recent)):
            return False
        median = sorted(self._recent)[len(self._recent) // 2]
        first = self._first_level or 0.0
        factor = _FACTOR_WHEN_SMALL if loss < first else _FACTOR
        least = max(_LEAST_RISE * abs(median), min(_PART_OF_FIRST * first, _MANIFOLD * median))
        rise = max(factor * (top - median), least) * noise
        return loss - median > rise * _WINDOW / len(self._recent) + error  # Few steps show no tail.


class LossWatch:
    """For one `fit`. Keras logs the mean of the epoch so far, by rows, which this undoes."""

    def __init__(self) -> None:
        self.spikes: list[Spike] = []
        self.times: list[float] = []  # Of each.
        self._detector, self._steps = Detector(), 0
        self._is_mean: bool | None = None
        self._usual_weight = 0.0
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._mean: float | None = None
        self._weight = 0.0

    def note(self, port: Port, model: Any, batch: int, logged: Any) -> None:
        """After a step, or after as many as run at once."""
        before, self._mean = self._mean, (mean := float(logged))
        batches, at_once = port.cursor.trained_batches(), model.steps_per_execution
        step, self._steps = self._steps, self._steps + at_once
        if before is not None and not math.isfinite(before) and self._is_mean is not False:
            return  # The mean stays so until the epoch ends, and hides the steps' own losses.
        rows = sum(each.shapes[0][0] if each.shapes[0] else 1 for each in batches)
        is_keras_own = type(model).train_step is keras.Model.train_step
        weight = (rows or port.batch_size * at_once) if is_keras_own else at_once
        self._usual_weight = max(self._usual_weight, rows)
        if (
            is_resumed := before is None and batch >= at_once
        ):  # The mean has steps of an earlier run.
            self._weight = weight * (batch // at_once)
        earlier, self._weight = self._weight / weight, self._weight + weight
        if math.isfinite(mean):
            if is_resumed:
                return
            if before is not None and mean != before and self._is_mean is None:
                self._is_mean = is_keras_own or _logs_a_mean(model, mean)
            earlier *= bool(self._is_mean)
            loss = mean + (mean - (before or 0.0)) * earlier
            noise = math.sqrt(self._usual_weight / rows) if rows else 1.0
            if not self._detector.is_spike(loss, noise, _ROUNDING * abs(mean) * (earlier + 1)):
                return
        elif before is not None and not math.isfinite(before):
            return
        else:
            loss = mean
        if len(self.spikes) < _MOST_SPIKES:
            self.spikes.append(Spike(port.cursor.step_of(batches[0]) if batches else step, loss))
            self.times.append(time.perf_counter())
            # The first loss that is not finite matters more than an earlier one that was only high.
            is_first_lost = sum(not math.isfinite(each.loss) for each in self.spikes) == 1
            if len(self.spikes) == 1 or (is_first_lost and not math.isfinite(loss)):
                logger.warning("\ntfmpload: %s", _told(self.spikes[-1], batches, port))


def _logs_a_mean(model: Any, logged: float) -> bool:
    """A `train_step` of the user's may log each step's own loss. This asks the device, once."""
    internals.attach_state(model)
    means = [each for each in model.metrics if isinstance(each, keras.metrics.Mean)]
    return any(math.isclose(float(each.result()), logged, rel_tol=1e-6) for each in means)


def _told(spike: Spike, batches: list[ReadBatch], port: Port) -> str:
    step, loss = spike
    steps = f"the steps {step} to {step + len(batches) - 1}" if len(batches) > 1 else f"step {step}"
    text = (
        f"The loss of {steps} is {loss:.4g}{', far above the recent ones' * math.isfinite(loss)}."
    )
    if not batches:
        return f"{text} That counts the steps of this fit, which are not the loader's batches."
    ids = [sample for each in batches for sample in ids_of(each.indices_of(each.number))]
    names = [name_of(port.parts["source"], public_index(each)) for each in ids[:_MOST_NAMED]]
    more = f" and {len(ids) - len(names)} more" * (len(ids) > len(names))
    return (
        f"{text} Its samples are {', '.join(names)}{more}. To see them, call loader.show({step}) "
        f"or loader.batch_at({step}). To go on without one, call loader.exclude([index])."
    )
