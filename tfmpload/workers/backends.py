"""Opens the buffer, and behind it the pool, that the arguments ask for."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from tfmpload import checks
from tfmpload.workers.buffer import Buffer
from tfmpload.workers.inline import InlineBuffer
from tfmpload.workers.local.pool import ProcessPool
from tfmpload.workers.parcel import Parcel
from tfmpload.workers.protocol import Job, Workers


def checked(backend: Any) -> str:
    name = checks.choice("backend", backend, "processes", "ray")
    if name == "ray" and find_spec("ray") is None:
        raise ModuleNotFoundError(
            'backend="ray" needs Ray. Install the extra: pip install ".[ray]" in the clone.',
            name="ray",
        )
    return name


def open_buffer(
    job: Callable[[], Job], pack: Callable[[], Parcel], options: Workers
) -> Buffer | InlineBuffer:
    """`job` makes the job for the caller's own process, and `pack` the workers' copy of it."""
    if options.count == 0:
        return InlineBuffer(job())
    if options.backend == "ray":
        from tfmpload.workers.ray.pool import RayPool

        return Buffer(RayPool(pack(), options.threads), options)
    return Buffer(ProcessPool(pack(), options.threads), options)
