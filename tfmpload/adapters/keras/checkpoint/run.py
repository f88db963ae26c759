"""Follows one call of `fit` step by step, and decides when to save."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tfmpload.adapters.keras import backends, distributed, internals, random_ops
from tfmpload.adapters.keras.checkpoint import csv_logs, together
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.adapters.keras.checkpoint.positions import LoaderPositions
from tfmpload.adapters.keras.checkpoint.resume import FitProgress, Resumer
from tfmpload.adapters.keras.checkpoint.saver import Saver
from tfmpload.adapters.keras.checkpoint.signals import HeldSignals
from tfmpload.adapters.keras.checkpoint.store import Store
from tfmpload.adapters.origin import origin
from tfmpload.errors import Error
from tfmpload.loader import Loader, port_of

Logs = dict[str, Any] | None


class Settings(NamedTuple):
    """The arguments of `CheckpointCallback`."""

    folder: Folder
    loaders: list[Loader]
    every_steps: int | None
    every_seconds: float | None
    keep: int
    allow_new_data: bool


class FitFollower(keras.callbacks.Callback):  # type: ignore[misc]
    """It is called last, so it sees what every other callback has done."""

    def __init__(self, settings: Settings, fit: internals.Fit) -> None:
        super().__init__()
        self._settings, self._fit, self._backend = settings, fit, backends.current()
        self._processes = distributed.current()
        self._positions = LoaderPositions(fit, settings.loaders)
        self._port = port_of(settings.loaders[0])
        validation = origin(fit.validation_data)
        self._validation_rows = port_of(validation.loader).batch_size if validation else 0
        self._progress = FitProgress(fit.initial_epoch)
        self._steps_begun = self._steps_ended = 0
        self._is_filtered = self._was_cut_short = False
        self._saved_at = time.monotonic()
        self._before_validation: State | None = None
        self._random_ops: set[str] = set()
        self._has_saved = False

    def on_train_begin(self, logs: Logs = None) -> None:
        settings, fit = self._settings, self._fit
        csv_logs.end_protection(fit.callbacks)
        fit.probe()
        processes, folder = self._processes, copy.copy(settings.folder)  # The lock is this call's.
        store = Store(folder, settings.keep) if together.is_writer(folder, processes) else None
        make_saver = functools.partial(Saver, store, fit.is_running, processes)
        self._saver = saver = processes.together("taking the folder", make_saver)
        try:
            self._resumer = Resumer(fit, self._positions, settings.loaders, settings.folder)
            found = together.newest(store, processes)
            saver.latest = found and found[0]
            begin = functools.partial(
                self._resumer.begin, found, allow_new_data=settings.allow_new_data
            )
            self._progress = processes.together("the resume", begin)
        except BaseException:
            saver.close()
            raise
        fit.filter_steps(self._steps)
        self._signals = HeldSignals(fit.is_on_stack, saver)
        saver.on_poll, saver.on_close = self._signals.poll, self._on_close
        self._signals.hold()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.begin_at(None)
        if epoch != self._progress.epoch:
            raise internals.changed(f"has begun epoch {epoch} in place of {self._progress.epoch}")
        self._is_filtered = False
        self._resumer.note_rates()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._resumer.note_rates()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._steps_ended += 1
        if self._steps_ended > self._steps_begun or not self._fit.is_on_its_thread:
            raise internals.changed("runs steps that the callback doesn't see")
        before = self._progress.total_steps
        total = before + self._positions.count_execution()
        self._progress = FitProgress(self._progress.epoch, batch + 1, total, dict(logs or {}))
        if self._steps_ended == 1:
            self._resumer.after_first_step()
        self._resumer.note_rates()
        self._saver.poll()
        steps, seconds = self._settings.every_steps, self._settings.every_seconds
        is_due = self._agree(
            bool(steps and total // steps > before // steps)
            or bool(seconds and time.monotonic() - self._saved_at >= seconds)
        )
        # Keras will end the epoch here, but a later run should finish it.
        self._was_cut_short = self._fit.model.stop_training
        if is_due or self._was_cut_short:
            self._save(self._state)

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if (state := self._before_validation) and self._agree():
            self._save(lambda: state)
        if self._validation_rows:
            self._backend.before_step(self._fit.model, "test_function", self._validation_rows)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._is_filtered:
            raise internals.changed("runs steps that the callback doesn't see")
        self._before_validation = None
        self._resumer.note_rates()
        if not self._was_cut_short:
            self._agree()
            self._progress = FitProgress(epoch + 1, total_steps=self._progress.total_steps)
            self._save(self._state)

    def on_train_end(self, logs: Logs = None) -> None:
        self._saver.on_close = None
        self._end()
        latest = self._processes.gather("the end of fit", self._saver.latest)[0]
        self._resumer.end(self._progress, latest)
        self._signals.release()

    def _steps(self, steps: internals.Steps) -> internals.Steps:
        first, self._is_filtered = self._positions.begin_epoch(self._progress.step), True
        self._resumer.begin_steps()
        old_logs = self._progress.logs
        for step in steps:
            if not self._positions.left:
                break
            if step[0] >= first:
                old_logs = None
                self._steps_begun += 1
                self._backend.before_step(self._fit.model, "train_function", self._port.batch_size)
                if self._steps_begun == 1:
                    self._backend.watch_for_random_ops(self._fit.model, self._random_ops)
                yield step
        if old_logs:
            yield from self._backend.steps_for_no_step(self._fit, old_logs)
        if self._fit.validation_data is not None:  # It overwrites the metrics, or even weights.
            self._before_validation = self._state()

    def _agree(self, is_due: bool = False) -> bool:
        """Whether any process is due to save or has got a signal. What stops one stops all."""
        model = self._fit.model
        own = is_due, model.stop_training, *self._signals.have_come
        table = self._processes.numbers("the decision to save", *own)
        is_due, stops, *have_come = map(any, table.T.tolist())
        if stops:
            model.stop_training = True
        self._signals.take_over(have_come)
        return bool(is_due or any(have_come))

    def _state(self) -> State:
        return self._resumer.read(self._progress)

    def _save(self, read: Callable[[], State]) -> None:
        if not self._has_saved:
            self._has_saved = True
            if text := random_ops.notice(self._random_ops, internals.dataset_of(self._fit.adapter)):
                self._port.say(text)
        self._saver.save(read)
        self._saved_at = time.monotonic()
        if self._agree():
            # A launcher ends all processes as soon as one has ended.
            self._processes.together("the last save", self._saver.wait)
            if self._signals.ends_fit:
                self._end()
            self._signals.release()
            self._signals.hold()  # The user's handler has let the process live.

    def _end(self) -> None:
        self._fit.begin_at(None)
        self._positions.end()
        try:
            self._saver.wait()
        finally:
            self._saver.close()

    def _on_close(self) -> None:
        """On any thread, after `fit` has raised."""
        if self._saver.latest is None and self._progress.total_steps:
            with contextlib.suppress(Error):
                self._resumer.remember(self._progress)
