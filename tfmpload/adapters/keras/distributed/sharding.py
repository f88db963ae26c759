"""Gives each process's loader its shard, and checks that all share one order."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

import numpy as np
import xxhash

from tfmpload.adapters.keras.distributed.processes import Array, Processes
from tfmpload.assembly import order_of, plan_for_shard
from tfmpload.cursor.port import Port
from tfmpload.cursor.status.fields import Place, Status
from tfmpload.errors import Error, StatusError
from tfmpload.plans.sampler import InOrder
from tfmpload.plans.sized import SizedPlan
from tfmpload.plans.steered import SteeredPlan
from tfmpload.plans.streams.comparing import Leaves, Likeness, leaves_on_any_host, likeness
from tfmpload.plans.streams.plan import StreamPlan

_COMPARED_ITEMS = 16  # Of each global batch.
_COMPARED = {
    "length": "its length",
    "parts": "its number of parts",
    "names": "its file names or their order",
    "order": "its shuffle or sampler",
    "same_each_epoch": "same_each_epoch",
    "interleave": "interleave",
    "window": "window",
    "weights": "the weights of its Mix",
}
_WHOLE_SOURCE = (
    "Give every process the whole source, in the same order: sort the files, seed any split, and "
    "leave the sharding to the loader. If each process has other data, pass shard=(0, 1)."
)


def has_own_data(port: Port, processes: Processes) -> bool:
    """Whether the user has said that the loader's source is this process's alone."""
    order = order_of(port.pipeline.plan)
    return order.is_shard_given and order.shard_count == 1 < processes.shard[1]


def join(port: Port, processes: Processes, shard: tuple[int, int]) -> None:
    """What the user has left open, the shard and the seed, now comes from the processes."""
    order = order_of(port.pipeline.plan)
    seeds = processes.gather("the seed of a loader", order.seed)
    processes.together("the shard of a loader", lambda: _move(port, processes, shard, seeds))
    if processes.count > 1:
        statuses = processes.gather("the data of a loader", _status(port))
        processes.together("the same data", lambda: _compare(port, statuses[0]))


def prepare(port: Port, processes: Processes, *, is_direct: bool) -> None:
    """Before a call of Keras. Unless `is_direct`, the loader is read through tf.data."""
    plan = port.pipeline.plan
    if has_own_data(port, processes):
        is_steady = port.on_error != "drop" and port.steps is not None
        steps = processes.gather("the steps of a loader", port.steps if is_steady else None)
        if None in steps or len(set(steps)) > 1:
            raise ValueError(
                f"With shard=(0, 1) each process has its own data, and all must be known to take "
                f"the same steps, but they take {steps}. Give all the whole source and leave out "
                "shard, or make their sources endless, without on_error='drop'."
            )
    elif is_direct:
        join(port, processes, processes.shard)
    elif processes.count > 1:
        if not _has_known_order(port) or processes.shard[1] > order_of(plan).shard_count:
            raise ValueError(
                "On several processes, make_dataset needs a shard, and takes no finite stream and "
                "no sampler of your own. Call tfmpload.for_keras with the same arguments."
            )
        join(port, processes, processes.shard)


def suits_keras(port: Port) -> bool:
    """Whether Keras's own sharding of a dataset is right for it. It splits each batch."""
    order = order_of(port.pipeline.plan)
    is_whole = not order.is_shard_given and order.shard_count == 1
    return is_whole and order.drop_remainder and _has_known_order(port)


def _has_known_order(port: Port) -> bool:
    """Whether equal statuses are enough to show that the processes don't overlap."""
    return isinstance(plan := port.pipeline.plan, SizedPlan) or plan.is_endless


def lacks_rows(port: Port) -> bool:
    """Whether some shard may get no row of an epoch's last batch."""
    order = order_of(plan := port.pipeline.plan)
    if not plan.is_sharded or order.drop_remainder or plan.is_endless:
        return False
    length = plan.epoch_length if isinstance(plan, SizedPlan) else getattr(order, "length", None)
    return length is None or 0 < length % order.global_batch_size < order.shard_count


def _move(port: Port, processes: Processes, shard: tuple[int, int], seeds: list[int]) -> None:
    pipeline = port.pipeline
    order = order_of(pipeline.plan)
    own, seed = (order.shard_index, order.shard_count), order.seed
    if order.is_shard_given and processes.count == 1:
        return
    if order.is_shard_given and own != shard:
        raise ValueError(
            f"The loader has shard={own}, and the distribution gives process {processes.index} "
            f"the shard {shard}. Leave out shard."
        )
    if not order.is_seed_given:
        seed = seeds[0]
    elif len(set(seeds)) > 1 and not _is_fixed(port):
        raise ValueError(
            f"The processes have the seeds {seeds}, so their shards would overlap. Give all the "
            "same seed, or none. Each sample has its own random draws anyway."
        )
    if (own, order.seed) == (shard, seed):
        return
    plan, status = plan_for_shard(pipeline, *shard, seed), _status(port)
    place = Place(plan, plan.start)
    is_at_start = not any(status.get(key) for key in ("epoch", "samples", "data_ids", "step"))
    if not is_at_start and not (plan.is_endless and seed != order.seed):
        place = pipeline.envelope.decode(status | {"seed": seed}, place)
    port.cursor.seek(place)


