"""What a checkpoint holds, whether a call of `fit` may go on from it, and how it does."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

from tfmpload.adapters.keras import backends, distributed, internals
from tfmpload.adapters.keras.checkpoint import csv_logs, finite, recipe, training_state
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.adapters.keras.checkpoint.attributes import Attributes
from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.adapters.keras.checkpoint.positions import LoaderPositions
from tfmpload.adapters.keras.checkpoint.rates import Rates
from tfmpload.adapters.keras.checkpoint.reached import Reached
from tfmpload.errors import Error, StatusError
from tfmpload.loader import Loader, port_of
from tfmpload.script.notices import logger

_NEW_DIRECTORY = "Give each run, and each new compile(), a directory of its own."
_NEW_DATA = (
    "To keep the weights and begin the data anew, pass allow_new_data=True to CheckpointCallback. "
    "For another run, use another directory."
)


class FitProgress(NamedTuple):
    epoch: int  # Keras's.
    step: int = 0  # So many of that epoch are trained.
    total_steps: int = 0
    logs: dict[str, Any] | None = None  # Of the last step, within an epoch.

    def __str__(self) -> str:
        """It counts epochs from 0, as the loader and `initial_epoch` do."""
        return f"epoch {self.epoch}, after {self.step} of its steps"


@dataclasses.dataclass
class _LastFit:
    """What a model's latest `fit` in this process tells its next one."""

    folder: str
    script_rates: dict[str, float]  # As the script has last set them.
    rates: dict[str, float]  # As they were last seen. Callbacks may have moved them.
    epochs: int | None = None  # The argument, if it has returned with them all behind it.
    latest: str | None = None  # The checkpoint that was its end.
    unsaved: State | None = None  # Where it broke off, if that was before its first checkpoint.


_last_fits: weakref.WeakKeyDictionary[Any, _LastFit] = weakref.WeakKeyDictionary()


