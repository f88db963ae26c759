"""Keeps Keras from taking the length of a stream's first epoch for that of all.

Keras cuts off a later epoch that is longer. That is any after a resumed one, and some with `Pack`
or a random filter. It tells no dataset and no callback of that, so this wraps its private loop.
Before 3.16, it also runs a part of one more step when such an epoch ends.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from tfmpload.adapters.origin import origin
from tfmpload.cursor.port import Port
from tfmpload.loader import port_of
from tfmpload.system import effects

_MODULE = "keras.src.trainers.epoch_iterator"
_FUNCTIONS = {"fit": "train_function", "evaluate": "test_function"}


def lift_cap(port: Port) -> None:
    __import__("keras")
    epochs = getattr(sys.modules.get(_MODULE), "EpochIterator", None)
    if not effects.wrap(epochs, "_enumerate_iterator", _uncapped) and port.steps is None:
        port.say(
            "This Keras may cut each epoch of a stream down to the length of the first. Upgrade "
            "tfmpload, or use an endless stream with steps_per_epoch."
        )


def _uncapped(original: Callable[[Any], Any], epochs: Any) -> Any:
    found = origin(getattr(getattr(epochs, "data_adapter", None), "_dataset", None))
    port = found and port_of(found.loader)
    if is_unknown := port and port.steps is None and epochs.data_adapter.num_batches is None:
        epochs._num_batches = None
    if is_unknown or (port and port.on_error == "drop"):  # That may leave out whole batches.
        if not epochs.steps_per_epoch:  # Earlier versions warn of an epoch that has simply ended.
            epochs._interrupted_warning = lambda: None
        if (call := running_call()) and (name := _FUNCTIONS.get(call.f_code.co_name)):
            _fetch_before_each_step(call.f_locals.get("self"), name)
    return original(epochs)


def _fetch_before_each_step(model: Any, name: str) -> None:
    """Before 3.16, Keras fetches in the step's graph, where ops that need no data run though the
    fetch fails. One of them counts the optimizer's steps. This fetches first, as 3.16 does.
    """
    keras = sys.modules["keras"]
    function: Any = getattr(model, name, None)
    if (
        tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
        or keras.backend.backend() != "tensorflow"
        or not str(getattr(function, "__module__", "")).startswith("keras.")  # It is the user's.
        or hasattr(function, "__wrapped__")
        or model.steps_per_execution > 1
    ):
        return

    def fetching(iterator: Any) -> Any:
        if hasattr(iterator, "get_next_as_optional"):
            if not (fetched := iterator.get_next_as_optional()).has_value():
                raise StopIteration
            iterator = iter([fetched.get_value()])
        return function(iterator)

    vars(model)[name] = functools.update_wrapper(fetching, function, updated=())


def running_call() -> FrameType | None:
    """The innermost `fit`, `evaluate` or `predict` on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((f for f in frames if f.f_code.co_name in ("fit", "evaluate", "predict")), None)
