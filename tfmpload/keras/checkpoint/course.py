"""Where `fit` is in its loaders' streams, by counting steps: tf.data reads ahead of them."""

from __future__ import annotations

import math

from tfmpload.cursor import Bookmark
from tfmpload.errors import StatusError
from tfmpload.keras import internals
from tfmpload.keras.checkpoint.archive import State
from tfmpload.keras.data import KerasData
from tfmpload.loader import Loader, port_of
from tfmpload.status import Status
from tfmpload.tf.origin import origin


class Course:
    """A pass is what one tf.data iterator gives: as many epochs of the loader as it repeats."""

    def __init__(self, fit: internals.Fit, loaders: list[Loader]) -> None:
        self._fit = fit
        self._repeats = _checked_repeats(fit, loaders[0])
        self._steps = port_of(loaders[0]).steps or math.inf  # In one of the loader's epochs.
        self._cardinality = self._repeats and self._repeats * self._steps
        self._loader = loaders[0]
        self._training = port_of(loaders[0]).bookmark()
        self._pass_end = 0.0  # The loader's epoch that the pass stops short of.
        self._is_open = self._resumes = False

        self._validation_loader: Loader | None = None
        self._validation: Bookmark | None = None
        self._validation_steps = self._validation_repeats = 0.0
        found = origin(fit.validation_data)
        if found and found.loader is loaders[0] and (self._repeats > 1 or _is_endless(loaders[0])):
            raise ValueError(
                "A repeated dataset can't share its loader with validation_data, because each "
                "moves the other's position. Call make_dataset once for each."
            )
        if found and found.loader is not loaders[0] and found.repeats is not None:
            self._validation_loader = found.loader
            self._validation = port_of(found.loader).bookmark()
            calls = -(-(fit.validation_steps or 0) // fit.steps_per_execution)
            self._validation_steps = calls * fit.steps_per_execution or math.inf
            self._validation_repeats = found.repeats
        self._others = loaders[1:]
        if found and found.loader not in loaders:
            self._others = [*self._others, found.loader]

    def read(self) -> State:
        return {
            "training": self._training.status(),
            "pass_end": None if self._pass_end == math.inf else int(self._pass_end),
            "others": [self._status_of(loader) for loader in self._others],
        }

    def assign(self, state: State) -> None:
        """Raises StatusError if a status doesn't fit. The loaders before that one have moved."""
        # A loader that has been added since starts where it stands.
        statuses = [state["training"], *state["others"]]
        for loader, status in zip([self._loader, *self._others], statuses, strict=False):
            loader.set_status(status)
        self._training = port_of(self._loader).bookmark()
        if self._validation_loader is not None:
            self._validation = port_of(self._validation_loader).bookmark()
        self._begin_pass()
        if state["pass_end"] is not None and self._pass_end < math.inf:
            self._pass_end = min(self._pass_end, state["pass_end"])

    def resume(self) -> None:
        """The first pass is the rest of an earlier run's, whatever callbacks set before it."""
        self._resumes = True

    def undo_look(self) -> None:
        self._training.undo_look()

    def check_steering(self) -> None:
        """Between two of Keras's epochs."""
        port = port_of(self._loader)
        is_steered = (port.is_steered or port.params.are_used) and port.steps != math.inf
        if is_steered and port.has_begun_epoch_after(self._training):
            port.say(
                "The loader's next epoch was begun before the callbacks had ended this one, so "
                "its sampler and params depend on timing, and a resume may differ. Leave out the "
                "prefetch() after repeat(): the loader reads ahead by itself. With for_keras on "
                "a GPU, leave out steps_per_epoch."
            )

    def begin_epoch(self, step: int) -> int:
        """Puts the loader where this step of the epoch reads. Gives the first step to run."""
        begins_pass = not step and not self.left
        if begins_pass:
            self._begin_pass()
        if begins_pass or not self._is_open:
            self._fit.drop_iterator()
            self._training.go_back()
            port_of(self._loader).params.is_resuming |= self._resumes and not self._is_open
            self._is_open = True
        if step and self._cardinality < math.inf:  # The batch size may have changed.
            done = int(self._cardinality - self.left)
            step = min(step, done) if self._fit.steps_per_epoch else done
        return step - step % self._fit.steps_per_execution

    @property
    def left(self) -> float:
        """The batches that the pass has still to give."""
        mark = self._training
        if mark.epoch >= self._pass_end:
            return 0
        if (remaining := mark.remaining) is None:
            return math.inf
        later = self._pass_end - mark.epoch - 1
        return remaining + (later and later * self._steps)

    def count_execution(self) -> int:
        """Counts one call of the train function, and gives the batches that it has trained."""
        batches = int(min(self._fit.steps_per_execution, self.left))
        self._training.advance(batches)
        return batches

    def begin_validation(self) -> None:
        if self._validation:
            self._validation.go_back()

    def count_validation(self) -> None:
        """An epoch that is left unfinished is read again."""
        mark, steps, passes = self._validation, self._validation_steps, self._validation_repeats
        while mark and passes > 0 and (remaining := mark.remaining) and remaining <= steps:
            mark.advance(remaining)
            steps, passes = steps - remaining, passes - 1

    def end(self) -> None:
        """Leaves the loaders at what was trained and evaluated, not at what was read ahead."""
        self._fit.end_steps()
        self._fit.drop_iterator()
        self._training.go_back()
        self.begin_validation()

    def _begin_pass(self) -> None:
        is_endless = _is_endless(self._loader)
        self._pass_end = math.inf if is_endless else self._training.epoch + self._repeats

    def _status_of(self, loader: Loader) -> Status:
        if self._validation and self._validation_loader is loader:
            return self._validation.status()
        return port_of(loader).bookmark().status()


def _is_endless(loader: Loader) -> bool:
    return port_of(loader).steps == math.inf


def _checked_repeats(fit: internals.Fit, loader: Loader) -> float:
    found = origin(fit.data)
    if found is None or found.loader is not loader:
        raise StatusError(
            "fit doesn't read the dataset that CheckpointCallback was given, or not that alone. "
            "Give both the result of one make_dataset or for_keras call; in a list, it comes first."
        )
    if isinstance(fit.data, KerasData) and fit.steps_per_epoch:
        return math.inf
    if (repeats := found.repeats) is None:
        raise StatusError(
            f"The steps of fit no longer match the loader's batches, after "
            f"{' and '.join(found.obstacles)}, so CheckpointCallback can't tell where to resume. "
            "Only map, prefetch, prefetch_to_device and repeat may follow make_dataset. Shuffle "
            "and batch with its own arguments, and shorten epochs with repeat() and "
            "steps_per_epoch."
        )
    if 1 < repeats < math.inf and fit.steps_per_execution > 1:
        raise StatusError(
            "CheckpointCallback can't resume repeat(count) with steps_per_execution. "
            "Use repeat() without a count, and steps_per_epoch."
        )
    return repeats
