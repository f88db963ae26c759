"""Runs `async def` functions on one event loop for each process.

The thread that loads a sample waits there for its call. So timeouts, retries and crashes are
handled as for any function, and as many calls are in flight as the worker has threads.
"""

from __future__ import annotations

import asyncio
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from tfmpload.samples import draws
from tfmpload.script.libraries import Libraries
from tfmpload.system import wait_for_item

_THREAD = "tfmpload-loop"

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork leaves the thread behind.
_starting = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.


def on_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in the loop, as the current sample, and awaits it if it is a coroutine."""
    loop, sample = _loops.get(os.getpid()) or _started(), draws.current_sample()
    if threading.current_thread().name == _THREAD:
        raise RuntimeError("An async load can't read a source that has an async load of its own.")
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    async def call() -> None:
        draws.give_to_task(sample)
        try:
            result = function(*arguments)
            outcomes.put((await result if asyncio.iscoroutine(result) else result, None))
        except BaseException as error:  # Even a SystemExit is the sample's, and not the loop's.
            outcomes.put((None, error))

    def begin() -> None:
        _tasks.add(task := loop.create_task(call()))
        task.add_done_callback(_tasks.discard)

    loop.call_soon_threadsafe(begin)
    result, error = wait_for_item(outcomes)
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # Or the error and this frame would keep each other alive.


def _started() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            if Libraries.current:
                loop.call_soon(Libraries.current.apply_to_thread)
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return _loops[os.getpid()]
