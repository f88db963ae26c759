"""Copies results out of the object store, which is read-only and must not fill up."""

from __future__ import annotations

from tfmpload.samples.arrays import Array, aligned_copy, aligned_size
from tfmpload.workers.local.memory import Arena


class Landing:
    """Its slots have one size, so that all are reused: fresh pages cost five times the copy."""

    def __init__(self) -> None:
        self.window = 0
        self._arena = Arena()
        self._slot_bytes = 0

    def copies(self, buffers: list[Array]) -> list[Array]:
        wanted = sum(aligned_size(buffer.nbytes) for buffer in buffers)
        if wanted > self._slot_bytes:
            self._arena.close()
            self._arena, self._slot_bytes = Arena(), 1 << wanted.bit_length()
        self._arena.window = self.window
        copies, rest = [], None
        for buffer in buffers:
            if buffer.nbytes * 16 < self._slot_bytes:  # Who keeps it must not keep a whole slot.
                copies.append(aligned_copy(buffer))
                continue
            if rest is None:
                rest = self._arena.allocate(self._slot_bytes).memory
            rest[: buffer.nbytes] = buffer
            copies.append(rest[: buffer.nbytes])
            rest = rest[aligned_size(buffer.nbytes) :]
        return copies

    def close(self) -> None:
        self._arena.close()
