"""`CheckpointCallback`: a `fit` that was killed goes on as if nothing had happened."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import keras

from tfmpload import checks
from tfmpload.errors import StatusError
from tfmpload.keras import backends, internals
from tfmpload.keras.checkpoint import training_state
from tfmpload.keras.checkpoint.archive import State
from tfmpload.keras.checkpoint.course import Course
from tfmpload.keras.checkpoint.folders import folder_at
from tfmpload.keras.checkpoint.saver import Saver
from tfmpload.keras.checkpoint.sigterm import HeldSigterm
from tfmpload.keras.checkpoint.store import Store
from tfmpload.loader import Loader, port_of
from tfmpload.script.notices import logger
from tfmpload.tf.origin import origin

Logs = dict[str, Any] | None


class CheckpointCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves model, optimizer, callbacks and loaders together, and resumes when `fit` starts.

    It also saves at each epoch's end, and on SIGTERM, which then ends the process.

    Args:
        directory: A folder for this run alone, or the URL of one. It is made if it is missing.
        dataset: What `make_dataset` or `for_keras` returned, or its `Loader`, or a list of these
            with the training one first. `fit` may get it mapped, prefetched or repeated.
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
        self._store = Store(folder_at(directory), checks.integer("keep", keep, 1))
        self._loaders = _loaders(dataset)
        self._every_steps = checks.optional_integer("every_steps", every_steps, 1)
        self._every_seconds = checks.optional_seconds("every_seconds", every_seconds)
        self._finished: tuple[weakref.ref[Any], str | None] | None = None  # By the last `fit`.

    def set_model(self, model: Any) -> None:
        internals.check_model(model, "CheckpointCallback")
        super().set_model(model)

    def on_train_begin(self, logs: Logs = None) -> None:
        fit = internals.Fit()
        rivals = (CheckpointCallback, keras.callbacks.BackupAndRestore)
        for other in fit.callbacks:
            if isinstance(other, rivals) and other is not self:
                raise ValueError(
                    f"Only one callback can resume fit. Remove the other {type(other).__name__}."
                )
        fit.call_last(_Run(self, fit))


class _Run(keras.callbacks.Callback):  # type: ignore[misc]
    """The work of one `fit`. It is called last, so it sees what every other callback has done."""

    def __init__(self, owner: CheckpointCallback, fit: internals.Fit) -> None:
        super().__init__()
        self._owner, self._fit, self._store = owner, fit, owner._store
        self._backend = backends.current()
        self._course = Course(fit, owner._loaders)
        self._rows = port_of(owner._loaders[0]).batch_size
        validation = origin(fit.validation_data)
        self._validation_rows = port_of(validation.loader).batch_size if validation else 0
        self._sigterm = HeldSigterm(fit.is_on_stack)
        self._epoch, self._step, self._total_steps = fit.initial_epoch, 0, 0
        self._logs: Logs = None
        self._first_rates: dict[str, float] = {}  # As the script had set them in the first run.
        self._unsaved: dict[str, object] | None = None  # As it stood after the first step.
        self._steps_begun = self._steps_ended = 0
        self._is_filtered = False
        self._saved_at = time.monotonic()
        self._unfinished: State | None = None  # The checkpoint, if it is from within an epoch.
        self._before_validation: State | None = None
        self._was_cut_short = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit.probe()
        self._saver = Saver(self._store, self._fit.is_running)
        try:
            self._begin()
        except BaseException:
            self._saver.close()
            raise
        self._fit.filter_steps(self._steps)
        self._sigterm.hold()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.begin_at(None)
        if epoch != self._epoch:
            raise internals.changed(f"has begun epoch {epoch} in place of {self._epoch}")
        self._is_filtered = False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._steps_ended += 1
        if self._steps_ended > self._steps_begun or not self._fit.is_on_its_thread:
            raise internals.changed("runs steps that the callback doesn't see")
        if self._unsaved is None:
            self._unsaved = training_state.reached_by(self.model).unsaved
        self._saver.poll()
        before = self._total_steps
        self._total_steps += self._course.count_execution()
        self._step, self._logs = batch + 1, dict(logs or {})
        # Keras will end the epoch here, but a later run should finish it.
        self._was_cut_short = self._fit.model.stop_training
        steps, seconds = self._owner._every_steps, self._owner._every_seconds
        if (
            self._sigterm.has_come
            or self._was_cut_short
            or (steps and self._total_steps // steps > before // steps)
            or (seconds and time.monotonic() - self._saved_at >= seconds)
        ):
            self._save(self._state)

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._sigterm.has_come and (state := self._before_validation):
            self._save(lambda: state)
        if self._validation_rows:
            self._backend.before_step(self._fit.model, "test_function", self._validation_rows)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._is_filtered:
            raise internals.changed("runs steps that the callback doesn't see")
        self._before_validation = None
        if not self._was_cut_short:
            self._epoch, self._step, self._logs = epoch + 1, 0, None
            self._save(self._state)

    def on_train_end(self, logs: Logs = None) -> None:
        self._fit.begin_at(None)
        self._course.end()
        try:
            self._saver.wait()
        finally:
            self._saver.close()
        if not self._step and self._epoch <= self._fit.epochs:
            self._owner._finished = weakref.ref(self.model), self._saver.latest
        self._sigterm.release()

    def _begin(self) -> None:
        finished, self._owner._finished = self._owner._finished, None
        self._first_rates = training_state.rates(self.model)
        if found := self._store.newest():
            name, state = found
            self._saver.latest = name
            # What the script has changed between two calls of `fit` must stay changed.
            is_current = finished == (weakref.ref(self.model), name)
            params = [
                (port_of(each).params, port_of(each).params.latest) for each in self._owner._loaders
            ]
            self._check(name, state)
            for own, latest in params if is_current else ():
                own.set(latest)
            self._resume(name, state, is_current)

    def _steps(self, steps: internals.Steps) -> internals.Steps:
        first, self._is_filtered = self._course.begin_epoch(self._step), True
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
                self._steps_begun += 1
                self._backend.before_step(self._fit.model, "train_function", self._rows)
                yield step
        if old_logs:
            yield from self._backend.steps_for_no_step(self._fit, old_logs)
        if self._fit.validation_data is not None:  # It overwrites the metrics, or even weights.
            self._before_validation = self._state()

    def _state(self) -> State:
        reached = training_state.reached_by(self.model)
        before = self._unsaved or {}
        if changed := [
            path for path, now in reached.unsaved.items() if before.get(path, now) != now
        ]:
            self._unsaved = {path: own for path, own in before.items() if path not in changed}
            logger.warning(
                "Training has changed %s, which no checkpoint holds, so a resume may differ. Keep "
                "it in a numeric variable, or in the state_dict of a callback.",
                training_state.listed(changed),
            )
        return {
            "epoch": self._epoch,
            "step": self._step,
            "total_steps": self._total_steps,
            "logs": self._logs,
            "first_rates": self._first_rates,
            "loaders": self._course.read(),
            "callbacks": training_state.read_callbacks(self._fit.callbacks),
            **training_state.read_model(self.model, reached),
        }

    def _save(self, read: Callable[[], State]) -> None:
        self._saver.save(read)
        self._saved_at = time.monotonic()
        if self._sigterm.has_come:
            self._saver.wait()
            self._sigterm.let_through()

    def _check(self, name: str, state: State) -> None:
        """Moves the loaders to a checkpoint that fits. One that doesn't changes nothing."""
        before = self._course.read()
        try:
            self._course.assign(state["loaders"])
            training_state.prepare_model(self.model, state, self._look_at_a_batch)
        except StatusError as error:
            self._course.assign(before)
            raise StatusError(
                f"Can't resume from {self._store.folder}/{name}. {error} Nothing was deleted. "
                "Give each run, and each new compile(), a directory of its own."
            ) from None

    def _look_at_a_batch(self) -> Any:
        batch = self._backend.first_batch(self._fit)
        self._course.undo_look()
        return batch

    def _resume(self, name: str, state: State, is_current: bool) -> None:
        if not is_current:
            self._course.resume()
            training_state.assign_variables(self.model, state)
            self._tell_of_rates(state.get("first_rates", {}))
        self._first_rates = state.get("first_rates", self._first_rates)
        training_state.assign_callbacks(self._fit.callbacks, state["callbacks"])
        self._total_steps = state["total_steps"]
        if state["epoch"] >= self._epoch:
            self._epoch, self._step, self._logs = state["epoch"], state["step"], state["logs"]
            self._unfinished = state if self._step else None
        has_stopped = training_state.has_stopped_early(self._fit.callbacks)
        self._fit.begin_at(self._fit.epochs if has_stopped else self._epoch)
        if has_stopped or self._epoch >= self._fit.epochs:
            logger.warning(
                "The run in %s has %s, so fit trains nothing, and the model is that run's. For "
                "another run, such as the next fold, use another directory.",
                self._store.folder,
                "stopped early" if has_stopped else f"finished its {self._epoch} epochs",
            )
        elif not is_current:
            place = self._store.folder, name, self._epoch + 1, self._step
            logger.warning("Resuming from %s/%s: epoch %d, after %d of its steps.", *place)

    def _tell_of_rates(self, first: dict[str, float]) -> None:
        """A rate that a callback has moved is no news; one that the script has changed is."""
        for path, saved in training_state.rates(self.model).items():
            if (own := self._first_rates.get(path, saved)) not in (saved, first.get(path)):
                logger.warning(
                    "The learning rate of %s is %g, as in the checkpoint, and not the script's %g. "
                    "To change it in a resumed run, use a LearningRateScheduler.",
                    path,
                    saved,
                    own,
                )


def _loaders(dataset: Any) -> list[Loader]:
    given = dataset if isinstance(dataset, (list, tuple)) and dataset else [dataset]
    loaders = []
    for each in given:
        found = origin(each)
        if not found and not isinstance(each, Loader):
            raise TypeError(
                "dataset must be what make_dataset returned, or for_keras, or a Loader, or a list "
                f"of these, not {each!r:.80}."
            )
        loaders.append(found.loader if found else each)
    return loaders
