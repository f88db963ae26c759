"""What differs between Keras's backends. Only the file of the one in use is imported."""

from __future__ import annotations

import functools
import importlib

import keras

from tfmpload.adapters.keras.backends.base import Backend


@functools.cache
def current() -> Backend:
    if (name := keras.backend.backend()) not in ("jax", "tensorflow", "torch"):
        return Backend()  # The others only predict and evaluate.
    return importlib.import_module(f"{__name__}.{name}").BACKEND  # type: ignore[no-any-return]
