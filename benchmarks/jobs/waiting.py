"""Jobs that wait 20 ms for each sample: asleep, or for an HTTP server on loopback."""

import asyncio
import contextlib
import itertools
import multiprocessing
import socket
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from spdl.pipeline import PipelineBuilder

import tfmpload
from benchmarks.jobs import loads

BATCH = 32

_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 4096\r\n\r\n" + bytes(4096)


class _Waiter(asyncio.Protocol):
    """As little work as a server can do, because it shares the cores."""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for _ in range(data.count(b"\r\n\r\n")):
            loop = asyncio.get_running_loop()
            loop.call_later(loads.WAIT_SECONDS, self._transport.write, _ANSWER)


def _serve(listener: socket.socket) -> None:
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(_Waiter, sock=listener, backlog=1024))
    loop.run_forever()


@contextlib.contextmanager
def server() -> Iterator[int]:
    """Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(listener,))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def ours_fetching(port: int, *, workers: int, calls: int) -> Any:
    options = {"setup": loads.connect, "num_workers": workers, "threads_per_worker": calls}
    return tfmpload.Loader(range(10**8), partial(loads.fetch, port), batch_size=BATCH, **options)


def spdl_fetching(port: int, *, calls: int, order: str) -> Iterator[Any]:
    async def items() -> Any:
        await loads.connect()
        for item in itertools.count():
            yield item

    async def fetch(item: int) -> np.ndarray:
        return await loads.fetch(port, item)

    builder = PipelineBuilder().add_source(items())
    builder = builder.pipe(fetch, concurrency=calls, output_order=order).aggregate(BATCH)
    with (pipeline := builder.pipe(np.stack).add_sink(8).build(num_threads=1)).auto_stop():
        yield from pipeline


def sleeping_rates(seconds: float) -> tuple[float, float]:
    """With all defaults: samples a second since the loader was made, and in the last fifth."""
    began, times = time.monotonic(), []
    for _ in tfmpload.Loader(range(10**8), lambda n: time.sleep(0.02) or n, batch_size=BATCH):
        if (now := time.monotonic() - began) > seconds:
            break
        times.append(now)
    return BATCH * len(times) / seconds, BATCH * sum(t > 0.8 * seconds for t in times) * 5 / seconds


def parents_cost(workers: int, seconds: float) -> tuple[float, float]:
    """Seconds until every worker has loaded, and the parent's milliseconds of CPU for a batch."""
    began = time.monotonic()
    loader = tfmpload.Loader(
        range(10**8), loads.wait_and_sign, batch_size=BATCH, num_workers=workers
    )
    seen: set[int] = set()
    while len(seen) < workers:
        seen.update(loader.get_batch().tolist())
    started = time.monotonic()
    while time.monotonic() < started + 1.5:
        loader.get_batch()
    cpu, batches = time.process_time(), 0
    while time.monotonic() < started + 1.5 + seconds:
        batches += len(loader.get_batch()) // BATCH
    return started - began, 1000 * (time.process_time() - cpu) / batches
