"""`Monitor`: is the model waiting for data, what would help, and which steps went wrong?"""

from __future__ import annotations

import contextlib
import logging
import math
import time
import weakref
from typing import TYPE_CHECKING, Any

import keras

from tfmpload.adapters.keras import backends, internals
from tfmpload.adapters.keras.monitor.advice import HIGH_WAIT, advise
from tfmpload.adapters.keras.monitor.record import Interval, Reading, Timeline, merged
from tfmpload.adapters.keras.monitor.spikes import LossWatch, Spike
from tfmpload.adapters.origin import origin
from tfmpload.errors import Error, shown
from tfmpload.loader import Loader, port_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Logs = dict[str, Any] | None

_READING_SECONDS = 0.25
_READING_SHARE = 0.01  # The memory of many workers is slow to read.
# How much training the advice rests on: between two epochs, and within a long one.
_ADVICE_SECONDS = 2.0
_MID_EPOCH_ADVICE_SECONDS = 30.0
_TRACED_SECONDS = 0.3  # Of loading, once the model waits. The advice names a function by that.


class Monitor(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds `input_wait` to the logs: the share of the epoch in which the model waited for data.

    If that is high, it says once what would help, and keeps the text as `advice`. It also lists
    the steps whose loss was not finite or leapt up, as `spikes`.

    Args:
        dataset: What `make_dataset` or `for_keras` returned, or its `Loader`. `fit` may get
            a dataset transformed.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        if not isinstance(dataset, Loader):
            if (found := origin(dataset)) is None:
                raise TypeError(
                    "Monitor takes what make_dataset returned, or for_keras, or a Loader, "
                    f"not {shown(dataset)}."
                )
            dataset = found.loader
        self.advice: str | None = None
        self._loader = weakref.ref(dataset)  # A monitor that is kept for its plot keeps no workers.
        self._record = Timeline()
        self._losses = LossWatch()
        self._stopwatch: Any = None
        self._last: Reading | None = None  # Set while steps are being measured.

    @property
    def spikes(self) -> list[Spike]:
        """Of the last `fit`: each with the `step` that `batch_at` takes, and its own `loss`."""
        return self._losses.spikes

    def plot(self) -> Figure:
        """Draws the last `fit`: throughput, wait, buffer fill, and the workers' CPU and memory."""
        from tfmpload.adapters.keras.monitor.plot import draw

        if not self._record.intervals:
            raise Error("Nothing to plot yet. Pass this Monitor to a fit of two steps or more.")
        times = (time - self._record.origin for time in self._losses.times)
        steps = (spike.step for spike in self.spikes)
        return draw(self._record.intervals, list(zip(times, steps, strict=True)))

    def set_model(self, model: Any) -> None:
        internals.check_model(model, "Monitor")
        super().set_model(model)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._stopwatch is None or self._stopwatch.model is not self.model:
            self._stopwatch = backends.current().stopwatch(self.model)
        with contextlib.suppress(Error):  # In a loop of the user's own, the order is theirs.
            self._stopwatch.attach(fit := internals.Fit())
            if (found := origin(fit.data)) and found.loader is not self._loader():
                raise ValueError(
                    "fit reads another dataset than the one that Monitor was given. Give both "
                    "the result of one make_dataset call."
                )
            if sum(isinstance(each, Monitor) for each in fit.callbacks) > 1:
                raise ValueError("There is one input_wait, so fit takes only one Monitor.")
            # A callback sees only what those before it have added to the logs.
            fit.callbacks.sort(key=lambda each: not isinstance(each, Monitor))
        self._record, self._last, self._losses = Timeline(), None, LossWatch()
        self._unjudged: Interval | None = None
        self._steps, self._has_traced = 0, False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._judge(_ADVICE_SECONDS)
        self._input_wait = math.nan
        self._losses.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._has_traced and self._last is None:
            self._read()
            self._epoch_start = time.perf_counter(), self._stopwatch.seconds
        left = max((self.params.get("steps") or math.inf) - batch, 1)  # It may be an estimate.
        self._steps += int(min(self._stopwatch.model.steps_per_execution, left))
        self._stopwatch.time_next_step()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._has_traced = True
        if logs and "loss" in logs and (loader := self._loader()) is not None:
            self._losses.note(port_of(loader), self._stopwatch.model, batch, logs["loss"])
        if self._last is None:
            return
        now, (began, waited) = time.perf_counter(), self._epoch_start
        self._input_wait = min((self._stopwatch.seconds - waited) / (now - began), 1.0)
        if logs is not None:
            logs["input_wait"] = self._input_wait
        if now >= self._next_reading:
            self._read()
            self._judge(_MID_EPOCH_ADVICE_SECONDS, "\n")  # The progress bar has the line.

    def on_test_begin(self, logs: Logs = None) -> None:
        self._pause()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._pause()
        if logs is not None:
            logs["input_wait"] = self._input_wait

    def on_train_end(self, logs: Logs = None) -> None:
        self._judge(_ADVICE_SECONDS)

    def _pause(self) -> None:
        if self._last is not None and self._last.steps != self._steps:
            self._read()
        self._last = None

    def _read(self) -> None:
        if (loader := self._loader()) is None:
            raise Error("The dataset that Monitor was given is gone. Give it the one fit reads.")
        began = time.perf_counter()
        reading = Reading(loader.stats(), self._steps, self._stopwatch.seconds)
        if self._last is not None:
            interval = reading.since(self._last, self._record.origin)
            self._record.add(interval)
            if interval.input_wait >= HIGH_WAIT and self.advice is None:
                port_of(loader).profile.ask_for(_TRACED_SECONDS)
            self._unjudged = merged([self._unjudged, interval]) if self._unjudged else interval
        self._last = reading
        self._next_reading = began + max(_READING_SECONDS, (reading.time - began) / _READING_SHARE)

    def _judge(self, least_seconds: float, prefix: str = "") -> None:
        if self.advice is None and self._unjudged and self._unjudged.seconds >= least_seconds:
            port = (loader := self._loader()) and port_of(loader)
            known = (port.profile.slowest(), port.first_spec) if port else (None, None)
            self.advice, self._unjudged = advise(self._unjudged, *known), None
            if self.advice:
                logging.getLogger("tfmpload").warning("%stfmpload: %s", prefix, self.advice)
