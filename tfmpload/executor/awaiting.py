"""Runs `async def` functions on one event loop for each process.

The thread that loads a sample waits there for its call. So timeouts, retries and crashes are
handled as for any function, and as many calls are in flight as the worker has threads.
Each step of a call, from one `await` to the next, is a turn at the random generators.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from tfmpload.samples import draws
from tfmpload.script.turns import Turns
from tfmpload.snapshot.libraries import Libraries
from tfmpload.system import wait_for_item

_THREAD = "tfmpload-loop"

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process: a fork leaves the thread behind.
_starting = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.
_turns = contextvars.ContextVar[Turns | None]("tfmpload-turns", default=None)


def on_loop(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in the loop, as the current sample, and awaits it if it is a coroutine."""
    loop, sample = _loops.get(os.getpid()) or _started(), draws.current_sample()
    if threading.current_thread().name == _THREAD:
        raise RuntimeError("An async load can't read a source that has an async load of its own.")
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    turns = sample and Turns(sample)

    def end_turns() -> None:
        if turns is not None:
            turns.is_over = True

    async def call() -> None:
        try:
            result = function(*arguments)
            outcomes.put((await result if asyncio.iscoroutine(result) else result, None))
        except BaseException as error:  # Even a SystemExit is the sample's, and not the loop's.
            outcomes.put((None, error))
        end_turns()

    def begin() -> None:
        draws.give_to_task(sample)
        _turns.set(turns)
        _tasks.add(task := _task(loop, call()))
        task.add_done_callback(_tasks.discard)

    loop.call_soon_threadsafe(begin)
    try:
        result, error = wait_for_item(outcomes)
    finally:
        end_turns()  # Ctrl-C leaves the call running.
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # Or the error and this frame would keep each other alive.


class _InTurns(Coroutine[Any, Any, Any]):
    """A task's coroutine. The tasks that a call starts draw from that call's sample."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:  # Libraries such as AnyIO look at its frame.
        return getattr(self._coroutine, name)

    def _step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        turns = _turns.get()
        return step(*arguments) if turns is None else turns.take(step, *arguments)


def _task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    is_valid = asyncio.iscoroutine(coroutine)  # If not, the task will say so.
    return asyncio.Task(_InTurns(coroutine) if is_valid else coroutine, loop=loop, **options)


def _started() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            loop.set_task_factory(_task)
            if Libraries.current:
                loop.call_soon(Libraries.current.apply_to_thread)
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return _loops[os.getpid()]
