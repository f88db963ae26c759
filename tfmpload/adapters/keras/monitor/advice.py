"""What would help a model that waits for data: a pure function of what was measured."""

from __future__ import annotations

import math

from tfmpload.adapters.keras.monitor.record import Interval

_HIGH_WAIT = 0.2
_ASLEEP, _BUSY = 0.1, 0.5  # Of one core, for a worker.
_MOST_THREADS = 64


def advise(seen: Interval) -> str | None:
    """None if the model hardly waits."""
    if seen.input_wait < _HIGH_WAIT or math.isnan(seen.input_wait):
        return None
    return f"The model waits for data {seen.input_wait:.0%} of the time. {_remedy(seen)}"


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
