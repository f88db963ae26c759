"""Print how long a save holds up training, for a large model."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial

import keras
import numpy as np

import tfmpload
from benchmarks.isolation import run_isolated

_WIDTH = 4096
_LAYER_BYTES = 4 * _WIDTH**2


def _stall(gigabytes: float, seconds_between: float) -> float:
    """The steps train one small layer and then sleep, as an accelerator's leave the CPU alone."""
    layers = round(gigabytes * 1e9 / _LAYER_BYTES)
    frozen = [keras.layers.Dense(_WIDTH, trainable=False) for _ in range(layers)]
    model = keras.Sequential([keras.Input((_WIDTH,)), *frozen, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    dataset = tfmpload.make_dataset((np.ones((4, _WIDTH), "f"), np.ones(4, "f")), batch_size=1)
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
        saver = tfmpload.CheckpointCallback(folder, dataset, every_steps=1, keep=1)
        model.fit(dataset, callbacks=[clock, saver], verbose=0, shuffle=False)
    return statistics.median(np.subtract(begins[1:], ends[:-1]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks checkpoint", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--between", type=float, default=6.0, help="seconds from save to save")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    measure = partial(_stall, arguments.gigabytes, arguments.between)
    found = [run_isolated(measure, 300) for _ in range(arguments.runs)]
    print(f"{statistics.median(found):.2f} s  ({min(found):.2f} - {max(found):.2f})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
