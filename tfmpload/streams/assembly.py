"""Puts together what a loader needs for a stream, a `Mix` or `Pack`."""

from __future__ import annotations

import dataclasses
from typing import Any

from tfmpload import checks
from tfmpload.batching.batcher import Batcher
from tfmpload.batching.options import ErrorPolicy, LoadOptions
from tfmpload.batching.prefetch import Prefetcher
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.order.sampler import InOrder, Sampler, Shuffled
from tfmpload.sources.arrow_values import features_restorer
from tfmpload.steering.sampler import OwnSampler
from tfmpload.streams.flow import Flow
from tfmpload.streams.job import FlowJob, Sources, read_name
from tfmpload.streams.mix import Mix, whole_weights
from tfmpload.streams.pack import Pack
from tfmpload.streams.packing import PackedPlan, Packer
from tfmpload.streams.plan import FlowPlan
from tfmpload.streams.stream import Stream


def flow_of(source: Any, pack: Pack | None, sampler: Sampler, **order: Any) -> Flow:
    """`source` is a `Mix`, a `Stream`, or sized. Raises for arguments that don't go together."""
    checks.settle(source, *source.sources if isinstance(source, Mix) else ())
    if isinstance(source, Mix):
        flow = Flow(
            source.sources, whole_weights(source.weights), source.length, sampler=sampler, **order
        )
    else:
        flow = Flow((source,), None, None, sampler=sampler, **order)
    if not isinstance(sampler, (InOrder, Shuffled)):
        if flow.is_mix or flow.streams:
            raise TypeError(
                "A sampler needs one source with len() and [i]. A stream takes shuffle=True, and "
                "Mix sets the shares of several sources."
            )
        if isinstance(sampler, OwnSampler):
            raise TypeError(
                "Pack can't follow a sampler of your own. Pass Weighted, or a Stream whose read "
                "chooses the items."
            )
        if sampler.depends_on_batch_size:
            raise TypeError(f"{type(sampler).__name__} forms batches, and so does Pack. Use one.")
        sampler.check(len(source))
    if flow.shard_count > 1:
        _check_shards(flow, pack)
    return flow


def assembled(
    flow: Flow, pack: Pack | None, options: LoadOptions, policy: ErrorPolicy, workers: WorkerOptions
) -> tuple[FlowPlan | PackedPlan, Prefetcher, Batcher]:
    columns = [
        each.parts if isinstance(each, Stream) else options.to_read(each) for each in flow.sources
    ]
    reads = {
        read_name(number, len(columns)): source.read
        for number, source in enumerate(flow.sources)
        if isinstance(source, Stream) and not source.is_read_in_caller
    }
    restorers = {
        number: restore
        for number, source in enumerate(flow.sources)
        if isinstance(source, Stream) and options.takes_items_as_samples
        if (restore := features_restorer(source.features))
    }
    options = dataclasses.replace(options, source=Sources(columns, restorers), reads=reads)
    if pack is None:
        if not (plan := FlowPlan(flow, policy)).steps and plan.steps is not None:
            raise ValueError(
                f"drop_remainder=True leaves no batch: an epoch has {flow.length} samples, and a "
                f"global batch {plan.stride}. Use a smaller batch_size."
            )
        prefetcher = Prefetcher(FlowJob(options, policy), workers, flow.batch_size)
        return plan, prefetcher, prefetcher
    if policy.on_error == "drop":  # Either way, the next samples take a bad one's place.
        policy = dataclasses.replace(policy, on_error="replace")
    packed = PackedPlan(flow, policy)
    unlimited = dataclasses.replace(workers, capacity=None)
    prefetcher = Prefetcher(FlowJob(options, policy, pack), unlimited, packed.bundles.batch_size)
    return packed, prefetcher, Packer(pack, prefetcher, flow.batch_size, workers.capacity)


def _check_shards(flow: Flow, pack: Pack | None) -> None:
    count = flow.shard_count
    if pack is not None and not flow.is_endless:
        raise ValueError(
            "With shard, Pack needs an endless source, because the hosts' tokens would not run out "
            "at the same step. Pass Stream(..., endless=True), or a Mix with a stream in it."
        )
    for stream in flow.streams if flow.is_endless else ():
        if stream.interleave % count:
            raise ValueError(
                f"The {count} shards of an endless stream share its interleave={stream.interleave} "
                f"open parts. Pass a multiple of {count}."
            )
        if len(stream.parts) < count:
            raise ValueError(
                f"Each of {count} shards of an endless stream reads its own parts, and it has only "
                f"{len(stream.parts)}. Pass Stream(parts, read) with more parts."
            )
