"""A position as a small dict, and back. docs/checkpoints.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from tfmpload.errors import StatusError
from tfmpload.order.permutation import Indices
from tfmpload.order.plan import Position, Positions
from tfmpload.order.sized import Order, SizedPlan
from tfmpload.sources.content import content_digest
from tfmpload.sources.digest import names_digest
from tfmpload.sources.hooks import EpochHooks

FORMAT = 2
FLOW_FORMAT = 3  # That of a stream, a `Mix` or `Pack`.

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


class StatusCodec:
    """For the places of a `SizedPlan`."""

    def __init__(self, source: Any, *, adopts_seed: bool, needs_batch_size: bool) -> None:
        # A restore runs the epoch hooks of a PyDataset once for each earlier epoch.
        self._most_epochs = MOST_REPLAYED_EPOCHS if EpochHooks.of(source) else MOST_EPOCHS
        self._source = source
        self._content = content_digest(source)  # Now, before a hook or a cache changes the source.
        self._adopts_seed = adopts_seed
        self._needs_batch_size = needs_batch_size

    def encode(self, place: Place, *, ids: bool = False) -> Status:
        plan, position = cast(SizedPlan, place.plan), place.position
        epoch = plan.epoch_of(position)
        status = self._common(place, plan.order, plan.samples_before(position))
        if ids and plan.is_endless:
            raise TypeError("An endless PyDataset has no data_ids: its batches come in order.")
        if ids or plan.is_given(epoch):
            status["data_ids"] = plan.indices(epoch, 0, plan.total(epoch)).tolist()
        return status

    def decode(self, status: Any, current: Place) -> Place:
        """Raises StatusError if it is damaged, or is not about the batches of `current`."""
        if is_bare(status):
            return self._decode_bare(status, current)
        known = cast(SizedPlan, current.plan)
        order, epoch = self._checked(status, known.order)
        stride, samples = count_in(status, "global_batch_size", 1), count_in(status, "samples")
        plan = _plan_for(order, known, epoch, status)
        if samples > plan.total(epoch):
            raise damaged("samples", samples, f"at most the epoch's {plan.total(epoch)}")
        if (batch_idx := count_in(status, "batch_idx")) not in (
            samples // stride,
            -(-samples // stride),
        ):
            expected = f"{samples // stride}, after {samples} samples in batches of {stride}"
            raise damaged("batch_idx", batch_idx, expected)
        if (bad_samples := count_in(status, "bad_samples")) > plan.total(epoch):
            raise damaged("bad_samples", bad_samples, f"at most the epoch's {plan.total(epoch)}")
        return _place(plan, epoch, samples, bad_samples)

    def changed_sources(self, status: Mapping[str, Any]) -> list[Any]:
        """Those that show other rows than they did for a status that `decode` has taken."""
        is_other = status.get("format", 1) > 1 and has_other_content(status, self._content)
        return [self._source] * is_other

    def _decode_bare(self, status: Mapping[str, Any], current: Place) -> Place:
        known = cast(SizedPlan, current.plan)
        epoch = known.epoch_of(current.position)
        if "epoch" in status:
            epoch = count_in(status, "epoch", 0, self._most_epochs)
        plan = _plan_for(known.order, known, epoch, status)
        batch_idx, steps = count_in(status, "batch_idx"), plan.steps_in(epoch)
        if batch_idx > steps:
            raise damaged("batch_idx", batch_idx, f"at most the {steps} batches of its data_ids")
        offset = min(batch_idx * plan.order.global_batch_size, plan.total(epoch))
        return _place(plan, epoch, offset, 0)

    def _common(self, place: Place, order: Order, samples: int) -> Status:
        return {
            "format": FORMAT,
            "epoch": place.plan.epoch_of(place.position),
            "batch_idx": place.plan.batch_idx(place.position),
            "samples": samples,
            "bad_samples": place.bad_samples,
            **self._identity(order),
            "content": self._content,
        }

    def _checked(self, status: Any, order: Order) -> tuple[Order, int]:
        """The order with the status's seed where that is taken over, and the epoch."""
        check_format(status, FORMAT)
        seed = count_in(status, "seed", maximum=2**MOST_SEED_BITS - 1)
        if self._adopts_seed:
            order = dataclasses.replace(order, seed=seed)
        count_in(status, "global_batch_size", 1)
        identity = self._identity(order)
        if status["format"] == 1:
            identity["names"] = names_digest(self._source, "\\")
        if not self._needs_batch_size:
            del identity["global_batch_size"]
        check_identity(status, identity)
        return order, count_in(status, "epoch", 0, self._most_epochs)

    def _identity(self, order: Order) -> Status:
        return {
            "length": order.length,
            "order": order.sampler.fingerprint(),
            "same_each_epoch": order.same_each_epoch,
            "seed": order.seed,
            "names": self._names,
            "global_batch_size": order.global_batch_size,
        }

    @functools.cached_property
    def _names(self) -> str | None:
        return names_digest(self._source)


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
    if (found := count_in(status, "format", 1)) > FLOW_FORMAT:
        raise StatusError(
            f"The status has format {found}, and this tfmpload reads formats up to {FLOW_FORMAT}. "
            "Upgrade tfmpload."
        )
    if (found == FLOW_FORMAT) != (own == FLOW_FORMAT):
        raise StatusError(
            f"The status was saved {'with' if found == FLOW_FORMAT else 'without'} a stream, a Mix "
            "or Pack, and this loader is of the other kind. Make the loader as it was then."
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


def _place(plan: SizedPlan, epoch: int, samples: int, bad_samples: int) -> Place:
    position = plan.position_at(epoch, samples)
    return Place(plan, position, bad_samples if plan.epoch_of(position) == epoch else 0)


def _plan_for(order: Order, current: SizedPlan, epoch: int, status: Mapping[str, Any]) -> SizedPlan:
    """The current plan where that will do, so that what has been loaded ahead stays of use."""
    plan = current if current.order == order and current.given is None else SizedPlan(order)
    if "data_ids" not in status:
        return plan
    ids = ids_in(status, "data_ids", order.length)
    if len(ids) > plan.epoch_length:
        raise StatusError(
            f"The status has {len(ids)} data_ids, and an epoch of this loader only "
            f"{plan.epoch_length} samples."
        )
    if len(ids) == plan.epoch_length and np.array_equal(ids, plan.indices(epoch, 0, len(ids))):
        return plan
    return SizedPlan(order, (epoch, ids))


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
