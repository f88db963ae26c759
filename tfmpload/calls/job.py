"""The worker's side of a call: unpickle the item, run the function, pickle the result.

The job does its own pickling, so that a value which can't travel fails only its own item.
"""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfmpload.executor.functions import Function, InFile, resolved
from tfmpload.executor.payload import SHARED_FROM_BYTES
from tfmpload.executor.protocol import Region, Task, WorkerContext
from tfmpload.executor.work import Failure
from tfmpload.samples.arrays import Array
from tfmpload.samples.draws import draws_for

_CALLS_PER_ROUND = 1 << 40


class Plain(NamedTuple):
    """A value that needs no care: it is small and builtin, or it stays in this process."""

    value: Any


class Pickled(NamedTuple):
    """A pickle and then its buffers, as arrays of bytes: large ones get past the socket."""

    parts: list[Array]


class InSlot(NamedTuple):
    """The parts of a `Pickled` item, in shared memory."""

    region: Region
    spans: list[tuple[int, int]]


class Request(NamedTuple):
    """The body of a task."""

    round: int  # Which `map` it belongs to.
    place: int
    item: Plain | Pickled | InSlot


def is_atom(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) < SHARED_FROM_BYTES
    return value is None or type(value) in (int, float, bool)


def unpickled(parts: list[Array]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])


def untransferable(what: str, error: BaseException, lane: WorkerContext) -> Failure:
    failure = Failure.of(error, lane)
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
        self._given, self._setup, self._seed, self._source = function, setup, seed, source
        self._script_classes = frozenset(
            name
            for name, value in list(vars(sys.modules["__main__"]).items())
            if issubclass(type(value), type) and value.__module__ == "__main__"
        )

    def setup(self) -> None:
        self._function = resolved(self._given)
        if self._setup is not None:
            resolved(self._setup)()

    def call(self, item: Any) -> Any:
        return self._function(item)

    def run(self, task: Task, lane: WorkerContext) -> Plain | Pickled | Failure | None:
        if not lane.begin(task.id, 0):
            return None
        round_, place, sent = task.body
        try:
            item = _received(sent, lane)
        except BaseException as error:
            return untransferable("can't be unpickled in a worker", error, lane)
        draws_for(self._seed, "sample").enter(round_ * _CALLS_PER_ROUND + place, place, round_)
        fetched = []  # Of any other item, the parent has its own copy.
        try:
            if self._source is not None:
                fetched.append(item := self._source[item])
            result = self.call(item)
        except BaseException as error:
            return Failure.of(error, lane, *fetched)
        if lane.in_caller or is_atom(result):
            return Plain(result)
        try:
            return self._pickled(result)
        except BaseException as error:
            return untransferable("has a result that can't be pickled", error, lane)

    def _pickled(self, result: Any) -> Pickled:
        buffers: list[pickle.PickleBuffer] = []
        try:
            data = pickle.dumps(result, 5, buffer_callback=buffers.append)
        except (pickle.PicklingError, AttributeError):  # It holds a class from a script.
            buffers.clear()
            file = io.BytesIO()
            pickler = _HomePickler(file, 5, buffer_callback=buffers.append)
            pickler.script_classes = self._script_classes
            pickler.dump(result)
            data = file.getvalue()
        parts: list[bytes | memoryview] = [data, *(buffer.raw() for buffer in buffers)]
        return Pickled([np.frombuffer(part, np.uint8) for part in parts])


class _HomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the script's classes home by name. By value, they would overwrite the originals."""

    script_classes: frozenset[str]

    def reducer_override(self, value: Any) -> Any:
        is_from_script = isinstance(value, type) and value.__module__ == "__main__"
        if is_from_script and value.__qualname__ in self.script_classes:
            return _script_class, (value.__qualname__,)
        return super().reducer_override(value)


def _script_class(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def _received(sent: Plain | Pickled | InSlot, lane: WorkerContext) -> Any:
    if isinstance(sent, Plain):
        return sent.value
    if isinstance(sent, Pickled):
        return unpickled(sent.parts)
    # Copies: the function may change or keep its item, and the slot serves a second try.
    memory = lane.view(sent.region)
    return unpickled([memory[start:end].copy() for start, end in sent.spans])
