"""Checks a loader's arguments once, and groups them for the parts that need them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tfmpload import checks
from tfmpload.batchers.pack import Pack
from tfmpload.batchers.pad import Pad
from tfmpload.batchers.ragged import Ragged
from tfmpload.chunks.options import LoadOptions
from tfmpload.cursor.status.fields import MOST_SEED_BITS
from tfmpload.executor import backends, functions
from tfmpload.executor.failure import ErrorPolicy
from tfmpload.executor.protocol import WorkerOptions
from tfmpload.plans.own_sampler import OwnSampler
from tfmpload.plans.sampler import InOrder, Order, Sampler, Shuffled
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.stream import as_stream
from tfmpload.sources.columns import as_source
from tfmpload.sources.pydataset import Batches, is_sequence

_CALLS_IN_FLIGHT = 64


def load_options(
    source: Any, load: Any, collate: Any, setup: Any, load_batches: Any, batch_size: Any
) -> LoadOptions:
    if checks.flag("load_batches", load_batches):
        if load is None:
            raise ValueError("load_batches=True needs a load function, to make the batch.")
        if batch_size is None:
            raise ValueError("load_batches=True needs a batch_size: how many items load gets.")
    if collate is not None and (load_batches or batch_size is None):
        other = "load_batches=True" if load_batches else "batch_size=None"
        raise ValueError(f"collate has nothing to do with {other}: make the batch in load.")
    if is_sequence(source):
        if batch_size is not None:
            raise ValueError("A PyDataset's items are batches already: pass batch_size=None.")
        source = Batches(source)
    given = {
        "load": load,
        "collate": None if isinstance(collate, Pack) else collate,
        "setup": setup,
    }
    checked: dict[str, Any] = {
        name: functions.checked(name, f) for name, f in given.items() if f is not None
    }
    return LoadOptions(
        source if isinstance(source, Mix) else as_stream(source) or as_source(source),
        load_batches=bool(load_batches),
        items_are_batches=batch_size is None,
        collate_is_users="collate" in checked and type(collate) not in (Pad, Ragged),
        **checked,
    )


def error_policy(retries: Any, on_error: Any, max_errors: Any, drop_remainder: Any) -> ErrorPolicy:
    if checks.choice("on_error", on_error, "raise", "replace", "drop") == "drop" and drop_remainder:
        raise ValueError(
            "drop_remainder promises full batches, and on_error='drop' makes short ones. "
            "Use on_error='replace'."
        )
    retries, most = (
        checks.integer("retries", retries, 0),
        checks.integer("max_errors", max_errors, 0),
    )
    # If misfits were tolerated, a first batch of failed reads would have the good samples dropped.
    return ErrorPolicy(retries, on_error, most, allows_none=on_error == "raise")


def worker_options(
    num_workers: Any, threads: Any, capacity: Any, timeout: Any, backend: Any
) -> WorkerOptions:
    return WorkerOptions(
        checks.optional_integer("num_workers", num_workers, 0),
        checks.integer("threads_per_worker", threads, 1),
        checks.optional_integer("capacity", capacity, 1),
        checks.optional_seconds("timeout", timeout),
        backends.checked(backend),
    )


def with_calls_in_flight(workers: WorkerOptions, loading: LoadOptions) -> WorkerOptions:
    """Each call of an `async` load has a thread that waits for it."""
    is_open = workers.threads == 1 and workers.count != 0 and functions.is_async(loading.load)
    return dataclasses.replace(workers, threads=_CALLS_IN_FLIGHT) if is_open else workers


def sampler(sampler: Any, shuffle: Any) -> Sampler | OwnSampler:
    shuffles = checks.flag("shuffle", shuffle)
    if sampler is None:
        return Shuffled() if shuffles else InOrder()
    return sampler if isinstance(sampler, Sampler) else OwnSampler(sampler, shuffles=shuffles)


def order(
    batch_size: Any,
    sampler: Sampler | OwnSampler,
    seed: Any,
    same_each_epoch: Any,
    drop_remainder: Any,
    shard: Any,
) -> Order:
    size = checks.optional_integer("batch_size", batch_size, 1) or 1
    repeats = checks.flag("same_each_epoch", same_each_epoch)
    drops = checks.flag("drop_remainder", drop_remainder)
    index, count = _shard(shard)
    given = seed is not None, shard is not None
    if seed is None:
        is_fixed = isinstance(sampler, InOrder) or getattr(sampler, "is_fixed", False)
        if count > 1 and not is_fixed:
            raise ValueError(
                "Shards in a random order need an explicit seed, the same on every host: "
                "with different ones they would overlap."
            )
        seed = np.random.randint(2**53, dtype=np.int64)  # JSON tools keep 53 bits intact.
    if (seed := checks.integer("seed", seed, 0)).bit_length() > MOST_SEED_BITS:
        raise ValueError(f"seed must have at most {MOST_SEED_BITS} bits, not {seed.bit_length()}.")
    return Order(size, sampler, seed, repeats, drops, index, count, *given)


def _shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (index, count), not {shard!r}.")
    index = checks.integer("shard's index", shard[0], 0)
    count = checks.integer("shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard is (index, count) with the index below the count, not {shard!r}.")
    return index, count