class Resumer:
    """For one call of `fit`, once the other callbacks have begun."""

    def __init__(
        self, fit: internals.Fit, positions: LoaderPositions, loaders: list[Loader], folder: Folder
    ) -> None:
        self._fit, self._positions, self._loaders, self._folder = fit, positions, loaders, folder
        reached = training_state.reached_by(fit.model)
        # The last callback holds this object. A cycle would keep the loader's workers alive.
        self._attributes = Attributes(fit.callbacks[:-1], reached)
        self._rates = Rates(reached)
        last = _last_fits.get(fit.model)
        self._last = last = last if last and last.folder == str(folder) else None
        rates = self._rates.read()
        carried = {
            path: last.script_rates[path]
            for path, rate in rates.items()
            if last and last.rates.get(path) == rate
        }
        self._own = _LastFit(str(folder), rates | carried, rates)
        self._recipe = recipe.recipe_of(fit, reached, loaders[0], self._own.script_rates)
        self._recipes: recipe.Recipes = []
        self._never_finite: list[str] | None = None
        self._unfinished: State | None = None  # The checkpoint, if it is from within an epoch.
        self._new_rates: set[str] = set()  # Those for which the checkpoint's don't count.

    def begin(self, found: tuple[str, State] | None, *, allow_new_data: bool) -> FitProgress:
        """A checkpoint that doesn't fit raises, and changes nothing."""
        if found:
            progress = self._resume(*found, allow_new_data=allow_new_data)
        else:
            self._recipes = recipe.with_run([], self._fit.epochs, self._recipe)
            progress = self._go_on_without_checkpoint()
            csv_logs.begin_anew(self._fit.callbacks)
        _last_fits[self._fit.model] = self._own
        self.note_rates()
        return progress

    def begin_steps(self) -> None:
        """By now Keras has reset the metrics, and callbacks have begun the epoch a second time."""
        if state := self._unfinished:
            self._unfinished = None
            rates = {
                path: own for path, own in self._rates.read().items() if path in self._new_rates
            }
            self._assign(state, rates)
            training_state.assign_metrics(self._fit.model, state)

    def after_first_step(self) -> None:
        self._attributes.note_new_objects(reached := self._reached())
        if self._never_finite is None:
            state = training_state.read_model(self._fit.model, reached)
            self._never_finite = finite.by_design(state)

    def note_rates(self) -> None:
        """`fit` may raise at any time, and the next one must tell who has changed a rate."""
        if not internals.is_state_detached(self._fit.model):
            self._own.rates = self._rates.read()

    def read(self, progress: FitProgress) -> State:
        reached, callbacks = self._reached(), self._fit.callbacks
        state = {
            **progress._asdict(),
            "stopped": bool(self._fit.model.stop_training),
            "first_rates": self._own.script_rates,
            "recipes": self._recipes,
            "loaders": self._positions.read(),
            "callbacks": training_state.read_callbacks(callbacks),
            "csv": csv_logs.read(callbacks),
            "attributes": self._attributes.read(reached),
            **training_state.read_model(self._fit.model, reached),
        }
        return state if self._never_finite is None else state | {"never_finite": self._never_finite}

    def remember(self, progress: FitProgress) -> None:
        self._own.unsaved = {"progress": progress, "loaders": self._positions.read()}

    def end(self, progress: FitProgress, latest: str | None) -> None:
        self.note_rates()
        if progress.epoch >= self._fit.epochs or not progress.step:
            self._own.epochs = self._fit.epochs
        if not progress.step and progress.epoch <= self._fit.epochs:
            self._own.latest = latest

    def _reached(self) -> Reached:
        internals.attach_state(self._fit.model)
        return training_state.reached_by(self._fit.model)

    def _go_on_without_checkpoint(self) -> FitProgress:
        """The model has the steps of a `fit` that broke off, so they must not be trained again."""
        unsaved = self._last and self._last.unsaved
        if not unsaved or unsaved["progress"].epoch < self._fit.initial_epoch:
            return FitProgress(self._fit.initial_epoch)
        progress: FitProgress = unsaved["progress"]
        self._positions.assign(unsaved["loaders"], allow_new_data=True)
        self._positions.resume()
        self._fit.begin_at(progress.epoch)
        logger.warning("Going on where the last fit broke off: %s.", str(progress))
        return progress

    def _resume(self, name: str, state: State, *, allow_new_data: bool) -> FitProgress:
        fit, place = self._fit, f"{self._folder}/{name}"
        progress = FitProgress(*(state[field] for field in FitProgress._fields))
        if progress.epoch < fit.initial_epoch:
            progress = FitProgress(fit.initial_epoch, total_steps=progress.total_steps)
        has_stopped = training_state.has_stopped_early(fit.callbacks, state["callbacks"])
        trains = not has_stopped and progress.epoch < fit.epochs
        self._refuse_repeated_call(progress, trains=trains)
        # What the script has changed between two calls of `fit` must stay changed.
        is_current = bool(self._last and self._last.latest == name)
        params = [(own := port_of(each).params, own.latest) for each in self._loaders]
        is_anew, changes = self._check(place, state, trains=trains, allow_new_data=allow_new_data)

        self._recipes, self._never_finite = state.get("recipes", []), state.get("never_finite")
        if trains and (not self._last or self._last.epochs == 0):  # The model is as it was built.
            self._recipes = recipe.with_run(self._recipes, fit.epochs, self._recipe)
        if is_current:
            for own, latest in params:
                own.set(latest)
            training_state.assign_callbacks(fit.callbacks, state["callbacks"])
            self._attributes.keep_saving(state.get("attributes", {}))
        else:
            if distributed.current().has_odd_first_step:
                training_state.rehearse(
                    fit.model, fit.model.train_function, [self._look_at_a_batch()]
                )
            self._positions.resume()
            self._assign(state, rates := self._script_rates(state, progress, trains=trains))
            self._new_rates = set(self._own.rates if recipe.SCHEDULE in changes else rates)
        self._unfinished = state if progress.step else None
        csv_logs.resume(fit.callbacks, state.get("csv", []), progress.epoch, trains=trains)
        fit.begin_at(progress.epoch if trains else fit.epochs)

        if not trains and fit.initial_epoch < fit.epochs:
            logger.warning(
                "The run in %s has %s, so fit trains nothing, and the model is that run's. For "
                "another run, such as the next fold, use another directory.",
                self._folder,
                "stopped early" if has_stopped else f"finished its {progress.epoch} epochs",
            )
        elif trains and (is_anew or not is_current):
            text = f"Resuming from {place}: {progress}."
            text += " Data that differ from the checkpoint's begin anew." * is_anew
            if told := [each for each in changes if each not in recipe.NO_NEWS]:
                text += f" The script has changed its {', '.join(told)}."
            logger.warning("%s", text)
        return progress

    def _refuse_repeated_call(self, progress: FitProgress, *, trains: bool) -> None:
        fit, before = self._fit, self._last and self._last.epochs
        if not trains and before and fit.initial_epoch < fit.epochs <= before:
            raise Error(
                f"This fit would train nothing: the model has just ended fit(epochs={before}) in "
                f"{self._folder}, and epochs counts from the start of that run. To train on, pass "
                f"initial_epoch={progress.epoch} and epochs={progress.epoch + fit.epochs}. For "
                "another run, use another directory."
            )

    def _check(
        self, place: str, state: State, *, trains: bool, allow_new_data: bool
    ) -> tuple[bool, list[str]]:
        """Moves the loaders. Gives whether one begins anew, and what the script has changed."""
        before, way_out = self._positions.read(), _NEW_DATA
        try:
            is_anew = self._positions.assign(state["loaders"], allow_new_data=allow_new_data)
            way_out = _NEW_DIRECTORY
            training_state.prepare_model(self._fit.model, state, self._look_at_a_batch)
            self._attributes.check(state.get("attributes", {}), self._reached())
            return is_anew, self._changes(state, trains=trains, allow_new_data=allow_new_data)
        except StatusError as error:
            self._positions.assign(before)
            cause = str(error).partition(" To keep the weights")[0]  # That way is for set_status.
            text = f"Can't resume from {place}. {cause} Nothing was deleted. {way_out}"
            raise StatusError(text) from None

    def _changes(self, state: State, *, trains: bool, allow_new_data: bool) -> list[str]:
        """Raises StatusError if this is another run than the one that has finished here."""
        fit, recipes = self._fit, state.get("recipes")
        if self._last or not recipes or fit.initial_epoch >= fit.epochs:
            return []
        changes = recipe.differences(recipes, fit.epochs, self._recipe)
        if not trains:
            refused = [each for each in changes if not (allow_new_data and each in recipe.OF_DATA)]
        elif state["epoch"] >= recipes[-1]["epochs"] or state.get("stopped"):
            refused = [each for each in changes if each == recipe.MODEL]  # Rates and data may vary.
        else:
            refused = []
        if refused:
            raise StatusError(
                f"Its run has finished, and this script differs from that one in its "
                f"{', '.join(refused)}. To go on from it anyway, first call fit with epochs=0."
            )
        return changes

    def _look_at_a_batch(self) -> Any:
        batch = backends.current().first_batch(self._fit)
        self._positions.undo_look()
        return batch

    def _script_rates(
        self, state: State, progress: FitProgress, *, trains: bool
    ) -> dict[str, float]:
        """The rates for which the script's values count, and not the checkpoint's."""
        own, last = self._own, self._last
        if (progress.epoch, progress.step) > (self._fit.epochs, 0):
            return own.rates  # A later `fit` saved it, and the script will set the rates for that.
        first, is_broken_off = state.get("first_rates", {}), last and last.epochs is None
        rates = {
            path: rate
            for path, rate in own.script_rates.items()
            if first.get(path, rate) != rate
            or (last and is_broken_off and last.rates.get(path) != own.rates[path])
        }
        for path, rate in rates.items() if trains else ():
            logger.warning("The learning rate of %s is now the script's, %g.", path, rate)
        return rates

    def _assign(self, state: State, rates: dict[str, float]) -> None:
        training_state.assign_variables(self._fit.model, state)
        training_state.assign_callbacks(self._fit.callbacks, state["callbacks"])
        self._attributes.assign(state.get("attributes", {}), self._reached())
        self._rates.assign(rates)
