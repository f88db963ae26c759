"""The steady rate of a stream of batches."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

_WARM_UP_SECONDS = 0.8
_WARM_UP_BATCHES_WITHOUT_STAMPS = 1024
_WARM_UP_SECONDS_WITHOUT_STAMPS = 1.5
_FEWEST_BATCHES = 8


def samples_per_second(batches: Iterable[Any], workload: Workload, seconds: float) -> float:
    """Read for `seconds` after a warm-up; return the lower of the rates of delivery and loading.

    A buffer that drains raises the rate of delivery, and one that fills raises the rate of
    loading. Neither can raise both.
    """
    stream = iter(batches)
    _warm_up(stream, workload)
    delivered: list[float] = []
    loaded: list[float] = []
    deadline = time.monotonic() + seconds
    while len(delivered) < _FEWEST_BATCHES or delivered[-1] < deadline:
        batch = next(stream)
        delivered.append(time.monotonic())
        if workload.load is not None:
            loaded.append(_loaded_at(batch))
    _check(batch, workload)
    return workload.batch_size / max(_pace(times) for times in (delivered, loaded) if times)


def per_second(batches: Iterable[Any], size: int, seconds: float) -> float:
    """The consumer does nothing, so no buffer is full when the clock starts."""
    stream = iter(batches)
    next(stream)
    warm = time.monotonic() + _WARM_UP_SECONDS_WITHOUT_STAMPS
    while time.monotonic() < warm:
        next(stream)
    times = [time.monotonic()]
    while times[-1] < times[0] + seconds:
        next(stream)
        times.append(time.monotonic())
    return size * (len(times) - 1) / (times[-1] - times[0])


def _warm_up(stream: Iterator[Any], workload: Workload) -> None:
    """Read past all that was loaded while the pipeline started."""
    _check(next(stream), workload)
    warm = time.monotonic() + _WARM_UP_SECONDS
    if workload.load is None:
        for _ in range(_WARM_UP_BATCHES_WITHOUT_STAMPS):
            next(stream)
    else:
        started = time.monotonic()
        while _loaded_at(next(stream)) < started:
            pass
    while time.monotonic() < warm:
        next(stream)


def _loaded_at(batch: Any) -> float:
    return int(memoryview(batch[1])[-1]) / 1e9


def _pace(times: Sequence[float]) -> float:
    """Seconds a batch. A fitted slope depends far less on bursts than the two end points do."""
    return statistics.linear_regression(range(len(times)), times).slope


def _check(batch: Any, workload: Workload) -> None:
    values, stamps = map(np.asarray, batch[:2])
    pairs = zip(values.shape, workload.batch_shape, strict=True)
    shape = tuple(size if wanted else None for size, wanted in pairs)
    found = [(shape, values.dtype), (stamps.shape, stamps.dtype)]
    expected = [
        (workload.batch_shape, np.dtype(workload.dtype)),
        ((workload.batch_size,), np.dtype(np.int64)),
    ]
    if found != expected:
        raise ValueError(f"{workload.name} needs batches of {expected}, but got {found}")
