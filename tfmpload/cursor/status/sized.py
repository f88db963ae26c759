"""The status of a sized source: formats 1 and 2. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from tfmpload.cursor.status.fields import (
    FORMAT,
    MOST_EPOCHS,
    MOST_REPLAYED_EPOCHS,
    MOST_SEED_BITS,
    Place,
    Status,
    check_format,
    check_identity,
    count_in,
    damaged,
    has_other_content,
    ids_in,
    is_bare,
)
from tfmpload.errors import StatusError
from tfmpload.plans.long_order import Drawn, LongOrder
from tfmpload.plans.sampler import Order
from tfmpload.plans.sized import SizedPlan
from tfmpload.plans.steered import SteeredPlan
from tfmpload.sources.content import content_digest
from tfmpload.sources.digest import names_digest
from tfmpload.sources.hooks import EpochHooks


class SizedCodec:
    """For the places of a `SizedPlan`."""

    def __init__(
        self, source: Any, length: int, *, adopts_seed: bool, needs_batch_size: bool
    ) -> None:
        # A restore runs the epoch hooks of a PyDataset once for each earlier epoch.
        self._most_epochs = MOST_REPLAYED_EPOCHS if EpochHooks.of(source) else MOST_EPOCHS
        self._source, self._length = source, length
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

    def fitted(self, status: Any) -> Any:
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
            "length": self._length,
            "order": order.sampler.fingerprint(),
            "same_each_epoch": order.same_each_epoch,
            "seed": order.seed,
            "names": self._names,
            "global_batch_size": order.global_batch_size,
        }

    @functools.cached_property
    def _names(self) -> str | None:
        return names_digest(self._source)


def _place(plan: SizedPlan, epoch: int, samples: int, bad_samples: int) -> Place:
    position = plan.position_at(epoch, samples)
    return Place(plan, position, bad_samples if plan.epoch_of(position) == epoch else 0)


def _plan_for(order: Order, current: SizedPlan, epoch: int, status: Mapping[str, Any]) -> SizedPlan:
    """The current plan where that will do, so that what has been loaded ahead stays of use."""
    plan = (
        current
        if current.order == order and current.given is None
        else SizedPlan(current.length, order)
    )
    if "data_ids" not in status:
        return plan
    ids = ids_in(status, "data_ids", current.length)
    if len(ids) > plan.epoch_length:
        raise StatusError(
            f"The status has {len(ids)} data_ids, and an epoch of this loader only "
            f"{plan.epoch_length} samples."
        )
    if len(ids) == plan.epoch_length and np.array_equal(ids, plan.indices(epoch, 0, len(ids))):
        return plan
    return SizedPlan(current.length, order, (epoch, ids))


class SteeredCodec(SizedCodec):
    def encode(self, place: Place, *, ids: bool = False) -> Status:
        plan, position = cast(SteeredPlan, place.plan), place.position
        if ids:
            plan.prepare(position)
        drawn, samples = plan.under_way(position) or (None, 0)
        status = {**self._common(place, plan.order, samples), "step": plan.global_step(position)}
        if drawn is not None and drawn.order is not None:
            if ids:
                raise TypeError("The sampler's order is too long for data_ids. It may have no end.")
            return status | {"samples": drawn.first + samples, "digest": drawn.digest_at(samples)}
        if drawn is not None:
            status["data_ids"] = drawn.ids.tolist()
        if drawn is not None and drawn.sizes is not None:
            status["batch_sizes"] = drawn.sizes.tolist()
        return status

    def decode(self, status: Any, current: Place) -> Place:
        known = cast(SteeredPlan, current.plan)
        if is_bare(status):
            samples = count_in(status, "batch_idx") * known.order.global_batch_size
            samples = min(samples, len(ids_in(status, "data_ids", known.length)))
            common = self._common(current._replace(bad_samples=0), known.order, samples)
            status = {**common, **status, "step": status["batch_idx"]}
        order, epoch = self._checked(status, known.order)
        batch_idx, samples = count_in(status, "batch_idx"), count_in(status, "samples")
        step = count_in(status, "step", batch_idx) - batch_idx
        given, first_batch = None, 0
        if "digest" in status:
            given, first_batch = (_block_at(status, known, order), 0), batch_idx
        elif "data_ids" in status or samples or batch_idx:
            given = _drawn(status, known.length, samples), samples
        bad_samples = count_in(status, "bad_samples", 0, samples)
        plan = SteeredPlan(known.length, order, known.draw, epoch, step, given, first_batch)
        return Place(plan, plan.start, bad_samples * (plan.epoch_of(plan.start) == epoch))


def _block_at(status: Mapping[str, Any], known: SteeredPlan, order: Order) -> Drawn:
    """The sampler runs again, up to the place in an order that was too long to store."""
    digest = count_in(status, "digest", 0, 2**32 - 1)
    samples = count_in(status, "samples", status["batch_idx"])
    if not isinstance(
        drawn := known.draw(order.seed, known.random_epoch(status["epoch"])), LongOrder
    ):
        raise StatusError(
            "The status was saved with a sampler that may have had no end, and this one gives only "
            f"{len(drawn.ids)} indices. Make the loader as it was then."
        )
    return drawn.block(samples, digest, order.global_batch_size)


def _drawn(status: Mapping[str, Any], length: int, samples: int) -> Drawn:
    ids, stride = ids_in(status, "data_ids", length), count_in(status, "global_batch_size", 1)
    if samples > len(ids):
        raise damaged("samples", samples, f"at most the epoch's {len(ids)}")
    if "batch_sizes" not in status:
        if not -(-samples // stride) <= status["batch_idx"] <= samples // stride + 1:
            expected = f"{samples // stride}, after {samples} samples in batches of {stride}"
            raise damaged("batch_idx", status["batch_idx"], expected)
        return Drawn(ids)
    sizes = ids_in(status, "batch_sizes", len(ids) + 1)
    if not sizes.all() or sizes.sum() != len(ids):
        raise damaged("batch_sizes", status["batch_sizes"], f"sizes that add up to {len(ids)}")
    if samples != np.sum(sizes[: status["batch_idx"]]):
        raise damaged("samples", samples, f"those of the first {status['batch_idx']} batches")
    return Drawn(ids, sizes)
