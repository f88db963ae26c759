"""Has the processes agree on each step before Keras runs it, and notes those that are uneven.

Keras takes every shard for as large as its own, and a batch for divisible among the devices. For a
step where that fails, it gets a batch that fits, and `Processes.run_steps` does what is right.
"""

from __future__ import annotations

import functools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import xxhash

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.distributed.processes import Array, Processes, Step, joined
from tfmpload.adapters.keras.distributed.sharding import Comparison
from tfmpload.batchers.pad import Pad
from tfmpload.errors import Error
from tfmpload.samples.composites import is_sparse

_READY, _ENDED, _FAILED = range(3)
_END: Any = object()


class Lockstep:
    """For one adapter. With `has_own_data`, the processes' sources have nothing in common."""

    def __init__(
        self,
        processes: Processes,
        call: str,
        comparison: Comparison | None = None,
        collate: object = None,
        *,
        has_own_data: bool = False,
    ) -> None:
        self._processes, self._call, self._comparison = processes, call, comparison
        self._collate, self._has_own_data = collate, has_own_data
        self._steps: deque[Step] = deque()  # Those of the batches that Keras has not run yet.

    def over(self, batches: Iterator[Any], finish: Callable[[Any], Any]) -> Iterator[Any]:
        """The batches to give to Keras. `finish` makes the last change to any batch."""
        steps = self._steps = deque()
        is_first = True
        while True:
            batch, table = self._next(batches, is_first=is_first)
            if batch is _END:
                return
            batch, step = self._evened(batch, table)
            if self._has_own_data:
                step = step._replace(own_shard=self._processes.shard[0])
            steps.append(step if step.whole is None else step._replace(whole=finish(step.whole)))
            yield finish(batch)
            is_first, batch = False, None  # Its slot may be needed for the next one.

    def running(self, steps: internals.Steps) -> internals.Steps:
        """Keras's loop over these steps runs them through `Processes.run_steps`."""
        run = functools.partial(self._processes.run_steps, next_step=lambda: self._steps.popleft())
        return internals.running_with(steps, run)

    def _next(self, batches: Iterator[Any], *, is_first: bool) -> tuple[Any, Array]:
        """This process's batch, and for each process its rows and digests of shapes and values."""
        processes, error, line = self._processes, None, [0] * 6
        has_peers = processes.count > processes.shard[1]
        may_repeat = is_first and self._has_own_data and self._call == "fit"
        try:
            if (batch := next(batches, _END)) is not _END:
                leaves = _leaves(batch)
                values = _digest(leaves) if has_peers or may_repeat else 0
                forms = zlib.crc32(repr([(a.dtype.name, a.shape[1:]) for a in leaves]).encode())
                marks = self._comparison.marks() if self._comparison else (0, 0, 0)
                line = [leaves[0].shape[0], forms, values, *marks]
        except Exception as own:
            batch, error = None, own
        state = _FAILED if error else _ENDED if batch is _END else _READY
        table = processes.numbers(f"a step of {self._call}", state, *line)
        states, table = table[:, 0].tolist(), table[:, 1:]
        if _FAILED in states:
            raise processes.failure(error)
        if len(set(states)) > 1:
            raise Error(
                f"The data of process {states.index(_ENDED)} has ended, and that of process "
                f"{states.index(_READY)} has not. Give every process the same source."
            )
        if self._comparison:
            self._comparison.check(table[:, 3:])
        if may_repeat and batch is not _END and (table[:, 2] == table[0, 2]).all():
            raise Error("Every process would train on the same batches. Leave out shard=(0, 1).")
        return batch, table[:, :3]

    def _evened(self, batch: Any, table: Array) -> tuple[Any, Step]:
        processes = self._processes
        own, rows = processes.shard[0], table[processes.leaders, 0].tolist()
        first = next((shard for shard, count in enumerate(rows) if count), 0)
        is_even = len(set(rows)) == 1 and rows[0] > 0 and rows[0] % processes.replicas == 0
        if not processes.has_global_batch:
            if any(rows) and not all(rows):  # A process without rows computes on another's.
                lent = processes.broadcast("a short step", batch, processes.leaders[first])
                batch = batch if rows[own] else lent
            return batch if any(rows) else _blank(batch, 1), Step(rows, is_even)
        if len(set(table[table[:, 0] > 0, 1].tolist())) > 1:
            batch = self._padded(batch)
        # The processes of one replica must have the same bits, whatever `load` does.
        is_even &= bool((table == table[processes.leaders][list(processes.shards)]).all())
        if is_even and (self._call != "predict" or processes.keeps_order):
            return batch, Step(rows, True)
        is_leader = processes.index in processes.leaders
        parts = processes.gather("a short step", _dense(batch) if is_leader else None)
        parts = [parts[each] for each in processes.leaders]
        parts = [part for part, count in zip(parts, rows, strict=True) if count] or parts[:1]
        whole = joined(parts)
        return _blank(whole, processes.replicas), Step(rows, False, whole)

    def _padded(self, batch: Any) -> Any:
        """To the largest sizes of all shards, which is what one loader's `Pad` would give."""
        leaves = _leaves(batch)
        own = [(each.dtype, each.shape[1:]) for each in leaves] if len(leaves[0]) else None
        found = list(filter(None, self._processes.gather("the shapes of a batch", own)))
        if not isinstance(self._collate, Pad) or len({tuple(d for d, _ in f) for f in found}) > 1:
            other = next(each for each in found if each != found[0])
            raise Error(
                f"The processes' batches make one global batch, but their rows are {found[0]} and "
                f"{other}. Return one dtype and shape from load(), or pass collate=tfmpload.Pad()."
            )
        if own is None:
            return batch
        largest = [
            np.zeros(
                (len(leaf), *map(max, zip(*[shape for _, shape in forms], strict=True))), leaf.dtype
            )
            for leaf, *forms in zip(leaves, *found, strict=True)
        ]
        blanks = iter(largest)
        pair = Pad(self._collate.value)(
            [batch, internals.map_arrays(lambda _: next(blanks), batch)]
        )
        return internals.map_arrays(lambda leaf: np.asarray(leaf)[0], pair)


def _leaves(batch: Any) -> list[Any]:
    return [each for each in keras.tree.flatten(batch) if each is not None]


def _dense(batch: Any) -> Any:
    return internals.map_arrays(lambda a: a.toarray() if is_sparse(a) else np.asarray(a), batch)


def _blank(batch: Any, rows: int) -> Any:
    return internals.map_arrays(lambda a: np.zeros((rows, *a.shape[1:]), a.dtype), batch)


def _digest(leaves: list[Any]) -> int:
    digest = xxhash.xxh3_64()
    for leaf in _dense(leaves):
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.intdigest()
