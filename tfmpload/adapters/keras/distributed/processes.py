"""The processes that train one model, and how they exchange values by the backend's collectives."""

from __future__ import annotations

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tfmpload.adapters.keras import internals
from tfmpload.errors import Error, without_secrets

Array = NDArray[Any]
Value = TypeVar("Value")

_NUMBERS = 8  # Every exchange begins with so many, so that two different ones still meet.
_BITS = 31  # Of each.
_FEWEST_BYTES, _MOST_BYTES = 4 << 10, 64 << 20  # That arrive at once.
_SAME_CALLS = (
    "Every process must make the same calls of for_keras, fit, evaluate and predict, each with a "
    "CheckpointCallback or each without. For data that one process reads alone, pass shard=(0, 1)."
)


class Step(NamedTuple):
    """How the samples of one step lie in the shards."""

    rows: list[int]
    is_even: bool  # Then Keras can run it as it is.
    whole: Any = None  # Otherwise the global batch, where the backend computes on that.
    own_shard: int | None = None  # If a process is to get the predictions for its own rows alone.

    def kept(self, outputs: Any) -> Any:
        """Of the predictions for all shards."""
        if (own := self.own_shard) is None:
            rows = slice(None if any(self.rows) else 0)
        else:
            rows = slice(sum(self.rows[:own]), sum(self.rows[: own + 1]))
        return internals.map_arrays(lambda leaf: leaf[rows], outputs)


def joined(batches: list[Any]) -> Any:
    return internals.map_arrays(lambda *leaves: np.concatenate(leaves), *batches)


class Processes:
    """A process that is alone. A backend's subclass adds the others, and its devices.

    All processes must call each method that takes a `topic`, in the same order and on one thread.
    """

    index = 0
    shards: tuple[int, ...] = (0,)  # For each process. Those of one replica have the same.
    replicas = 1  # Of the model, between which a shard's rows are split.
    has_global_batch = True  # If not, each process computes on its own rows alone.
    keeps_order = True  # Whether the global batch has the shards one after the other.
    has_odd_first_step = False  # Whether a model's first step rounds otherwise than later ones.

    @property
    def count(self) -> int:
        return len(self.shards)

    @property
    def shard(self) -> tuple[int, int]:
        return self.shards[self.index], max(self.shards) + 1

    @property
    def leaders(self) -> list[int]:
        """The first process of each shard."""
        return [self.shards.index(shard) for shard in range(self.shard[1])]

    def numbers(self, topic: str, *own: int) -> Array:
        """A line for each process, with the low bits of its few numbers."""
        line = [each % (1 << _BITS) for each in (zlib.crc32(topic.encode()), *own)]
        if self.count == 1:
            return np.array([line[1:]])
        try:
            table = self._gather(np.array(line + [0] * (_NUMBERS - len(line)), np.int32))
        except (RuntimeError, ValueError) as error:
            raise Error(f"Another process has ended, or does not answer. {_SAME_CALLS}") from error
        if others := np.flatnonzero(table[:, 0] != line[0]).tolist():
            raise Error(
                f"Process {self.index} is at {topic}, and process {others[0]} is not. {_SAME_CALLS}"
            )
        return table[:, 1 : len(line)].astype(np.int64)

    def gather(self, topic: str, own: Value) -> list[Value]:
        """The value of each process."""
        if self.count == 1:
            return [own]
        data = pickle.dumps(own)
        sizes = self._sizes(topic, data)
        pieces = map(self._gather, _pieces(data, max(sizes), _MOST_BYTES // self.count))
        lines = np.concatenate(list(pieces), axis=1)
        return [pickle.loads(line[:size]) for line, size in zip(lines, sizes, strict=True)]

    def broadcast(self, topic: str, own: Value, source: int) -> Value:
        """The value of one process."""
        if self.count == 1:
            return own
        data = pickle.dumps(own) if self.index == source else b""
        found, size = bytearray(), self._sizes(topic, data)[source]
        for piece in _pieces(data, size, _MOST_BYTES):
            arrived = self._broadcast(piece, source)
            found += b"" if data else arrived.data
        return own if data else pickle.loads(found)

    def together(self, topic: str, function: Callable[[], Value]) -> Value:
        """Calls it. If it raises in one process, all raise, and none is left waiting."""
        try:
            result = function()
        except Exception as error:
            if self.count > 1:
                with contextlib.suppress(Error):  # The others may be elsewhere, and raise for that.
                    self.numbers(topic, 1)
                    self.failure(error)
            raise
        if self.numbers(topic, 0).any():
            raise self.failure(None)
        return result

    def failure(self, own: Exception | None) -> Exception:
        """What to raise, once all know that some process has an error."""
        texts = self.gather("an error", own and _text_of(own))
        first = next(index for index, text in enumerate(texts) if text)
        return own or Error(f"Process {first} has raised {texts[first]}")

    def run_steps(
        self, call: internals.Call, function: Callable[..., Any], next_step: Callable[[], Step]
    ) -> Callable[..., Any]:
        """Stands in for the model's function. `next_step` tells of each batch that it gets."""
        return function

    def _sizes(self, topic: str, data: bytes) -> list[int]:
        table = self.numbers(topic, len(data) >> _BITS, len(data))
        return [high << _BITS | low for high, low in table.tolist()]

    def _gather(self, own: Array) -> Array:
        """With a line for each process. All have the same shape."""
        raise NotImplementedError

    def _broadcast(self, own: Array, source: int) -> Array:
        """The other processes pass zeros."""
        raise NotImplementedError


def _pieces(data: bytes, size: int, most: int) -> Iterator[Array]:
    """Filled up with zeros to `size` or more. They have few lengths, as JAX compiles for each."""
    length = max(min(1 << (size - 1).bit_length(), most), _FEWEST_BYTES)
    for start in range(0, size, length):
        yield np.frombuffer(bytearray(data[start : start + length].ljust(length, b"\0")), np.uint8)


def _text_of(error: Exception) -> str:
    return without_secrets(f"{type(error).__name__}: {error}")
