"""Measure what the throughput tables don't show: the model's wait, idle cost, memory and scale."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

import tfmpload
from benchmarks.isolation import pin_to_cores, run_isolated
from benchmarks.wait import burn, wait
from benchmarks.workloads import CORES


def idle() -> str:
    """CPU time and wake-ups of the parent and the workers while the buffer is full."""
    with tfmpload.Loader(
        range(10**6), burn, batch_size=32, num_workers=CORES, capacity=4
    ) as loader:
        loader.get_batch()
        time.sleep(1)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        threads = [psutil.Process(thread.id) for each in processes for thread in each.threads()]
        threads = [thread for thread in threads if thread.pid != os.getpid()]

        def usage() -> np.ndarray:
            seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
            return np.array([seconds, sum(sum(each.num_ctx_switches()) for each in threads)])

        before = usage()
        time.sleep(3)
        seconds, wakeups = usage() - before
    return f"{seconds:.2f} s of CPU and {wakeups:.0f} wake-ups in 3 s"


def start() -> str:
    """The first batch, from new workers, after a restore near the end of a billion samples."""
    loader = tfmpload.Loader(range(10**9), np.float32, batch_size=32, shuffle=True)
    status = loader.get_status()
    status.update(batch_idx=len(loader) - 3, samples=32 * (len(loader) - 3))
    started = time.monotonic()
    loader.set_status(status)
    loader.get_batch()
    seconds = time.monotonic() - started
    largest = max(psutil.Process(each["pid"]).memory_full_info().uss for each in _workers(loader))
    return f"{seconds:.2f} s; a worker holds {largest / 1e6:.0f} MB of its own"


def array() -> str:
    """A 2 GB array as the source, and in a closure."""
    data = np.ones((2000, 10**6), np.uint8)
    found = []
    for source, load in ((data, np.sum), (range(len(data)), lambda i: data[i].sum())):
        with tfmpload.Loader(source, load, batch_size=10, num_workers=CORES) as loader:
            assert sum(batch.sum() for batch in loader) == data.size
            together = sum(
                psutil.Process(w["pid"]).memory_full_info().pss for w in _workers(loader)
            )
            found.append(f"{together / 1e9:.2f} GB")
    return f"all workers together hold {found[0]} as the source, {found[1]} in a closure"


def paths(count: int) -> str:
    """One shuffled epoch over a list of paths."""
    names = [f"/data/images/class_{i % 1000:04}/{i:09}.jpg" for i in range(count)]
    parent, most, times = psutil.Process().memory_info().rss, 0, []
    with tfmpload.Loader(names, len, batch_size=256, shuffle=True, num_workers=CORES) as loader:
        for step, _ in enumerate(loader):
            if step % 200 == 100:
                times.append(time.monotonic())
                most = max(most, *(worker["memory"] for worker in _workers(loader)))
        parent = psutil.Process().memory_info().rss - parent
    pace = statistics.median(np.diff(times)) / 200
    return (
        f"{pace * 1e3:.2f} ms a batch; a worker peaks at {most / 1e6:.0f} MB of its own; "
        f"the parent grows by {parent / 1e6:.0f} MB"
    )


def _workers(loader: tfmpload.Loader) -> list[dict[str, int]]:
    return loader.stats()["workers"]


CHECKS: dict[str, Callable[[], str]] = {
    "wait-64": partial(wait, 0.002, 64),
    "wait-224": partial(wait, 0.003, 224),
    "idle": idle,
    "start": start,
    "array": array,
    "paths-500k": partial(paths, 500_000),
    "paths-5m": partial(paths, 5_000_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks scaling", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)} (default: all)")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"unknown check {unknown.pop()!r}; choose from {', '.join(CHECKS)}")
    pin_to_cores(CORES)
    for name in names:
        print(f"{name:<12}{run_isolated(CHECKS[name], 200)}", flush=True)


if __name__ == "__main__":
    main()
