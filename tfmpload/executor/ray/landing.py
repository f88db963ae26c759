"""Turns results in the object store into arrays that are the consumer's to keep and to change."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import numpy as np

from tfmpload.executor.shared_memory import Arena
from tfmpload.samples.arrays import (
    ALIGNMENT,
    Array,
    aligned_copy,
    aligned_empty,
    aligned_size,
    is_small_part,
)
from tfmpload.snapshot.payload import Payload

_LENT_FROM_BYTES = 1 << 20

_lent: dict[int, int] = {}  # The bytes behind each array that lies in the store, of all loaders.


class Landing:
    """Large arrays stay where they are, up to `most_lent` bytes: the store must not fill up.

    That raises the rate of large batches by over a quarter.

    The rest are copied into slots. Those have one size, so that all are reused: fresh pages cost
    five times the copy.
    """

    def __init__(self, most_lent: int) -> None:
        self._spare_bytes = 0
        self._most_lent = most_lent
        self._arena = Arena()
        self._slot_bytes = 0

    def keep_spare(self, nbytes: int) -> None:
        self._spare_bytes = 2 * nbytes  # A slot is up to twice the size of what it holds.

    def open(self, payload: Payload) -> Any:
        data, *buffers = payload.parts
        return Payload([data, *self._arrays(buffers)]).open()

    def _arrays(self, buffers: list[Array]) -> list[Array]:
        whole = sum(buffer.nbytes for buffer in buffers)
        has_room = sum(_lent.copy().values()) + whole * len(buffers) <= self._most_lent
        is_aligned = all(buffer.ctypes.data % ALIGNMENT == 0 for buffer in buffers)
        if whole < _LENT_FROM_BYTES or not has_room or not is_aligned:
            return self._copies(buffers)
        return [
            aligned_copy(buffer) if is_small_part(buffer, whole) else _lend(buffer, whole)
            for buffer in buffers
        ]

    def _copies(self, buffers: list[Array]) -> list[Array]:
        wanted = sum(aligned_size(buffer.nbytes) for buffer in buffers)
        if wanted > self._slot_bytes:
            self._arena.close()
            self._arena, self._slot_bytes = Arena(), 1 << wanted.bit_length()
        self._arena.keep_spare(self._spare_bytes)
        copies, rest = [], None
        for buffer in buffers:
            if is_small_part(buffer, self._slot_bytes):
                copies.append(aligned_copy(buffer))
                continue
            if rest is None:
                slot = self._arena.allocate(self._slot_bytes)
                rest = slot.memory if slot else aligned_empty((wanted,), buffer.dtype)
            rest[: buffer.nbytes] = buffer
            copies.append(rest[: buffer.nbytes])
            rest = rest[aligned_size(buffer.nbytes) :]
        return copies

    def close(self) -> None:
        self._arena.close()


def _lend(buffer: Array, pinned_bytes: int) -> Array:
    """Ray marks its arrays read-only because others may read them too. Nobody else has this one."""
    memory: Any = (ctypes.c_ubyte * buffer.nbytes).from_address(buffer.ctypes.data)
    memory.owner = buffer
    _lent[id(memory)] = pinned_bytes
    weakref.finalize(memory, _lent.pop, id(memory)).atexit = False
    return np.frombuffer(memory, np.uint8)
