"""Interleaved runs of several measurements, and the results that they give."""

import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks import loads
from benchmarks.batches import Batch, aligned_empty, all_batch_indices, load_batch
from benchmarks.isolation import MeasurementError, run_isolated
from benchmarks.loaders.base import Loader, Settings
from benchmarks.timing import samples_per_second
from benchmarks.workloads import REMOTE_CALLS, Workload

LIMIT = "limit"
BARE_LOOPS = "bare_loops"
# Shown for comparison, though they are no peers.
BARS = ("hand_tuned", "plain_slices", "ray_data", BARE_LOOPS, LIMIT)


@dataclass
class Result:
    """One row of a table: samples a second in each run, or why there are none."""

    name: str
    settings: Settings = field(default_factory=dict)
    is_peer: bool = False
    rates: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


Trial = tuple[Result, Callable[[float], float]]


def compare(
    workload: Workload, loaders: Mapping[str, Loader], cores: int, runs: int, seconds: float
) -> list[Result]:
    """Measure each loader with its best settings, and the limit."""
    trials = [
        trial(name, loader, workload, settings)
        for name, loader in loaders.items()
        for settings in loader.finalists(workload.name)
    ]
    if workload.load not in (None, loads.remote):
        trials.append((Result(BARE_LOOPS), partial(_bare_loops, workload, cores)))
    if workload.load is not None:
        trials.append((Result(LIMIT), partial(_limit, workload, cores)))
    return fastest(interleave(trials, runs, seconds))


def fastest(results: list[Result]) -> list[Result]:
    """Keep each loader's highest median. Failures stay too, as one may hide its best settings."""

    def is_beaten(result: Result) -> bool:
        same = [other for other in results if other.name == result.name and other.rates]
        return result is not max(same, key=lambda other: other.median)

    return [result for result in results if not result.rates or not is_beaten(result)]


def tune(
    workload: Workload, loaders: Mapping[str, Loader], runs: int, seconds: float
) -> list[Result]:
    """Measure every candidate setting; return each loader's results with the fastest first."""
    results = []
    for name, loader in loaders.items():
        candidates = loader.candidates.get(workload.name, ())
        trials = [trial(name, loader, workload, settings) for settings in candidates]
        measured = interleave(trials, runs, seconds)
        results += sorted(measured, key=lambda result: -result.median if result.rates else 0)
    return results


def trial(name: str, loader: Loader, workload: Workload, settings: Settings) -> Trial:
    def measure(seconds: float) -> float:
        with loader.opened(workload, settings) as dataset:
            return samples_per_second(dataset, workload, seconds)

    return Result(name, settings, loader.is_peer), measure


def interleave(trials: list[Trial], runs: int, seconds: float) -> list[Result]:
    """Take turns, starting one later in each round, so that a slow spell falls on all alike."""
    for run in range(runs):
        for turn in range(len(trials)):
            result, measure = trials[(run + turn) % len(trials)]
            if result.error is not None:
                continue
            try:
                result.rates.append(run_isolated(partial(measure, seconds), seconds))
            except MeasurementError as error:
                result.error = str(error)
                result.rates.clear()
                print(f"{result.name} failed:\n{error}", file=sys.stderr)
    return [result for result, _ in trials]


def _limit(workload: Workload, cores: int, seconds: float) -> float:
    if workload.load is loads.remote:
        return REMOTE_CALLS / loads.REMOTE_SECONDS
    return cores * _bare_rate(workload, seconds)


def _bare_loops(workload: Workload, cores: int, seconds: float) -> float:
    """A bare loop on each core at once. Unlike the limit, they share the memory bus and caches."""
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(_bare_rate, [workload] * cores, [seconds] * cores))


def _bare_rate(workload: Workload, seconds: float) -> float:
    return samples_per_second(_bare_loop(workload), workload, seconds)


def _bare_loop(workload: Workload) -> Iterator[Batch]:
    load = workload.load
    assert load is not None
    if None in workload.shape:
        yield from (load_batch(workload, indices) for indices in all_batch_indices(workload))
    values = aligned_empty(workload.batch_shape, workload.dtype)
    stamps = np.empty(workload.batch_size, np.int64)
    for indices in all_batch_indices(workload):
        for row, index in enumerate(indices):
            values[row], stamps[row] = load(index)
        yield values, stamps
