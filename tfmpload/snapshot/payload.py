"""The one form in which anything crosses between processes: jobs, items and results."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfmpload.samples.arrays import Array, aligned_size, set_row

LARGE_BYTES = 1 << 12  # From here on, an array is worth sharing instead of copying.

Extent = tuple[int, int]  # A start and an end, in bytes.
Dumps = Callable[..., bytes]  # Called like `pickle.dumps`.


class Payload(NamedTuple):
    """A pickle, and then its large arrays, which stand apart so that they can be shared.

    A large part is an array of bytes. It therefore stands apart again when a payload is pickled.
    """

    parts: list[Any]

    @classmethod
    def of(cls, value: Any, dumps: Dumps = pickle.dumps) -> Payload:
        """The arrays are not copied, so they must not change until the payload has been sent."""
        buffers: list[Array] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        data = dumps(value, 5, buffer_callback=stays_inside)
        return cls([data if len(data) < LARGE_BYTES else np.frombuffer(data, np.uint8), *buffers])

    @classmethod
    def of_result(cls, value: Any, fallback: Dumps = cloudpickle.dumps) -> Payload:
        """Uses the slower `fallback` only for a value with a class from a script or notebook."""
        try:
            return cls.of(value)
        except (pickle.PicklingError, AttributeError):
            return cls.of(value, fallback)

    @classmethod
    def lying_in(cls, memory: Array, extents: list[Extent]) -> Payload:
        return cls([memory[start:end] for start, end in extents])

    def open(self) -> Any:
        """The value. Its large arrays are views of the parts."""
        return pickle.loads(self.parts[0], buffers=self.parts[1:])

    def copy(self) -> Payload:
        return Payload([part if type(part) is bytes else part.copy() for part in self.parts])

    @property
    def nbytes(self) -> int:
        return self.extents()[-1][1]

    def extents(self, start: int = 0) -> list[Extent]:
        """Where the parts go in one block of memory, from `start` on, so that each is aligned."""
        extents, end = [], start
        for part in self.parts:
            start = aligned_size(end)
            extents.append((start, end := start + len(part)))
        return extents

    def write_to(self, memory: Array, start: int = 0) -> list[Extent]:
        extents = self.extents(start)
        for part, (first, end) in zip(self.parts, extents, strict=True):
            set_row(memory[None, first:end], 0, np.frombuffer(part, np.uint8))
        return extents
