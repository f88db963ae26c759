"""`fit` of a model that does next to nothing, fed by each loader, on Keras's current backend.

Run it as `KERAS_BACKEND=jax python -m benchmarks fit`. With a GPU, `--resnet` trains a ResNet-50
instead, and `--cores` scales the loaders.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grain
import keras
import numpy as np
import torch
from absl import flags

import tfmpload
from benchmarks import malloc, report
from benchmarks.batches import batch_at, batch_indices, load_batch
from benchmarks.isolation import pin_to_cores
from benchmarks.runner import Result, Trial, fastest, interleave
from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS, Workload

_STEPS = 10**5  # No run gets so far.
_WARM_UP_SECONDS = 1.0


def _ours(workload: Workload, **settings: Any) -> Any:
    options = {"batch_size": workload.batch_size, "shuffle": True, **settings}
    source = np.arange(_STEPS * workload.batch_size) % workload.size
    return tfmpload.for_keras(tfmpload.Loader(source, workload.load, **options))


class _PyDataset(keras.utils.PyDataset):
    num_batches = _STEPS

    def __init__(self, workload: Workload, **settings: Any) -> None:
        super().__init__(max_queue_size=2 * settings["workers"], **settings)
        self._workload = workload

    def __getitem__(self, step: int) -> Any:
        return batch_at(self._workload, step)


class _Tensors(torch.utils.data.Dataset):
    """In a worker, each sample is written once, into a tensor in shared memory."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def __len__(self) -> int:
        return _STEPS

    def __getitem__(self, step: int) -> Any:
        workload = self._workload
        values = torch.from_numpy(np.empty(workload.batch_shape, workload.dtype))
        if torch.utils.data.get_worker_info():
            storage = torch.UntypedStorage._new_shared(values.nbytes)
            values = values.new_empty(0).set_(storage, 0, values.shape)
        indices = batch_indices(workload, step)
        return values, load_batch(workload, indices, 0, lambda *_: values.numpy())[1]


def _torch(workload: Workload, **settings: Any) -> Any:
    return torch.utils.data.DataLoader(_Tensors(workload), batch_size=None, **settings)


def _grain(workload: Workload, *, readers: int = 0, workers: int = 0) -> Any:
    flags.FLAGS.mark_as_parsed()
    options = grain.ReadOptions(num_threads=readers, prefetch_buffer_size=2 * readers)
    dataset = (
        grain.MapDataset.range(_STEPS).map(partial(batch_at, workload)).to_iter_dataset(options)
    )
    processes = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    return dataset.mp_prefetch(processes) if workers else dataset


def _loaders(cores: int, is_costly: bool) -> list[tuple[str, Callable[..., Any], dict[str, Any]]]:
    """Processes pay off only where `load` is costly, and the caller only where it isn't."""
    loaders = [
        ("tfmpload", _ours, {"num_workers": cores}),
        ("pydataset", _PyDataset, {"workers": cores}),
        ("torch", _torch, {"num_workers": cores}),
        ("grain", _grain, {"readers": cores}),
    ]
    if is_costly:
        loaders.append(("pydataset", _PyDataset, {"workers": cores, "use_multiprocessing": True}))
        return [*loaders, ("grain", _grain, {"workers": cores})]
    return [*loaders, ("pydataset", _PyDataset, {"workers": 1}), ("torch", _torch, {})]


class _Stopped(Exception):
    """Ends `fit` without waiting for a loader to shut down."""


def _rate(make: Callable[[], Any], workload: Workload, resnet: bool, seconds: float) -> float:
    inputs = keras.Input(workload.shape, dtype=np.dtype(workload.dtype).name)
    if resnet:
        features = keras.applications.ResNet50(weights=None)(inputs)
    else:
        features = keras.layers.Flatten()(keras.ops.cast(inputs[:, :1], "float32"))
    model = keras.Model(inputs, keras.layers.Dense(1)(features))
    model.compile("sgd", lambda _, output: keras.ops.mean(output) * 0)
    times: list[float] = []

    def note(batch: int, logs: Any) -> None:
        times.append(time.monotonic())
        if len(times) > 4 and times[-1] > times[2] + _WARM_UP_SECONDS + seconds:
            raise _Stopped

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    try:
        model.fit(make(), callbacks=[callback], shuffle=False, verbose=0)
    except _Stopped:
        timed = [each for each in times if each > times[2] + _WARM_UP_SECONDS]
        return workload.batch_size * (len(timed) - 1) / (timed[-1] - timed[0])
    raise AssertionError("The loader ran out.")


def _trials(workload: Workload, cores: int, resnet: bool) -> list[Trial]:
    def measure(make: Callable[..., Any], settings: dict[str, Any], seconds: float) -> float:
        if make is not _ours:
            malloc.keep_freed_memory(one_arena=False)
        return _rate(partial(make, workload, **settings), workload, resnet, seconds)

    return [
        (Result(name, settings, make is not _ours), partial(measure, make, settings))
        for name, make, settings in _loaders(cores, workload.name in ("jpeg", "python"))
    ]


def main() -> None:
    names = ["large", "tiny", "jpeg", "python"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks fit", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--cores", type=int, default=CORES)
    parser.add_argument("--resnet", action="store_true", help="for large and jpeg")
    options = parser.parse_args()
    cores = pin_to_cores(options.cores)
    print(keras.backend.backend(), report.environment(cores))
    for name in options.workloads:
        trials = _trials(WORKLOADS[name](DEFAULT_DATA), cores, options.resnet)
        print(report.table(name, fastest(interleave(trials, options.runs, options.seconds))))


if __name__ == "__main__":
    main()
