"""Keeps Keras from taking the length of a stream's first epoch for that of all.

Keras cuts off a later epoch that is longer. That is any after a resumed one, and some with `Pack`
or a random filter. It tells no dataset and no callback of that, so this wraps its private loop.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tfmpload import effects
from tfmpload.adapter import Port
from tfmpload.loader import port_of
from tfmpload.tf.origin import origin

_MODULE = "keras.src.trainers.epoch_iterator"


def lift_cap(port: Port) -> None:
    __import__("keras")
    epochs = getattr(sys.modules.get(_MODULE), "EpochIterator", None)
    if not effects.wrap(epochs, "_enumerate_iterator", _uncapped):
        port.say(
            "This Keras may cut each epoch of a stream down to the length of the first. Upgrade "
            "tfmpload, or use an endless stream with steps_per_epoch."
        )


def _uncapped(original: Callable[[Any], Any], epochs: Any) -> Any:
    found = origin(getattr(getattr(epochs, "data_adapter", None), "_dataset", None))
    if found and port_of(found.loader).steps is None and epochs.data_adapter.num_batches is None:
        epochs._num_batches = None
        if not epochs.steps_per_epoch:  # Earlier versions warn of a stream that has simply ended.
            epochs._interrupted_warning = lambda: None
    return original(epochs)
