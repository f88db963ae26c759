"""A position as a small dict, and back. docs/checkpoints.md describes the format."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfmpload.errors import StatusError
from tfmpload.order.permutation import Indices
from tfmpload.order.plan import Order, Plan, Position
from tfmpload.sources.digest import names_digest

FORMAT = 1

Status = dict[str, Any]

_BARE_KEYS = {"epoch", "batch_idx", "data_ids"}
_MISMATCHES = {
    "length": "a source of another length",
    "order": "another shuffle or sampler",
    "same_each_epoch": "another same_each_epoch",
    "seed": "another seed",
    "names": "other file names, or the same ones in another order (sort them)",
    "global_batch_size": "another global batch size, on which this loader's stream depends",
}


class Place(NamedTuple):
    """All that a status says."""

    plan: Plan
    position: Position
    bad_samples: int = 0  # Those that the epoch has tolerated so far.


class StatusCodec:
    def __init__(self, source: Any, *, adopts_seed: bool, needs_batch_size: bool) -> None:
        self._source = source
        self._adopts_seed = adopts_seed
        self._needs_batch_size = needs_batch_size

    def encode(self, place: Place, *, ids: bool = False) -> Status:
        plan, position, bad_samples = place
        status: Status = {
            "format": FORMAT,
            "epoch": position.epoch,
            "batch_idx": plan.batch_idx(position),
            "samples": position.offset,
            "bad_samples": bad_samples,
            **self._identity(plan.order),
        }
        if ids or plan.is_given(position.epoch):
            status["data_ids"] = plan.indices(
                position.epoch, 0, plan.total(position.epoch)
            ).tolist()
        return status

    def decode(self, status: Any, current: Place) -> Place:
        """Raises StatusError if it is damaged, or is not about the stream of `current`."""
        if not isinstance(status, Mapping):
            raise StatusError(
                f"A status is a dict from get_status(), not {status!r:.80}. "
                "If it is JSON text, pass it through json.loads."
            )
        if "data_ids" in status and _BARE_KEYS.issuperset(status):
            return self._decode_bare(status, current)
        if (found := _count(status, "format", 1)) > FORMAT:
            raise StatusError(
                f"The status has format {found}, and this tfmpload reads formats up to {FORMAT}. "
                "Upgrade tfmpload."
            )
        order, seed = current.plan.order, _count(status, "seed")
        if self._adopts_seed:
            order = dataclasses.replace(order, seed=seed)
        stride = _count(status, "global_batch_size", 1)
        self._check_identity(status, order)
        epoch, samples = _count(status, "epoch"), _count(status, "samples")
        plan = _plan_for(order, current.plan, epoch, status)
        if samples > plan.total(epoch):
            raise _damaged("samples", samples, f"at most the epoch's {plan.total(epoch)}")
        if (batch_idx := _count(status, "batch_idx")) not in (
            samples // stride,
            -(-samples // stride),
        ):
            expected = f"{samples // stride}, after {samples} samples in batches of {stride}"
            raise _damaged("batch_idx", batch_idx, expected)
        return _settled(plan, Position(epoch, samples), _count(status, "bad_samples"))

    def _decode_bare(self, status: Mapping[str, Any], current: Place) -> Place:
        epoch = _count(status, "epoch") if "epoch" in status else current.position.epoch
        plan = _plan_for(current.plan.order, current.plan, epoch, status)
        batch_idx, steps = _count(status, "batch_idx"), plan.remaining(Position(epoch, 0))
        if batch_idx > steps:
            raise _damaged("batch_idx", batch_idx, f"at most the {steps} batches of its data_ids")
        offset = min(batch_idx * plan.order.global_batch_size, plan.total(epoch))
        return _settled(plan, Position(epoch, offset), 0)

    def _check_identity(self, status: Mapping[str, Any], order: Order) -> None:
        identity = self._identity(order)
        if not self._needs_batch_size:
            del identity["global_batch_size"]
        for key, own in identity.items():
            saved = _field(status, key)
            if not isinstance(saved, (str, numbers.Integral, np.bool_, type(None))):
                raise _damaged(key, saved, f"like this loader's {own!r}")
            if saved != own:
                raise StatusError(
                    f"The status was saved with {_MISMATCHES[key]}: its {key} is {saved!r}, and "
                    f"this loader's is {own!r}. Make the loader as it was then."
                )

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


def _settled(plan: Plan, position: Position, bad_samples: int) -> Place:
    settled = plan.advance(position, 0)
    return Place(plan, settled, bad_samples if settled.epoch == position.epoch else 0)


def _plan_for(order: Order, current: Plan, epoch: int, status: Mapping[str, Any]) -> Plan:
    """The current plan where that will do, so that what has been loaded ahead stays of use."""
    plan = current if current.order == order and current.given is None else Plan(order)
    if "data_ids" not in status:
        return plan
    ids = _ids(status["data_ids"], plan)
    if len(ids) == plan.epoch_length and np.array_equal(ids, plan.indices(epoch, 0, len(ids))):
        return plan
    return Plan(order, (epoch, ids))


def _ids(given: Any, plan: Plan) -> Indices:
    try:
        ids = np.array(given)
    except (TypeError, ValueError):
        ids = np.array(None)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise _damaged("data_ids", given, "a list of integers")
    if len(ids) > plan.epoch_length:
        raise StatusError(
            f"The status has {len(ids)} data_ids, and an epoch of this loader only "
            f"{plan.epoch_length} samples."
        )
    if (outside := ids[(ids < 0) | (ids >= plan.order.length)]).size:
        raise StatusError(
            f"The status has {outside[0]} in its data_ids, and the source only "
            f"{plan.order.length} items."
        )
    return ids.astype(np.int64)


def _field(status: Mapping[str, Any], key: str) -> Any:
    if key not in status:
        raise StatusError(f"The status is damaged: it lacks {key!r}, and has only {list(status)}.")
    return status[key]


def _count(status: Mapping[str, Any], key: str, minimum: int = 0) -> int:
    value = _field(status, key)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise _damaged(key, value, f"an integer of at least {minimum}")
    return int(value)


def _damaged(key: str, value: Any, expected: str) -> StatusError:
    return StatusError(
        f"The status is damaged: its {key} is {value!r:.80}, but must be {expected}."
    )
