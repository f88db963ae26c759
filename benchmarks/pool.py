"""`tfmpload.Pool.map` against `multiprocessing.Pool.imap`, for results that are large arrays.

Run it as `python -m benchmarks pool`.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable

import numpy as np

import tfmpload
from tfmpload.executor.resources import usable_cpus

OURS, PEER = "tfmpload.Pool.map", "multiprocessing.Pool.imap"

Map = Callable[[list[tuple[int, int]]], Iterable[np.ndarray]]


def make_result(item: tuple[int, int]) -> np.ndarray:
    number, nbytes = item
    return np.full(nbytes, number % 256, np.uint8)


def results_per_second(run: Map, count: int, nbytes: int) -> float:
    """Times a whole map, so that nothing is computed ahead. It reads each page of each result."""
    started = time.perf_counter()
    for number, result in zip(range(count), run([(n, nbytes) for n in range(count)]), strict=True):
        if len(result) != nbytes or (result[::4096] != number % 256).any():
            raise AssertionError(f"Result {number} is wrong.")
    return count / (time.perf_counter() - started)


def measure(workers: int, count: int, nbytes: int, repeats: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        # The peer starts first: it may fork, which is only safe before there are threads.
        peer = stack.enter_context(multiprocessing.Pool(workers))
        ours = stack.enter_context(tfmpload.Pool(make_result, num_workers=workers))
        maps: dict[str, Map] = {OURS: ours.map, PEER: lambda items: peer.imap(make_result, items)}
        for run in maps.values():
            results_per_second(run, count, nbytes)  # A warm-up.
        rates: dict[str, list[float]] = {name: [] for name in maps}
        for repeat in range(repeats):
            for name in sorted(maps, reverse=repeat % 2 == 1):
                rates[name].append(results_per_second(maps[name], count, nbytes))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks pool", description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10, help="the size of a result")
    parser.add_argument("--items", type=int, default=100, help="results in each timed map")
    parser.add_argument("--repeats", type=int, default=7, help="timed maps, taken in turns")
    parser.add_argument("--workers", type=int, default=usable_cpus())
    options = parser.parse_args()
    if min(vars(options).values()) <= 0:
        parser.error("all options must be positive")

    rates = measure(options.workers, options.items, int(options.megabytes * 1e6), options.repeats)
    title = f"{options.megabytes:g} MB, {options.workers} workers"
    print(f"{title:<28}{'results/s':>10}  {'min - max':^19}")
    for name, each in rates.items():
        spread = f"{min(each):>8,.1f} - {max(each):,.1f}"
        print(f"  {name:<26}{statistics.median(each):>10,.1f}  {spread}")
    print(f"  {statistics.median(rates[OURS]) / statistics.median(rates[PEER]):.2f}x {PEER}")


if __name__ == "__main__":
    main()
