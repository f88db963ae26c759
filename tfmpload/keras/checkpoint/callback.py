"""`CheckpointCallback`: a `fit` that was killed goes on as if nothing had happened."""

from __future__ import annotations

import os
import time
import warnings
import weakref
from pathlib import Path
from typing import Any

import keras

from tfmpload import checks
from tfmpload.errors import StatusError
from tfmpload.keras import internals
from tfmpload.keras.checkpoint import training_state
from tfmpload.keras.checkpoint.course import Course
from tfmpload.keras.checkpoint.sigterm import HeldSigterm
from tfmpload.keras.checkpoint.store import State, Store
from tfmpload.keras.epochs import check_epochs
from tfmpload.loader import Loader, port_of

Logs = dict[str, Any] | None


class CheckpointCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves model, optimizer, callbacks and loaders together, and resumes when `fit` starts.

    It also saves at each epoch's end, and on SIGTERM, which then ends the process.

    Args:
        directory: A folder for this run alone. It is made if it is missing.
        dataset: What `make_dataset` returned, or its `Loader`, or a list of these with the
            training one first. `fit` may get it mapped, prefetched or repeated.
        every_steps: Save after every so many steps.
        every_seconds: Save after the first step that ends this long after the last save.
        keep: How many of the newest checkpoints stay.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        dataset: Any,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = 300,
        keep: int = 2,
    ) -> None:
        super().__init__()
        if (backend := keras.backend.backend()) != "tensorflow":
            raise ValueError(f"CheckpointCallback needs Keras's tensorflow backend, not {backend}.")
        self._store = Store(_folder(directory), checks.integer("keep", keep, 1))
        self._loaders = _loaders(dataset)
        self._first_start = port_of(self._loaders[0]).bookmark()
        self._every_steps = checks.optional_integer("every_steps", every_steps, 1)
        self._every_seconds = checks.optional_seconds("every_seconds", every_seconds)
        self._finished: tuple[weakref.ref[Any], Path | None] | None = None  # By the last `fit`.

    def on_train_begin(self, logs: Logs = None) -> None:
        fit = internals.Fit()
        rivals = (CheckpointCallback, keras.callbacks.BackupAndRestore)
        for other in fit.callbacks:
            if isinstance(other, rivals) and other is not self:
                raise ValueError(
                    f"Only one callback can resume fit. Remove the other {type(other).__name__}."
                )
        # Under a strategy, `fit` has looked at a batch, and may have read a short epoch ahead.
        has_looked = self.model.distribute_strategy.num_replicas_in_sync > 1
        is_untrained = not self.model.optimizer or not self.model.optimizer.iterations.numpy()
        if has_looked and is_untrained and self._first_start.is_current:
            self._first_start.go_back()
        check_epochs(fit, self._loaders[0])
        fit.call_last(_Run(self, fit))


