"""Opens the buffer, and behind it the pool, that the arguments ask for."""

from __future__ import annotations

from collections.abc import Callable

from tfmpload.workers.buffer import Buffer
from tfmpload.workers.inline import InlineBuffer
from tfmpload.workers.local.pool import ProcessPool
from tfmpload.workers.parcel import Parcel
from tfmpload.workers.protocol import Job, Workers


def open_buffer(job: Job, pack: Callable[[], Parcel], options: Workers) -> Buffer | InlineBuffer:
    """`pack` makes the workers' copy of the job."""
    if options.count == 0:
        return InlineBuffer(job)
    return Buffer(ProcessPool(pack(), options.threads), options)
