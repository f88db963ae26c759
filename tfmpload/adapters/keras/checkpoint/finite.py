"""Whether a checkpoint's model can be trained on, or has been lost to NaN or infinity.

Some variables are never finite by design, as a mask of `-inf` is. A run notes those after its
first step, and they don't count.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmpload.adapters.keras.checkpoint.archive import State


def is_finite(state: State) -> bool:
    if "never_finite" in state:
        return all(fault in state["never_finite"] for fault, _ in _faults(state))
    # Formats 1 and 2 don't say what is by design. There the running loss has to agree.
    metrics = [each["value"] for each in state.get("metrics", ())]
    return not (any(map(_has_nan, metrics)) and any(_faults(state)))


def by_design(state: State) -> list[str]:
    """For the state after a run's first step. A trainable weight is never meant to be NaN."""
    return [fault for fault, may_be_meant in _faults(state) if may_be_meant]


def _faults(state: State) -> Iterator[tuple[str, bool]]:
    lists = {"variables": state.get("variables", ()), **state.get("reached", {})}
    for path, entries in lists.items():
        for number, entry in enumerate(entries):
            value, is_trainable = entry["value"], entry.get("trainable", False)
            if not _is_float(value) or np.isfinite(value).all():
                continue
            if _has_nan(value):
                yield f"{path} {number} nan", not is_trainable
            elif is_trainable:  # An optimizer's sums may overflow, and training goes on.
                yield f"{path} {number} inf", True


def _is_float(value: Any) -> bool:
    return bool(value.dtype.kind in "fc" or "float" in value.dtype.name)  # Such as bfloat16.


def _has_nan(value: Any) -> bool:
    return _is_float(value) and bool(np.isnan(value).any())
