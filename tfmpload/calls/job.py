"""The worker's side of a call: unpickle the item, run the function, pickle the result.

The job does its own pickling, so that a value which can't travel fails only its own item.
"""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

from tfmpload.executor.failure import Failure, end_forked_child
from tfmpload.executor.functions import Function, set_up
from tfmpload.executor.protocol import Region, Task, WorkerContext
from tfmpload.samples.draws import draws_for
from tfmpload.script.generators import Generators
from tfmpload.snapshot.importing import InFile
from tfmpload.snapshot.payload import LARGE_BYTES, Extent, Payload
from tfmpload.snapshot.pickling import dumps_with
from tfmpload.sources.guard import guarded

_CALLS_PER_ROUND = 1 << 40


class Plain(NamedTuple):
    """A value that needs no care: it is small and builtin, or it stays in this process."""

    value: Any


class InSlot(NamedTuple):
    """The parts of an item's payload, in shared memory."""

    region: Region
    extents: list[Extent]


Result = Plain | Payload | Failure


class CallRequest(NamedTuple):
    """The body of a task."""

    round: int  # Which `map` it belongs to.
    place: int
    item: Plain | Payload | InSlot


def is_atom(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) < LARGE_BYTES
    return value is None or type(value) in (int, float, bool)


def untransferable(what: str, error: BaseException, context: WorkerContext) -> Failure:
    failure = Failure.of(error, context)
    advice = "What travels between processes must survive pickle: arrays, strings, plain objects."
    return failure._replace(summary=f"{what}: that {failure.summary}\n{advice}")


class CallJob:
    """With a `source`, the items that it is sent are indices into that."""

    def __init__(
        self,
        function: Function | InFile,
        setup: Function | InFile | None,
        seed: int,
        source: Any = None,
    ) -> None:
        given = {"source": source, "function": function, "setup": setup}
        self.parts = {name: part for name, part in given.items() if part is not None}
        self._seed = seed
        self._script_classes = frozenset(
            name
            for name, value in list(vars(sys.modules["__main__"]).items())
            if issubclass(type(value), type) and value.__module__ == "__main__"
        )

    def with_source(self, source: Any) -> CallJob:
        job = copy.copy(self)
        job.parts = {**self.parts, "source": source}
        return job

    def setup(self) -> None:
        parts = set_up(self.parts)
        self.generators, self._function = Generators(parts), parts["function"]
        self._source = (
            guarded(parts["source"], self.generators.key_types) if "source" in parts else None
        )

    def call(self, item: Any) -> Any:
        return self._function(item)

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Result]]:
        if context.begin(task.id, 0):
            yield 1, self._result(task, context)

    def _result(self, task: Task, context: WorkerContext) -> Result:
        round_, place, sent = task.body
        try:
            item = _received(sent, context)
        except BaseException as error:
            return untransferable("can't be unpickled in a worker", error, context)
        draws, number = draws_for(self._seed, "sample"), round_ * _CALLS_PER_ROUND + place
        # A pool's function may have effects, so only a source's item is ever loaded again.
        for _ in range(1 if self._source is None else 2):
            self.generators.enter(draws, number, place, round_)
            fetched = []  # Of any other item, the parent has its own copy.
            try:
                if self._source is not None:
                    fetched.append(self._source[item])
                result = self.call(fetched[0] if fetched else item)
            except BaseException as error:
                return Failure.of(error, context, *fetched)
            if os.getpid() != context.pid:
                end_forked_child()
            if not self.generators.missed_some(context.rest):
                break
        if context.in_caller or is_atom(result):
            return Plain(result)
        try:
            pickler = functools.partial(_HomePickler, self._script_classes)
            return Payload.of_result(result, functools.partial(dumps_with, pickler))
        except BaseException as error:
            return untransferable("has a result that can't be pickled", error, context)


class _HomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the script's classes home by name. By value, they would overwrite the originals."""

    def __init__(self, script_classes: frozenset[str], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.script_classes = script_classes

    def reducer_override(self, value: Any) -> Any:
        is_from_script = isinstance(value, type) and value.__module__ == "__main__"
        if is_from_script and value.__qualname__ in self.script_classes:
            return _script_class, (value.__qualname__,)
        return super().reducer_override(value)


def _script_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def _received(sent: Plain | Payload | InSlot, context: WorkerContext) -> Any:
    if isinstance(sent, Plain):
        return sent.value
    if isinstance(sent, Payload):
        return sent.open()
    # Copies: the function may change or keep its item, and the slot serves a second try.
    return Payload.lying_in(context.view(sent.region), sent.extents).copy().open()
