"""Keeps Keras from taking the length of a stream's first epoch for that of all.

Keras cuts off a later epoch that is longer. That is any after a resumed one, and some with `Pack`
or a random filter. It tells no dataset and no callback of that, so this wraps its private loop.
Before 3.16, it also runs a part of one more step when such an epoch ends.
"""

from __future__ import annotations

import functools
from typing import Any

import keras

from tfmpload.adapters.keras import internals
from tfmpload.adapters.origin import origin
from tfmpload.cursor.port import Port
from tfmpload.loader import port_of


def lift_cap(port: Port) -> None:
    if not internals.before_each_epoch(uncap) and port.steps is None:
        port.say(
            "This Keras may cut each epoch of a stream down to the length of the first. Upgrade "
            "tfmpload, or use an endless stream with steps_per_epoch."
        )


def uncap(epochs: internals.Epochs) -> None:
    found = origin(epochs.dataset)
    port = found and port_of(found.loader)
    is_open = epochs.adapter.num_batches is None or hasattr(epochs.adapter, "has_likely_length")
    if is_unknown := port and port.steps is None and is_open:
        epochs.forget_length()
    # Dropping and excluding may leave out whole batches.
    if is_unknown or (port and (port.on_error == "drop" or port.excluded)):
        if not epochs.steps_per_epoch:  # Earlier versions warn of an epoch that has simply ended.
            epochs.silence_end_of_data()
        if (call := internals.running_call()) and call.name != "predict":
            _fetch_before_each_step(call.model, call.function_name)


def _fetch_before_each_step(model: Any, name: str) -> None:
    """Before 3.16, Keras fetches in the step's graph, where ops that need no data run though the
    fetch fails. One of them counts the optimizer's steps. This fetches first, as 3.16 does.
    """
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
