"""What all formats of a status share: their numbers, and the checked reading of a field."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfmpload.errors import StatusError
from tfmpload.plans.plan import Position, Positions
from tfmpload.samples.hashing import Indices

FORMAT = 2
STREAM_FORMAT = 3  # That of a stream, a `Mix` or `Pack`.

MOST_SEED_BITS = 8192
MOST_EPOCHS = 10**12
MOST_REPLAYED_EPOCHS = 10**6

Status = dict[str, Any]

_BARE_KEYS = {"epoch", "batch_idx", "data_ids"}
_MISMATCHES = {
    "length": "a source of another length",
    "order": "another shuffle or sampler",
    "same_each_epoch": "another same_each_epoch",
    "seed": "another seed",
    "names": "other file names, or the same ones in another order (sort them)",
    "global_batch_size": "another global batch size, on which this loader's batches depend",
    "mix": "a Mix where there is none now, or the other way round",
    "pack": "Pack where there is none now, or the other way round",
    "endless": "an endless source where it is finite now, or the other way round",
    "sources": "another number of sources",
    "parts": "another number of parts",
    "interleave": "another interleave",
    "window": "another window",
}


class Place(NamedTuple):
    """All that a status says."""

    plan: Positions
    position: Position
    bad_samples: int = 0  # Those that the epoch has tolerated so far.


def is_bare(status: Any) -> bool:
    """Whether it is an order and a place in it, written by hand."""
    return isinstance(status, Mapping) and "data_ids" in status and _BARE_KEYS.issuperset(status)


def check_format(status: Any, own: int) -> None:
    """Raises unless a loader that writes format `own` can read the status."""
    if not isinstance(status, Mapping):
        raise StatusError(
            f"A status is a dict from get_status(), not {_shown(status)}. "
            "If it is JSON text, pass it through json.loads."
        )
    if (found := count_in(status, "format", 1)) > STREAM_FORMAT:
        raise StatusError(
            f"The status has format {found}, and this tfmpload reads formats up to "
            f"{STREAM_FORMAT}. Upgrade tfmpload."
        )
    if (found == STREAM_FORMAT) != (own == STREAM_FORMAT):
        raise StatusError(
            f"The status was saved {'with' if found == STREAM_FORMAT else 'without'} a stream, a "
            "Mix or Pack, and this loader is of the other kind. Make the loader as it was then."
        )


def check_identity(status: Mapping[str, Any], identity: Status) -> None:
    for key, own in identity.items():
        saved = field_of(status, key)
        if not isinstance(saved, (str, numbers.Integral, np.bool_, type(None))):
            raise damaged(key, saved, f"like this loader's {own!r}")
        if saved != own:
            raise StatusError(
                f"The status was saved with {_MISMATCHES[key]}: its {key} is {_shown(saved)}, "
                f"and this loader's is {own!r}. Make the loader as it was then."
            )


def has_other_content(status: Mapping[str, Any], own: str | None) -> bool:
    saved = field_of(status, "content")
    if saved is not None and not (isinstance(saved, str) and re.fullmatch("[0-9a-f]{16}", saved)):
        raise damaged("content", saved, "a digest or null")
    return bool(saved and own and saved != own)


def ids_in(status: Mapping[str, Any], key: str, length: int) -> Indices:
    given = field_of(status, key)
    try:
        ids = np.array(given)
    except (TypeError, ValueError, OverflowError):
        ids = np.array(None)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise damaged(key, given, "a list of integers")
    if (outside := ids[(ids < 0) | (ids >= length)]).size:
        raise StatusError(
            f"The status has {outside[0]} in its {key}, and the source only {length} items."
        )
    return ids.astype(np.int64)


def field_of(status: Mapping[str, Any], key: str) -> Any:
    if key not in status:
        raise StatusError(f"The status is damaged: it lacks {key!r}, and has only {list(status)}.")
    return status[key]


def count_in(status: Mapping[str, Any], key: str, minimum: int = 0, maximum: int = 2**63) -> int:
    value = field_of(status, key)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise damaged(key, value, f"an integer of at least {minimum}")
    if int(value) > maximum:
        raise damaged(key, value, f"at most {_shown(maximum)}")
    return int(value)


def damaged(key: str, value: Any, expected: str) -> StatusError:
    return StatusError(
        f"The status is damaged: its {key} is {_shown(value)}, but must be {expected}."
    )


def _shown(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    try:
        return f"{value!r:.200}"
    except (ValueError, RecursionError):
        return f"a {type(value).__name__} that is too large to show"
