"""Puts a loader's pipeline together. This is the one place that chooses a plan and a batcher."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from tfmpload import checks
from tfmpload.batchers.pack import Pack, flat_sample
from tfmpload.batchers.packer import PackedPlan, Packer
from tfmpload.chunks.job import BatchJob
from tfmpload.chunks.options import LoadOptions
from tfmpload.chunks.prefetch import Prefetcher
from tfmpload.chunks.stream_job import Sources, StreamJob, read_name
from tfmpload.cursor.pipeline import Pipeline, Stages
from tfmpload.cursor.status.sized import SizedCodec, SteeredCodec
from tfmpload.cursor.status.stream import PackCodec, StreamCodec
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.plans.own_sampler import OwnSampler
from tfmpload.plans.plan import Positions
from tfmpload.plans.sampler import InOrder, Order, Shuffled
from tfmpload.plans.sized import SizedPlan
from tfmpload.plans.steered import SteeredPlan
from tfmpload.plans.streams import hugging_face
from tfmpload.plans.streams.config import StreamConfig
from tfmpload.plans.streams.mix import Mix, whole_weights
from tfmpload.plans.streams.plan import StreamPlan
from tfmpload.plans.streams.stream import MOST_LANES, Stream
from tfmpload.sources.arrow_values import features_restorer
from tfmpload.sources.pydataset import ENDLESS


def pipeline_for(
    options: LoadOptions,
    collate: Any,
    order: Order,
    policy: ErrorPolicy,
    workers: WorkerOptions,
    *,
    adopts_seed: bool,
) -> Pipeline:
    """Raises for arguments that don't go together."""
    source, pack = options.source, collate if isinstance(collate, Pack) else None
    checks.settle(collate)
    if pack is None and not isinstance(source, (Stream, Mix)):
        stages = _for_sized(options, order, policy, workers, adopts_seed=adopts_seed)
    else:
        config = _stream_config(source, pack, order)
        if adopts_seed and config.streams and config.hosts_of_a_batch > 1:
            config = dataclasses.replace(config, seed=0)  # All hosts must read the same items.
        own = _with_streams(options, config)
        if pack is None:
            stages = _for_stream(own, config, policy, workers, adopts_seed=adopts_seed)
        else:
            stages = _for_pack(own, config, policy, workers, pack, adopts_seed=adopts_seed)
    return Pipeline(stages, options, policy, workers, same_each_epoch=order.same_each_epoch)


def order_of(plan: Any) -> Order:
    order: Order = plan.config if isinstance(plan, (StreamPlan, PackedPlan)) else plan.order
    return order


def plan_for_shard(pipeline: Pipeline, index: int, count: int, seed: int) -> Positions:
    """The pipeline's plan with another shard and seed. Raises as `pipeline_for` would."""
    plan: Any = pipeline.plan
    order = dataclasses.replace(order_of(plan), shard_index=index, shard_count=count, seed=seed)
    if not isinstance(order, StreamConfig):
        if isinstance(order.sampler, OwnSampler):
            order = dataclasses.replace(order, sampler=order.sampler.for_all(count))
        return _sized_plan(plan.length, order, pipeline.options)
    if count > 1:
        _check_shards(order, is_packed=isinstance(plan, PackedPlan))
    return _with_a_batch(type(plan)(order, plan.policy))


def _with_a_batch(plan: StreamPlan) -> StreamPlan:
    if plan.steps == 0:
        raise ValueError(
            f"drop_remainder=True leaves no batch: an epoch has {plan.config.length} samples, and "
            f"a global batch {plan.stride}. Use a smaller batch_size."
        )
    return plan


def _for_sized(
    options: LoadOptions,
    order: Order,
    policy: ErrorPolicy,
    workers: WorkerOptions,
    *,
    adopts_seed: bool,
) -> Stages:
    source, length = options.source, len(options.source)
    plan = _sized_plan(length, order, options)
    is_whole = options.load_batches or options.items_are_batches
    needs_batch_size = order.sampler.depends_on_batch_size or is_whole
    kind = SteeredCodec if isinstance(plan, SteeredPlan) else SizedCodec
    codec = kind(source, length, adopts_seed=adopts_seed, needs_batch_size=needs_batch_size)
    job = BatchJob(dataclasses.replace(options, source=options.to_read(source)), policy)
    prefetcher = Prefetcher(job, workers, order.batch_size)
    return Stages(plan, prefetcher, prefetcher, codec)