class _Run(keras.callbacks.Callback):  # type: ignore[misc]
    """The work of one `fit`. It is called last, so it sees what every other callback has done."""

    def __init__(self, owner: CheckpointCallback, fit: internals.Fit) -> None:
        super().__init__()
        self._owner, self._fit, self._store = owner, fit, owner._store
        self._course = Course(fit, owner._loaders)
        self._sigterm = HeldSigterm(fit.is_on_stack)
        self._epoch, self._step, self._total_steps = fit.initial_epoch, 0, 0
        self._logs: Logs = None
        self._path: Path | None = None
        self._saved_at = time.monotonic()
        self._unfinished: State | None = None  # The checkpoint, if it is from within an epoch.
        self._before_validation: State | None = None
        self._was_cut_short = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._store.prepare()
        finished, self._owner._finished = self._owner._finished, None
        if found := self._store.newest():
            self._path, state = found
            # What the script has changed between two calls of `fit` must stay changed.
            is_current = finished == (weakref.ref(self.model), self._path)
            self._check(state)
            self._resume(state, is_current)
        self._fit.filter_steps(self._steps)
        self._sigterm.hold()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.begin_at(None)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        before = self._total_steps
        self._total_steps += self._course.count_execution()
        self._step, self._logs = batch + 1, dict(logs or {})
        # Keras will end the epoch here, but a later run should finish it.
        self._was_cut_short = self.model.stop_training
        steps, seconds = self._owner._every_steps, self._owner._every_seconds
        if (
            self._sigterm.has_come
            or self._was_cut_short
            or (steps and self._total_steps // steps > before // steps)
            or (seconds and time.monotonic() - self._saved_at >= seconds)
        ):
            self._save(self._state())

    def on_test_begin(self, logs: Logs = None) -> None:
        self._course.begin_validation()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._sigterm.has_come and self._before_validation:
            self._save(self._before_validation)

    def on_test_end(self, logs: Logs = None) -> None:
        self._course.count_validation()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._before_validation = None
        if not self._was_cut_short:
            self._epoch, self._step, self._logs = epoch + 1, 0, None
            self._save(self._state())

    def on_train_end(self, logs: Logs = None) -> None:
        self._fit.begin_at(None)
        self._course.end()
        if not self._step and self._epoch <= self._fit.epochs:
            self._owner._finished = weakref.ref(self.model), self._path
        self._sigterm.release()

    def _steps(self, steps: internals.Steps) -> internals.Steps:
        first = self._course.begin_epoch(self._step)
        if self._unfinished:
            # By now Keras has reset the metrics, and a scheduler has set the rate a second time.
            training_state.assign_variables(self.model, self._unfinished)
            training_state.assign_metrics(self.model, self._unfinished)
            training_state.assign_callbacks(self._fit.callbacks, self._unfinished["callbacks"])
        old_logs, self._unfinished = self._unfinished and self._unfinished["logs"], None
        for step in steps:
            if not self._course.left:
                break
            if step[0] >= first:
                old_logs = None
                yield step
        if old_logs:
            self._fit.stand_in_for_last_step(old_logs)
        if self._fit.validation_data is not None:  # It overwrites the metrics, or even weights.
            self._before_validation = self._state()

    def _state(self) -> State:
        return {
            "epoch": self._epoch,
            "step": self._step,
            "total_steps": self._total_steps,
            "logs": self._logs,
            "loaders": self._course.read(),
            "callbacks": training_state.read_callbacks(self._fit.callbacks),
            **training_state.read_model(self.model),
        }

    def _save(self, state: State) -> None:
        try:
            self._path = self._store.save(state)
        except OSError as error:
            self._path = None  # The model is now ahead of every file.
            warnings.warn(
                f"Could not save a checkpoint after step {self._total_steps}: {error}. The earlier "
                f"ones in {self._store.directory} are whole, and the next save will try again.",
                stacklevel=2,
            )
        self._saved_at = time.monotonic()
        self._sigterm.let_through()

    def _check(self, state: State) -> None:
        """Moves the loaders to a checkpoint that fits. One that doesn't changes nothing."""
        before = self._course.read()
        try:
            self._course.assign(state["loaders"])
            training_state.prepare_model(self.model, state, self._fit.first_batch)
        except StatusError as error:
            self._course.assign(before)
            raise StatusError(
                f"Can't resume from {self._path}. {error} Nothing was deleted. Give each run, "
                "and each new compile(), a directory of its own."
            ) from None

    def _resume(self, state: State, is_current: bool) -> None:
        if not is_current:
            training_state.assign_variables(self.model, state)
        training_state.assign_callbacks(self._fit.callbacks, state["callbacks"])
        self._total_steps = state["total_steps"]
        if state["epoch"] >= self._epoch:
            self._epoch, self._step, self._logs = state["epoch"], state["step"], state["logs"]
            self._unfinished = state if self._step else None
        has_stopped = training_state.has_stopped_early(self._fit.callbacks)
        self._fit.begin_at(self._fit.epochs if has_stopped else self._epoch)


def _folder(directory: Any) -> Path:
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path, not {directory!r:.80}.")
    if "://" in str(directory):
        raise ValueError(f"directory must be a local or mounted folder, not the URL {directory}.")
    return Path(directory).expanduser().absolute()


def _loaders(dataset: Any) -> list[Loader]:
    given = dataset if isinstance(dataset, (list, tuple)) and dataset else [dataset]
    loaders = []
    for each in given:
        found = internals.origin(each)
        if not found and not isinstance(each, Loader):
            raise TypeError(
                "dataset must be what make_dataset returned, or a Loader, or a list of these, "
                f"not {each!r:.80}."
            )
        loaders.append(found.loader if found else each)
    return loaders
