"""Small batches of arrays in memory, gathered by the consumer: a message would cost more."""

from __future__ import annotations

import mmap
from typing import Any

from tfmpload.batching.job import LoadOptions
from tfmpload.batching.pending import Batch
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.order.plan import Plan, Position
from tfmpload.samples.arrays import aligned_empty
from tfmpload.sources.gather import Gatherer

_MOST_BYTES = 1 << 19


def direct_gatherer(
    recipe: LoadOptions, workers: WorkerOptions, batch_size: int
) -> Gatherer | None:
    """None if workers were asked for, or would do better."""
    if workers.count or workers.backend != "processes" or recipe.setup is not None:
        return None
    gatherer = recipe.gatherer()
    if gatherer is None or gatherer.spec.nbytes(batch_size) > _MOST_BYTES:
        return None
    return None if any(map(_is_mapped, gatherer.columns)) else gatherer


def gather(gatherer: Gatherer, plan: Plan, position: Position, most: int | None) -> Batch:
    """One batch; with `most`, a group of up to so many. See `Feed.take`."""
    step, order = plan.step(position), plan.order
    count = max(1, min(most or 1, plan.remaining(position) - 1))
    indices: Any = step.indices
    shape: tuple[int, ...] = (len(indices),)
    if count > 1:
        end = position.offset + count * order.global_batch_size
        indices = plan.indices(position.epoch, position.offset, end)
        indices = indices.reshape(count, order.shard_count, -1)[:, order.shard_index]
        shape = indices.shape
        step = step._replace(following=Position(position.epoch, end))
    arrays = [aligned_empty((*shape, *row), dtype) for dtype, row in gatherer.spec.leaves]
    if step.indices:
        gatherer.fill(arrays, indices)
    if most and count == 1:
        arrays = [array[None] for array in arrays]
    return Batch(step, gatherer.spec, arrays, {})


def _is_mapped(array: Any) -> bool:
    """Reading it may wait for a disk."""
    while array is not None and not isinstance(array, mmap.mmap):
        array = getattr(array, "base", None)
    return array is not None