def _for_stream(
    options: LoadOptions,
    config: StreamConfig,
    policy: ErrorPolicy,
    workers: WorkerOptions,
    *,
    adopts_seed: bool,
) -> Stages:
    plan = _with_a_batch(StreamPlan(config, policy))
    prefetcher = Prefetcher(StreamJob(options, policy), workers, config.batch_size)
    return Stages(plan, prefetcher, prefetcher, StreamCodec(config, adopts_seed=adopts_seed))


def _for_pack(
    options: LoadOptions,
    config: StreamConfig,
    policy: ErrorPolicy,
    workers: WorkerOptions,
    pack: Pack,
    *,
    adopts_seed: bool,
) -> Stages:
    if policy.on_error == "drop":  # Either way, the next samples take a bad one's place.
        policy = dataclasses.replace(policy, on_error="replace")
    plan = PackedPlan(config, policy)
    job = StreamJob(options, policy, functools.partial(flat_sample, pack))
    unlimited = dataclasses.replace(workers, capacity=None)
    prefetcher = Prefetcher(job, unlimited, plan.bundles.batch_size)
    packer = Packer(pack, prefetcher, config.batch_size, workers.capacity)
    return Stages(plan, prefetcher, packer, PackCodec(config, adopts_seed=adopts_seed))


def _sized_plan(length: int, order: Order, loading: LoadOptions) -> SizedPlan | SteeredPlan:
    if length == ENDLESS and not isinstance(order.sampler, InOrder):
        raise ValueError("An endless PyDataset can't be shuffled or sampled. It does that itself.")
    if isinstance(order.sampler, OwnSampler):
        if order.shard_count > 1 and order.sampler.is_distributed:
            raise ValueError(
                "The DistributedSampler gives each process a part of the samples, and the loader's "
                "shard would split that part again. Pass shuffle=True in place of the sampler."
            )
        order.sampler.fit_to(length, allows_batches=not loading.items_are_batches)
        return SteeredPlan(length, order, order.sampler.draw)
    order.sampler.check(length)
    if not (plan := SizedPlan(length, order)).steps:
        raise ValueError(
            f"drop_remainder=True leaves no batch: an epoch has {plan.epoch_length} samples, "
            f"and a global batch {plan.order.global_batch_size}. Use a smaller batch_size."
        )
    return plan


def _stream_config(source: Any, pack: Pack | None, order: Order) -> StreamConfig:
    """`source` is a `Mix`, a `Stream`, or sized."""
    checks.settle(source, *source.sources if isinstance(source, Mix) else ())
    sampler = order.sampler
    if isinstance(source, Mix):
        weights = whole_weights(source.weights)
        config = StreamConfig(
            **vars(order), sources=source.sources, weights=weights, length=source.length
        )
    else:
        config = StreamConfig(**vars(order), sources=(source,), weights=None, length=None)
    if not isinstance(sampler, (InOrder, Shuffled)):
        if config.is_mix or config.streams:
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
    if config.shard_count > 1:
        _check_shards(config, is_packed=pack is not None)
    return config


def _with_streams(options: LoadOptions, config: StreamConfig) -> LoadOptions:
    """The options as the workers need them: with each stream's parts and its `read`."""
    columns = [
        each.parts if isinstance(each, Stream) else options.to_read(each) for each in config.sources
    ]
    reads = {
        read_name(number, len(columns)): source.read
        for number, source in enumerate(config.sources)
        if isinstance(source, Stream) and not source.is_read_in_caller
    }
    restorers = {
        number: restore
        for number, source in enumerate(config.sources)
        if isinstance(source, Stream) and options.takes_items_as_samples
        if (restore := features_restorer(source.features))
    }
    return dataclasses.replace(options, source=Sources(columns, restorers), reads=reads)


def _check_shards(config: StreamConfig, *, is_packed: bool) -> None:
    count = config.shard_count
    if is_packed and not config.is_endless:
        raise ValueError(
            "With shard, Pack needs an endless source, because the hosts' tokens would not run out "
            "at the same step. Pass Stream(..., endless=True), or a Mix with a stream in it."
        )
    reached = hugging_face.datasets_in([each.read for each in config.streams])
    if any(map(hugging_face.is_split_by_node, reached)):
        raise ValueError(
            "split_dataset_by_node gives each process a part of the stream, and the loader's shard "
            "would split that part again. Pass the whole stream."
        )
    if config.is_endless and config.common_lanes < count:
        raise ValueError(
            f"Each of {count} shards of an endless source reads its own parts, and no more than "
            f"{MOST_LANES} can be open at once. Give all its streams the same interleave."
        )
    for stream in config.streams if config.is_endless else ():
        if len(stream.parts) < count:
            raise ValueError(
                f"Each of {count} shards of an endless stream reads its own parts, and it has only "
                f"{len(stream.parts)}. Pass Stream(parts, read) with more parts."
            )
