"""How long a real `fit` waits for input, with a step that sleeps like an accelerator."""

import statistics
import time
from functools import partial
from typing import Any

import numpy as np

import tfmpload
from benchmarks.workloads import CORES

_LOAD_SHARE = 0.7
_BATCH_SIZE = 32
_STEPS = 100
_EPOCHS = 3
_RUNS = 3


def burn(item: int, seconds: float = 0.002, side: int = 64) -> tuple[np.ndarray, float]:
    """Use a fixed amount of CPU time, however fast the core is at the moment."""
    end = time.thread_time() + seconds
    image = np.full((side, side, 3), item, np.float32)
    while time.thread_time() < end:
        pass
    return image, 0.0


def wait(sample_seconds: float, side: int) -> str:
    """The time between steps beyond that with a ready tensor, with loading at 70% of the cores."""
    import tensorflow as tf

    step_seconds = _BATCH_SIZE * sample_seconds / (CORES * _LOAD_SHARE)
    dataset = tfmpload.make_dataset(
        range(_BATCH_SIZE * _STEPS),
        partial(burn, seconds=sample_seconds, side=side),
        batch_size=_BATCH_SIZE,
        shuffle=True,
        num_workers=CORES,
    )
    ready = tf.data.Dataset.from_tensors(next(iter(dataset))).repeat(_STEPS)
    # Or the autotuner's stalls would raise the floor.
    ready = ready.with_options(dataset.options())
    floors, shares = [], []
    for _ in range(_RUNS):
        floors.append(_idle_share(ready, step_seconds))
        shares.append(_idle_share(dataset, step_seconds) - floors[-1])
    return (
        f"steps of {step_seconds * 1e3:.0f} ms: {statistics.median(shares):.1%} of the time "
        f"({min(shares):.1%} to {max(shares):.1%}) is spent on input, beyond the "
        f"{statistics.median(floors):.1%} that Keras takes between steps with a ready tensor"
    )


def _idle_share(dataset: Any, step_seconds: float) -> float:
    """From the first step to the first of the last epoch: each epoch counts with its boundary."""
    import keras
    import tensorflow as tf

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

    model = Sleeper()
    model.compile(jit_compile=False)
    model.fit(dataset, epochs=_EPOCHS, verbose=0, shuffle=False)
    counted = (_EPOCHS - 1) * _STEPS
    busy = sum(end - start for start, end in spans[:counted])
    return 1 - busy / (spans[counted][0] - spans[0][0])
