"""Messages between the parent and one worker.

`multiprocessing.connection` won't do: it blocks on a message that a stopped worker has half sent.
"""

from __future__ import annotations

import pickle
import socket
from collections import deque
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tfmpload.samples.arrays import Array, aligned_size, set_row, unpinned

_HEADER = 8
_READ_BYTES = 1 << 16
_SPILLED_FROM_BYTES = 1 << 14
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Pickles over a socket. On a non-blocking one, no call ever waits."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent: deque[memoryview] = deque()
        self._received = bytearray()

    def send(self, value: Any) -> None:
        data = pickle.dumps(value, 5)
        self.unsent.append(memoryview(len(data).to_bytes(_HEADER, "little") + data))
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                rest = self.unsent[0][self.socket.send(self.unsent[0], _NO_SIGNAL) :]
                if rest:
                    self.unsent[0] = rest
                else:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will tell.
            self.unsent.clear()

    def receive(self) -> list[Any] | None:
        """The messages that one read completes; None once the other side is gone."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        if not data:
            return None
        received, messages = self._received, []
        received += data
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER], "little")):
            with memoryview(received) as view:
                messages.append(pickle.loads(view[_HEADER:end]))
            del received[:end]
        return messages


class Encoded(NamedTuple):
    """A pickled result whose large arrays lie in a slot, as far as they fit."""

    data: bytes
    spans: list[tuple[int, int]]
    wanted_bytes: int  # A slot of this size would have held them all.

    def decode(self, memory: Array | None) -> Any:
        if memory is None or not self.spans:
            return pickle.loads(self.data)
        parts = (unpinned(memory[start:end], self.wanted_bytes) for start, end in self.spans)
        return pickle.loads(self.data, buffers=parts)


def encode(value: Any, memory: Array | None) -> Encoded:
    try:
        return _encode(pickle.dumps, value, memory)
    except (pickle.PicklingError, AttributeError):  # It holds a class from a script or notebook.
        return _encode(cloudpickle.dumps, value, memory)


def _encode(dumps: Any, value: Any, memory: Array | None) -> Encoded:
    spans: list[tuple[int, int]] = []
    wanted = 0

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        nonlocal wanted
        raw = buffer.raw()
        if raw.nbytes < _SPILLED_FROM_BYTES:
            return True
        start, end = wanted, wanted + raw.nbytes
        wanted = aligned_size(end)
        if memory is None or end > len(memory):
            return True
        set_row(memory[None, start:end], 0, np.frombuffer(raw, np.uint8))
        spans.append((start, end))
        return False

    data = dumps(value, 5, buffer_callback=stays_inside)
    return Encoded(data, spans, wanted)
