"""The time and memory that workers take to start, as forks of a template and as fresh interpreters.

Run it as `python -m benchmarks start`. It needs albumentations.
"""

import argparse
import logging
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

import tfmpload
from benchmarks.isolation import pin_to_cores, run_isolated

Figures = dict[str, float]

ONE, EIGHT = "albumentations, 1 worker: s", "albumentations, 8 workers: s"
FRESH = "albumentations, 1 fresh interpreter: s"
REPLACED, SECOND = "a replaced worker's first sample: s", "a second loader's first batch: s"


def loader_of(load: Callable[[int], int], workers: int) -> tfmpload.Loader:
    return tfmpload.Loader(range(10**8), load, batch_size=8, num_workers=workers, capacity=workers)


def until_all_load(load: Callable[[int], int], workers: int) -> tuple[tfmpload.Loader, float]:
    """The seconds from the making of a loader until each of its workers has delivered a sample."""
    began, loader, seen = time.monotonic(), loader_of(load, workers), set()
    while len(seen) < workers:
        seen.update(loader.get_batch().tolist())
    return loader, time.monotonic() - began


def augmenting() -> Callable[[int], int]:
    import albumentations as A

    augment = A.Compose([A.HorizontalFlip(), A.RandomBrightnessContrast()])

    def load(_: int) -> int:
        augment(image=np.zeros((64, 64, 3), np.uint8))
        time.sleep(0.002)  # Or the first worker would do all the work.
        return os.getpid()

    return load


def one_worker(load: Callable[[int], int]) -> Figures:
    loader, first = until_all_load(load, 1)
    _, second = until_all_load(load, 1)
    pid, began = loader.stats()["workers"][0]["pid"], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    while (loader.get_batch() == pid).all():
        pass
    return {ONE: first, SECOND: second, REPLACED: time.monotonic() - began}


def eight_workers(load: Callable[[int], int]) -> Figures:
    loader, seconds = until_all_load(load, 8)
    for _ in range(50):
        loader.get_batch()
    workers = [psutil.Process(each["pid"]) for each in loader.stats()["workers"]]
    own = statistics.mean(each.memory_full_info().uss for each in workers)
    return {EIGHT: seconds, "  private memory of each: MB": own / 1e6}


def fresh_worker(load: Callable[[int], int]) -> Figures:
    os.environ["TFMPLOAD_TEMPLATE"] = "0"
    return {FRESH: until_all_load(load, 1)[1]}


def sleepers() -> Figures:
    _, seconds = until_all_load(lambda _: time.sleep(0.02) or os.getpid(), 64)
    return {"64 workers that sleep, until all run: s": seconds}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks start", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each measurement, taken in turns")
    runs = parser.parse_args(arguments).runs
    if runs < 1:
        parser.error("--runs must be positive")
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    logging.getLogger("tfmpload").setLevel(logging.ERROR)  # The samples differ by worker.
    print(f"Medians of {runs} interleaved runs on {pin_to_cores(2)} cores", flush=True)
    load = augmenting()
    measures: list[Any] = [
        partial(each, load) for each in (one_worker, eight_workers, fresh_worker)
    ]
    measures.append(sleepers)
    results: dict[str, list[float]] = {}
    for run in range(runs):
        first = run % len(measures)
        for measure in measures[first:] + measures[:first]:
            figures: Any = run_isolated(measure, 10)
            for name, value in figures.items():
                results.setdefault(name, []).append(value)
    medians = {name: statistics.median(values) for name, values in results.items()}
    for name, values in results.items():
        print(f"{name:<44}{medians[name]:>8.2f}  ({min(values):.2f}-{max(values):.2f})")
    print(f"Eight workers take {medians[EIGHT] / medians[ONE]:.2f}x the time of one.")
    for name, what in ((REPLACED, "A replaced worker"), (SECOND, "A second loader")):
        print(f"{what} takes {medians[name] / medians[FRESH]:.2f}x the time of a fresh start.")


if __name__ == "__main__":
    main(sys.argv[1:])
