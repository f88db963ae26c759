"""Print how long a save holds up training, for a large model, now and in the release."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib import import_module

import keras
import numpy as np

from benchmarks.isolation import run_isolated
from benchmarks.loaders import release

_WIDTH = 4096
_LAYER_BYTES = 4 * _WIDTH**2


def _stall(is_release: bool, gigabytes: float, seconds_between: float) -> float:
    """The steps train one small layer and then sleep, as an accelerator's leave the CPU alone."""
    if is_release:
        release.exchange_package()
    package = import_module("tfmpload")
    layers = round(gigabytes * 1e9 / _LAYER_BYTES)
    frozen = [keras.layers.Dense(_WIDTH, trainable=False) for _ in range(layers)]
    model = keras.Sequential([keras.Input((_WIDTH,)), *frozen, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    dataset = package.make_dataset((np.ones((4, _WIDTH), "f"), np.ones(4, "f")), batch_size=1)
    ends: list[float] = []
    begins: list[float] = []

    def begin(step: int, logs: object) -> None:
        begins.append(time.perf_counter())
        time.sleep(seconds_between)

    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=begin,
        on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()),
    )
    with tempfile.TemporaryDirectory() as folder:
        saver = package.CheckpointCallback(folder, dataset, every_steps=1, keep=1)
        model.fit(dataset, callbacks=[clock, saver], verbose=0, shuffle=False)
    return statistics.median(np.subtract(begins[1:], ends[:-1]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--between", type=float, default=6.0, help="seconds from save to save")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    stalls: dict[str, list[float]] = {"tfmpload": [], "release": []}
    for _ in range(arguments.runs):
        for name, found in stalls.items():
            measure = partial(_stall, name == "release", arguments.gigabytes, arguments.between)
            found.append(run_isolated(measure, 300))
    for name, found in stalls.items():
        print(f"{name:<10}{statistics.median(found):6.2f} s  ({min(found):.2f} - {max(found):.2f})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
