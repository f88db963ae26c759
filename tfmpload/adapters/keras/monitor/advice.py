"""What would help a model that waits for data: a pure function of what was measured."""

from __future__ import annotations

import math

from tfmpload.adapters.keras.monitor.record import Interval
from tfmpload.samples.spec import Spec

HIGH_WAIT = 0.2
_ASLEEP, _BUSY = 0.1, 0.5  # Of one core, for a worker.
_MOST_THREADS = 64
_MAIN_SHARE = 0.4  # Of the loading time, for a function to be named.
_HEAVY_RATE = (
    200e6  # Bytes for each second of CPU, at which making and moving floats takes its toll.
)

Slowest = tuple[str, float, str | None]  # As from `Profile.slowest`.


def advise(seen: Interval, slowest: Slowest | None = None, batch: Spec | None = None) -> str | None:
    """None if the model hardly waits. `batch` is the spec of the first one."""
    if seen.input_wait < HIGH_WAIT or math.isnan(seen.input_wait):
        return None
    parts: list[str | None]
    parts = [f"The model waits for data {seen.input_wait:.0%} of the time.", _remedy(seen)]
    if seen.loader_wait >= seen.input_wait / 2:
        parts += [_on_function(slowest), _on_floats(seen, batch)]
    return " ".join(filter(None, parts))


def _on_function(slowest: Slowest | None) -> str | None:
    if slowest is None or slowest[1] < _MAIN_SHARE:
        return None
    name, share, call = slowest
    return f"Loading spends {share:.0%} of its time in {name}{f', mostly in {call}' * bool(call)}."


def _on_floats(seen: Interval, batch: Spec | None) -> str | None:
    cores = seen.worker_cpu if seen.workers else seen.input_wait
    if batch is None or seen.is_remote or cores < _BUSY * min(seen.workers, seen.cpus) / 2:
        return None
    for name, (dtype, shape, _) in zip(batch.names, batch.leaves, strict=True):
        is_image = len(shape) >= 4 and None not in shape[1:] and 3 in (shape[-1], shape[-3])
        if is_image and dtype.kind == "f":
            nbytes = math.prod(shape[1:]) * dtype.itemsize
            if nbytes * seen.samples_per_second >= _HEAVY_RATE * cores:
                return (
                    f"The images{f' in {name}' * bool(name)} are {dtype}, at {nbytes / 1e6:.2f} MB "
                    f"each. Return uint8, which is 1/{dtype.itemsize} of that, and scale them in "
                    "the model, with keras.layers.Rescaling."
                )
    return None


def _remedy(seen: Interval) -> str:
    if seen.loader_wait < seen.input_wait / 2:
        return (
            "The loader has its batches ready, so the time goes into tf.data. Move the work of a "
            "map() into load, end the dataset with prefetch(2), or use larger batches."
        )
    if not seen.workers:
        return "The training process loads the batches itself. Set num_workers to 1 or more."
    if seen.is_remote:
        return (
            f"Raise num_workers from {seen.workers} if the cluster has idle cores, or "
            "threads_per_worker if load waits for a disk or a network."
        )
    busy = seen.worker_cpu / seen.workers
    # On full cores a worker's CPU is low because it gets no turn, but not as low as a sleeper's.
    is_asleep = busy < _ASLEEP and seen.worker_cpu + seen.trainer_cpu < seen.cpus / 2
    if seen.idle_cpu < max(0.5, 0.1 * seen.cpus) and not is_asleep:
        others = seen.cpus - seen.idle_cpu - seen.trainer_cpu - seen.worker_cpu
        cause = "so more workers won't help"
        if others > seen.cpus / 4:
            cause = f"and other programs take {others:.1f} of them"
        return (
            f"The cores are full ({seen.cpus} usable), {cause}. Do the work that is the same in "
            'every epoch once, with tfmpload.Cached, or load on more machines, with backend="ray".'
        )
    if busy < _BUSY:
        threads = seen.threads_per_worker
        fitting = min(threads / max(busy, 0.01), _MOST_THREADS)
        return (
            f"The workers are mostly waiting too, at {busy:.0%} of a core each. If load waits for "
            f"a disk or a network, try threads_per_worker={max(2 * threads, round(fitting))}. "
            "An async def load, or keeping what it fetches with tfmpload.Cached, helps too. If you "
            "have set num_workers or capacity, leave them out: the defaults grow with the job."
        )
    return (
        f"The workers are busy, and {seen.idle_cpu:.1f} of {seen.cpus} cores are idle. "
        f"Try num_workers={seen.workers + math.floor(seen.idle_cpu + 0.5)}."
    )
