"""The status under a sampler of the user's own. It holds the order of the epoch under way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from tfmpload.order.steered import Drawn, SteeredPlan
from tfmpload.status import Place, Status, StatusCodec, count_in, damaged, ids_in, is_bare


class SteeredCodec(StatusCodec):
    def encode(self, place: Place, *, ids: bool = False) -> Status:
        plan, position = cast(SteeredPlan, place.plan), place.position
        if ids:
            plan.prepare(position)
        drawn, samples = plan.under_way(position) or (None, 0)
        status = {**self._common(place, plan.order, samples), "step": plan.global_step(position)}
        if drawn is not None:
            status["data_ids"] = drawn.ids.tolist()
        if drawn is not None and drawn.sizes is not None:
            status["batch_sizes"] = drawn.sizes.tolist()
        return status

    def decode(self, status: Any, current: Place) -> Place:
        known = cast(SteeredPlan, current.plan)
        if is_bare(status):
            samples = count_in(status, "batch_idx") * known.order.global_batch_size
            samples = min(samples, len(ids_in(status, "data_ids", known.order.length)))
            common = self._common(current._replace(bad_samples=0), known.order, samples)
            status = {**common, **status, "step": status["batch_idx"]}
        order, epoch = self._checked(status, known.order)
        batch_idx, samples = count_in(status, "batch_idx"), count_in(status, "samples")
        step = count_in(status, "step", batch_idx) - batch_idx
        given = None
        if "data_ids" in status or samples or batch_idx:
            given = _drawn(status, order.length, samples), samples
        bad_samples = count_in(status, "bad_samples", 0, samples)
        plan = SteeredPlan(order, known.draw, epoch, step, given)
        return Place(plan, plan.start, bad_samples * (plan.epoch_of(plan.start) == epoch))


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
