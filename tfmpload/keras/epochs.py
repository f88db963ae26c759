"""Warns where Keras's epochs are not the loader's, and that matters."""

from __future__ import annotations

import math

from tfmpload.keras import internals
from tfmpload.loader import Loader, port_of


def check_epochs(fit: internals.Fit, loader: Loader) -> None:
    port = port_of(loader)
    if port.has_epoch_hooks and port.steps == math.inf:
        port.say(
            "The PyDataset is endless, so its on_epoch_begin runs once and its on_epoch_end never, "
            "and not in each of Keras's epochs. Give it a length."
        )
    elif port.has_epoch_hooks and port.steps and fit.steps_per_epoch not in (None, port.steps):
        port.say(
            f"The PyDataset's on_epoch_begin and on_epoch_end run once in {len(loader)} batches, "
            f"its own length, and not once in steps_per_epoch={fit.steps_per_epoch} as under "
            "Keras. Leave out steps_per_epoch, or give the PyDataset that length."
        )
