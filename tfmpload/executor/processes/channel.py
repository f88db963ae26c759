"""Frames between the parent and one worker.

`multiprocessing.connection` won't do: it blocks on a frame that a stopped worker has half sent.
"""

from __future__ import annotations

import contextlib
import pickle
import socket
from collections import deque
from typing import Any

import numpy as np

BELL_BYTES = 4  # A ring of the parent's bell is the id of who rings.

_HEADER = 8
_READ_BYTES = 1 << 18
_SOCKET_BYTES = 4 << 20
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0) | getattr(socket, "MSG_DONTWAIT", 0)


class Channel:
    """Pickles over a socket. Sending never waits, and receiving only on a blocking socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        # A full socket stalls a worker until the parent has woken. The system may grant less.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        if connection.family != getattr(socket, "AF_UNIX", None):  # Windows makes pairs by TCP.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unsent: deque[bytes | memoryview] = deque()
        self.has_more = False  # Whether the last `receive` may have left something to read.
        self._received = bytearray()
        self._scratch = np.empty(_READ_BYTES, np.uint8).data  # Its pages come as they are used.

    def send(self, value: Any) -> None:
        data = pickle.dumps(value, 5)
        self.unsent.append(len(data).to_bytes(_HEADER, "little") + data)
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                if (count := self.socket.send(unsent[0], _SEND_FLAGS)) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[count:]
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` will tell.
            unsent.clear()

    def receive(self) -> list[Any] | None:
        """The frames that one read completes; None once the other side is gone."""
        self.has_more = False
        try:
            count = self.socket.recv_into(self._scratch)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        if not count:
            return None
        self.has_more = count == _READ_BYTES
        self._received += self._scratch[:count]
        frames, start = [], 0
        with memoryview(self._received) as received:
            while True:
                body = start + _HEADER
                if (end := body + int.from_bytes(received[start:body], "little")) > len(received):
                    break
                frames.append(pickle.loads(received[body:end]))
                start = end
        del self._received[:start]
        return frames
