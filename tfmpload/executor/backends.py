"""Opens the buffer, and behind it the pool, that the arguments ask for."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from tfmpload import checks
from tfmpload.executor.buffer import Buffer
from tfmpload.executor.inline import InlineBuffer
from tfmpload.executor.payload import Payload
from tfmpload.executor.processes.backend import ProcessBackend
from tfmpload.executor.protocol import Job, WorkerOptions


def checked(backend: Any) -> str:
    name = checks.choice("backend", backend, "processes", "ray")
    if name == "ray" and find_spec("ray") is None:
        raise ModuleNotFoundError(
            'backend="ray" needs Ray. Install the extra: pip install ".[ray]" in the clone.',
            name="ray",
        )
    return name


def open_buffer(
    job: Callable[[], Job], pack: Callable[[], Payload], options: WorkerOptions
) -> Buffer | InlineBuffer:
    """`job` makes the job for the caller's own process, and `pack` the workers' copy of it."""
    if options.count == 0:
        return InlineBuffer(job())
    if options.backend == "ray":
        from tfmpload.executor.ray.backend import RayBackend

        return Buffer(RayBackend(pack(), options.threads), options)
    return Buffer(ProcessBackend(pack(), options.threads), options)
