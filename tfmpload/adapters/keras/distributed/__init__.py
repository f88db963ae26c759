"""Several devices and processes, on JAX and torch. Only the file of the one in use is imported."""

from __future__ import annotations

import importlib

import keras

from tfmpload.adapters.keras.distributed.processes import Processes


def current() -> Processes:
    """Those that train together under Keras's distribution as it is now."""
    if (name := keras.backend.backend()) not in ("jax", "torch"):
        return Processes()
    return importlib.import_module(f"{__name__}.{name}").current()  # type: ignore[no-any-return]