def _is_fixed(port: Port) -> bool:
    """Whether the seed has no say in the order."""
    sampler = order_of(plan := port.pipeline.plan).sampler
    is_fixed = isinstance(sampler, InOrder) or getattr(sampler, "is_fixed", False)
    return is_fixed and isinstance(plan, (SizedPlan, SteeredPlan))


def _status(port: Port) -> Status:
    plan, position, bad_samples = port.cursor.next_pass(repeats=True).place
    return port.pipeline.envelope.encode(Place(*plan.unasked(position), bad_samples))


def _compare(port: Port, first: Status) -> None:
    own = _status(port)
    sources = [each.get("sources", []) for each in (own, first)]
    for one, other in [(own, first), *zip(*sources, strict=False)]:
        for key, name in _COMPARED.items():
            if one.get(key) != other.get(key):
                raise Error(f"The loader differs between the processes in {name}. {_WHOLE_SOURCE}")
    try:
        port.pipeline.envelope.check_data(first)
    except StatusError:
        raise Error(
            "The processes have other rows, or the same in another order: in the source, or in an "
            f"array or a list that the loading code uses. {_WHOLE_SOURCE}"
        ) from None


class Comparison:
    """Checks before each step that all processes have cut their rows from one global batch."""

    def __init__(self, port: Port, processes: Processes) -> None:
        self._port, self._processes = port, processes
        self._pickles: list[Any] = []
        self._noisy: set[str] = set()  # The leaves that differ by a time or by noise.
        self._drawn: tuple[object, int] = None, 0  # A sampler's order, and its digest.

    def marks(self) -> tuple[int, int, int]:
        """Digests of the batch that has just been read: its place, its order and its items."""
        own = self._port.cursor.current
        plan, position = own.plan, own.position(own.read - 1)
        if plan.is_endless and plan.is_sharded:  # Each shard has its own items and epochs.
            return 0, 0, 0
        place = plan.epoch_of(position), plan.batch_idx(position), plan.batch_size
        order, self._pickles = 0, []
        if isinstance(plan, SteeredPlan) and (found := plan.under_way(position)):
            if (drawn := found[0]) is not self._drawn[0]:
                self._drawn = drawn, _digest([each for each in drawn[:2] if each is not None])
            order = self._drawn[1]
        elif isinstance(plan, StreamPlan) and (items := plan.items_at(position)):
            order, stride = _digest([items.table]), -(-len(items) // _COMPARED_ITEMS)
            self._pickles = [_pickle(each) for each in items.data[::stride] if each is not None]
        return zlib.crc32(repr(place).encode()), order, _digest(self._pickles)

    def check(self, marks: Array) -> None:
        """Takes a line of `marks` for each process."""
        is_elsewhere, has_other_order, has_other_bytes = (marks != marks[0]).any(axis=0)
        if is_elsewhere:
            raise Error(
                "The processes' loaders stand at different batches, or have different batch sizes. "
                "Whatever moves one, such as a loop over it or set_status, must run in all of them."
            )
        if has_other_order and self._port.is_steered:
            raise Error(f"The sampler gives each process another order. {_WHOLE_SOURCE}")
        if has_other_order or (has_other_bytes and not self._are_alike()):
            raise Error(f"The stream gives each process other items. {_WHOLE_SOURCE}")

    def _are_alike(self) -> bool:
        """Equal items may have different pickles."""
        own = [self._leaves(each) for each in self._pickles]
        first, *others = self._processes.gather("the items of a stream", own)
        if any(likeness(first, each) is Likeness.OTHER_ITEMS for each in others):
            return False
        for items in others:
            for one, other in zip(first, items, strict=True):
                self._noisy.update(path for path in one if one[path] != other[path])
        return True

    def _leaves(self, data: Any) -> Leaves:
        try:
            leaves = leaves_on_any_host(pickle.loads(data))
        except Exception:  # Its class may exist in the workers alone.
            return {"": (False, _digest([data]))}
        return {path: leaf for path, leaf in leaves.items() if path not in self._noisy}


def _pickle(data: Any) -> Any:
    return data if isinstance(data, bytes) else data.slot.memory[data.start : data.end]


def _digest(parts: list[Any]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return digest.intdigest()
