"""`CheckpointCallback`: a `fit` that was killed goes on as if nothing had happened."""

from __future__ import annotations

import copy
import os
from typing import Any

import keras

from tfmpload import checks
from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.checkpoint import csv_logs
from tfmpload.adapters.keras.checkpoint.folders import folder_at
from tfmpload.adapters.keras.checkpoint.run import FitFollower, Logs, Settings
from tfmpload.adapters.origin import origin
from tfmpload.errors import without_secrets
from tfmpload.loader import Loader


class CheckpointCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves model, optimizer, callbacks and loaders together, and resumes when `fit` starts.

    It also saves at each epoch's end, and on SIGTERM and Ctrl-C, which then take effect.

    Args:
        directory: A folder for this run alone, or the URL of one. It is made if it is missing.
            Processes that train together may share it, or each have their own.
        dataset: What `make_dataset` or `for_keras` returned, or its `Loader`, or a list of these
            with the training one first. `fit` may get it mapped, prefetched or repeated.
        every_steps: Save after every so many steps.
        every_seconds: Save after the first step that ends this long after the last save.
        keep: How many of the newest checkpoints stay.
        allow_new_data: If a loader's data differ from the checkpoint's, keep the weights and
            begin that loader anew, in place of raising `StatusError`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        dataset: Any,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = 300,
        keep: int = 2,
        allow_new_data: bool = False,
    ) -> None:
        super().__init__()
        self._settings = Settings(
            folder_at(directory),
            _loaders(dataset),
            checks.optional_integer("every_steps", every_steps, 1),
            checks.optional_seconds("every_seconds", every_seconds),
            checks.integer("keep", keep, 1),
            checks.flag("allow_new_data", allow_new_data),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> CheckpointCallback:
        """The copy has the same folder and loaders, because `fit` will read the same dataset."""
        made = memo[id(self)] = copy.copy(self)
        memo[id(self._settings)] = self._settings
        made.__dict__.update(copy.deepcopy({**vars(self), internals.MODEL_OF_CALLBACK: None}, memo))
        return made

    def set_model(self, model: Any) -> None:
        internals.check_model(model, "CheckpointCallback")
        super().set_model(model)
        csv_logs.protect(internals.callbacks_of_starting_fit())

    def on_train_begin(self, logs: Logs = None) -> None:
        fit = internals.Fit()
        rivals = (CheckpointCallback, keras.callbacks.BackupAndRestore)
        for other in fit.callbacks:
            if isinstance(other, rivals) and other is not self:
                raise ValueError(
                    f"Only one callback can resume fit. Remove the other {type(other).__name__}."
                )
        fit.call_last(FitFollower(self._settings, fit))


def _loaders(dataset: Any) -> list[Loader]:
    given = dataset if isinstance(dataset, (list, tuple)) and dataset else [dataset]
    loaders = []
    for each in given:
        found = origin(each)
        if not found and not isinstance(each, Loader):
            raise TypeError(
                "dataset must be what make_dataset returned, or for_keras, or a Loader, or a list "
                f"of these, not {without_secrets(repr(each)):.80}."
            )
        loaders.append(found.loader if found else each)
    return loaders
