"""Where `fit` is in its loaders' streams, by counting steps: tf.data reads ahead of them."""

from __future__ import annotations

import math

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.checkpoint.archive import State
from tfmpload.adapters.keras.result import KerasData
from tfmpload.adapters.origin import origin
from tfmpload.cursor.passes import Bookmark
from tfmpload.cursor.status.fields import Place, Status
from tfmpload.errors import StatusError
from tfmpload.loader import Loader, port_of


class LoaderPositions:
    """A pass is what one tf.data iterator gives: as many epochs of the loader as it repeats."""

    def __init__(self, fit: internals.Fit, loaders: list[Loader]) -> None:
        self._fit = fit
        self._repeats = _checked_repeats(fit, loaders[0])
        self._steps = port_of(loaders[0]).steps or math.inf  # In one of the loader's epochs.
        self._cardinality = self._repeats and self._repeats * self._steps
        self._loader = loaders[0]
        self._training = self._next_pass()
        self._pass_end = 0.0  # The loader's epoch that the pass stops short of.
        self._is_open = self._resumes = False

        found = origin(fit.validation_data)
        if found and found.loader is loaders[0] and (self._repeats > 1 or _is_endless(loaders[0])):
            raise ValueError(
                "A repeated dataset can't share its loader with validation_data, because each "
                "moves the other's position. Call make_dataset once for each."
            )
        self._others = loaders[1:]
        if found and found.loader not in loaders:
            self._others = [*self._others, found.loader]

    def read(self) -> State:
        return {
            "training": port_of(self._loader).status_at(self._training),
            "pass_end": None if self._pass_end == math.inf else int(self._pass_end),
            "others": [_status_of_next_pass(loader) for loader in self._others],
        }

    def assign(self, state: State, *, allow_new_data: bool = False) -> bool:
        """Raises StatusError if a status doesn't fit. The loaders before that one have moved.

        With `allow_new_data` such a loader stays where it is, and the result is True.
        """
        # A loader that has been added since starts where it stands.
        statuses, unmoved = [state["training"], *state["others"]], []
        for loader, status in zip([self._loader, *self._others], statuses, strict=False):
            try:
                loader.set_status(status)
            except StatusError:
                if not allow_new_data:
                    raise
                unmoved.append(loader)
        self._training = self._next_pass()
        self._begin_pass()
        has_end = state["pass_end"] is not None and self._pass_end < math.inf
        if has_end and self._loader not in unmoved:
            self._pass_end = min(self._pass_end, state["pass_end"])
        return bool(unmoved)

    def resume(self) -> None:
        """The first pass is the rest of an earlier run's, whatever callbacks set before it."""
        self._resumes = True

    def undo_look(self) -> None:
        """A sampler is asked anew."""
        plan, position, bad_samples = self._training.place
        place = Place(*plan.unasked(position), bad_samples)
        self._training = port_of(self._loader).cursor.seek(place)

    def begin_epoch(self, step: int) -> int:
        """Puts the loader where this step of the epoch reads. Gives the first step to run."""
        begins_pass = not step and not self.left
        if begins_pass:
            self._begin_pass()
        if begins_pass or not self._is_open:
            self._fit.drop_iterator()
            port = port_of(self._loader)
            self._training = port.cursor.seek(self._training.place)
            port.check_resumable(self._training)
            # New params of an endless loader hold at once, so one of Keras's epochs may bring them.
            keeps_params = self._resumes and (step > 0 or not _is_endless(self._loader))
            port.params.is_resuming |= keeps_params and not self._is_open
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

    def end(self) -> None:
        self._fit.end_steps()
        self._fit.drop_iterator()

    def _begin_pass(self) -> None:
        is_endless = _is_endless(self._loader)
        self._pass_end = math.inf if is_endless else self._training.epoch + self._repeats

    def _next_pass(self) -> Bookmark:
        return port_of(self._loader).cursor.next_pass(repeats=self._repeats > 1)


def _status_of_next_pass(loader: Loader) -> Status:
    port = port_of(loader)
    return port.status_at(port.cursor.next_pass(repeats=True))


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
