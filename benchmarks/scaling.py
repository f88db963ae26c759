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
from benchmarks.workloads import CORES

_SAMPLE_SECONDS = 0.002
_LOAD_SHARE = 0.7


def burn(item: int) -> tuple[np.ndarray, float]:
    """Use a fixed amount of CPU time, however fast the core is at the moment."""
    end = time.thread_time() + _SAMPLE_SECONDS
    while time.thread_time() < end:
        pass
    return np.full((64, 64, 3), item, np.float32), 0.0


def wait() -> str:
    """A real `fit` whose step sleeps like an accelerator, with loading at 70% of the cores."""
    import keras
    import tensorflow as tf

    batch_size, steps, epochs = 32, 100, 4
    step_seconds = batch_size * _SAMPLE_SECONDS / (CORES * _LOAD_SHARE)
    spans: list[tuple[float, float]] = []

    def accelerate() -> None:
        start = time.monotonic()
        time.sleep(step_seconds)
        spans.append((start, time.monotonic()))

    class Sleeper(keras.Model):
        def call(self, inputs: tf.Tensor) -> tf.Tensor:
            return inputs

        def train_step(self, data: object) -> dict[str, float]:
            tf.numpy_function(accelerate, [], [])
            return {}

    def idle_share(dataset: tf.data.Dataset) -> float:
        spans.clear()
        model = Sleeper()
        model.compile(jit_compile=False)
        model.fit(dataset, epochs=epochs, verbose=0, shuffle=False)
        return 1 - sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])

    dataset = tfmpload.make_dataset(
        range(batch_size * steps), burn, batch_size=batch_size, shuffle=True, num_workers=CORES
    )
    ready = tf.data.Dataset.from_tensors(next(iter(dataset))).repeat(steps)
    floor, ours = idle_share(ready), idle_share(dataset)
    return (
        f"between steps of {step_seconds * 1e3:.0f} ms: {ours:.1%} of the time, against {floor:.1%}"
        f" for a ready tensor; so {ours - floor:.1%} is spent on input"
    )


def idle() -> str:
    """CPU time and wake-ups of the parent and the workers while the buffer is full."""
    with tfmpload.Loader(
        range(10**6), burn, batch_size=32, num_workers=CORES, capacity=4
    ) as loader:
        loader.get_batch()
        time.sleep(1)
        processes = [psutil.Process(), *psutil.Process().children()]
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
    "wait": wait,
    "idle": idle,
    "start": start,
    "array": array,
    "paths-500k": partial(paths, 500_000),
    "paths-5m": partial(paths, 5_000_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)} (default: all)")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"unknown check {unknown.pop()!r}; choose from {', '.join(CHECKS)}")
    pin_to_cores(CORES)
    for name in names:
        print(f"{name:<12}{run_isolated(CHECKS[name], 60)}", flush=True)


if __name__ == "__main__":
    main()
