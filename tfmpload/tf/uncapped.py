"""Keeps Keras from taking the length of a stream's first epoch for that of all.

Keras cuts off a later epoch that is longer. That is any after a resumed one, and some with `Pack`
or a random filter. It tells no dataset and no callback of that, so this wraps its private loop.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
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
            if _counts_the_end_as_a_step(epochs):
                port_of(found.loader).say(
                    "Before 3.16, Keras can count one optimizer step too many as each epoch of a "
                    "stream ends, which shifts schedules. Upgrade Keras, or add a "
                    "CheckpointCallback, which avoids that."
                )
    return original(epochs)


def _counts_the_end_as_a_step(epochs: Any) -> bool:
    """The fetch is then in the step's graph, where ops that need no data run though it fails."""
    keras = sys.modules["keras"]
    return (
        tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
        and keras.backend.backend() == "tensorflow"
        and epochs.steps_per_execution == 1
        and (call := running_call()) is not None
        and call.f_code.co_name == "fit"
        and "_enumerate_iterator" not in vars(epochs)  # CheckpointCallback has set its own.
    )


def running_call() -> FrameType | None:
    """The innermost `fit`, `evaluate` or `predict` on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((f for f in frames if f.f_code.co_name in ("fit", "evaluate", "predict")), None)
