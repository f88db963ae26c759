"""`Monitor` tells whether the model waits for data, and what would help."""

import dataclasses
import math
import re
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmpload
from tfmpload.adapters.keras.monitor.advice import advise
from tfmpload.adapters.keras.monitor.record import Interval, Reading, Timeline, merged
from tfmpload.adapters.keras.monitor.spikes import Detector
from tfmpload.samples.spec import flatten

STARVED = Interval(
    end=10,
    seconds=10,
    samples_per_second=100,
    input_wait=0.8,
    loader_wait=0.8,
    buffer_fill=0,
    idle_cpu=5.6,
    trainer_cpu=0.4,
    worker_cpu=2,
    worker_memory=1e8,
    workers=2,
    threads_per_worker=1,
    cpus=8,
    is_remote=False,
)


def starved(**changes):
    return dataclasses.replace(STARVED, **changes)


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (STARVED, "Try num_workers=8."),
        (starved(worker_cpu=0.25), "threads_per_worker=8."),
        (starved(worker_cpu=0.8, threads_per_worker=4), "threads_per_worker=10."),
        (starved(worker_cpu=0.02, idle_cpu=0), "threads_per_worker=64."),
        (starved(workers=8, worker_cpu=7.5, idle_cpu=0.1), "tfmpload.Cached"),
        (starved(workers=100, worker_cpu=7.5, idle_cpu=0.1), 'backend="ray"'),
        (starved(worker_cpu=0.6, idle_cpu=0), "other programs take 7.0"),
        (starved(workers=0, worker_cpu=0), "Set num_workers"),
        (starved(is_remote=True, worker_cpu=0), "if the cluster has idle cores"),
        (starved(loader_wait=0.01), "prefetch(2)"),
    ],
)
def test_advice_names_the_remedy_that_fits(seen, words):
    assert advise(seen).startswith("The model waits for data 80% of the time.")
    assert words in advise(seen)


def test_advice_names_a_function_and_uint8_only_where_they_matter():
    def images(dtype, side=224):
        return flatten((np.zeros((8, side, side, 3), dtype), np.zeros(8)))[0]

    quick, slowest = starved(samples_per_second=1500), ("decode (a.py:3)", 0.7, "cv2.imread")
    text = advise(quick, slowest, images(np.float32))
    assert "70% of its time in decode (a.py:3), mostly in cv2.imread." in text
    assert "images in part 0 are float32, at 0.60 MB each. Return uint8" in text
    assert advise(quick, ("decode", 0.2, None), images(np.uint8)) == advise(quick)
    assert advise(quick, None, images(np.float32, side=32)) == advise(quick)
    assert advise(STARVED, None, images(np.float32)) == advise(STARVED)
    in_tf_data = starved(samples_per_second=1500, loader_wait=0.01)
    assert advise(in_tf_data, slowest, images(np.float32)) == advise(in_tf_data)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda draw, step: 2 + 8 * 0.99**step + draw.normal(0, 0.05),
        lambda draw, step: (0.2 + 2 * 0.99**step) * draw.lognormal(0, 0.4),
        lambda draw, step: (0.002 + 2 * 0.98**step) * draw.exponential(size=4).mean(),
        lambda draw, step: 2 * 0.97**step + 0.01 * draw.random() + 0.1 * (draw.random() < 0.01),
        lambda draw, step: -50 + draw.normal(0, 3),
    ],
)
def test_a_spike_is_found_in_a_noisy_loss_and_nothing_else(noisy):
    detector, draw = Detector(), np.random.default_rng(0)
    losses = [noisy(draw, step) + 60 * (step in (150, 4000, 4001)) for step in range(5000)]
    assert [n for n, loss in enumerate(losses) if detector.is_spike(loss)] == [150, 4000, 4001]


def test_no_advice_when_only_a_prefetch_thread_waits():
    assert advise(starved(input_wait=0.05, loader_wait=1)) is None


def test_a_long_record_stays_small_and_keeps_its_means():
    record = Timeline()
    for second in range(10_000):
        record.add(starved(end=second + 1, seconds=1, input_wait=float(second < 2500)))
    assert 500 <= len(record.intervals) <= 1000
    whole = merged(record.intervals)
    assert (whole.end, whole.seconds, whole.input_wait) == pytest.approx((10_000, 10_000, 0.25))


def test_an_interval_counts_a_replaced_worker_from_zero_and_respects_a_quota():
    def reading(time, steps, waited, idle, cpu_seconds):
        workers = [{"pid": pid, "cpu_seconds": cpu, "memory": 5} for pid, cpu in cpu_seconds]
        stats = {"samples": 640, "batches": 20, "wait_seconds": waited, "buffer_fill": 0}
        stats |= {"cpus": 2, "threads_per_worker": 1, "workers": workers}
        made = Reading(stats, steps, waited)
        made.time, made.trainer, made.idle = time, 0, idle
        return made

    before = reading(10, 5, 1, 0, [(1, 50), (2, 50)])
    seen = reading(12, 15, 2, 120, [(1, 52), (3, 1)]).since(before, origin=0)
    assert (seen.worker_cpu, seen.idle_cpu) == (1.5, 0.5)
    assert (seen.samples_per_second, seen.input_wait, seen.worker_memory) == (160, 0.5, 10)


class Pause(keras.layers.Layer):
    """Takes its time in each step, and as long as it is told to when a step is traced."""

    def __init__(self, seconds, tracing_seconds=0):
        super().__init__()
        self.seconds, self.tracing_seconds = seconds, tracing_seconds

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        time.sleep(self.tracing_seconds * bool(training))
        return x + tf.ensure_shape(tf.numpy_function(self._pause, [x], tf.float32), [])

    def _pause(self, batch):  # Without the batch, it could run before the batch has come.
        began = time.perf_counter()
        time.sleep(self.seconds)
        vars(self).setdefault("spans", []).append((began, time.perf_counter()))
        return np.float32(0)


def model_of(*layers, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1,)), *layers, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False, **options)
    return model


def fit(model, dataset, *callbacks, **options):
    options = {"shuffle": False, "verbose": 0, **options}
    return model.fit(dataset, callbacks=list(callbacks), **options).history


def clock(ends):
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )


@pytest.fixture
def slow_dataset(make_dataset):
    def make(seconds, length=8, **options):
        def load(i):
            time.sleep(seconds)
            return np.float32([i / length]), np.float32(1)

        options = {"batch_size": 1, "num_workers": 1, "capacity": 1, **options}
        return make_dataset(range(length), load, **options)

    return make


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_input_wait_is_the_wait_of_the_model_and_not_of_a_prefetch_thread(
    slow_dataset, steps_per_execution
):
    dataset, pause = slow_dataset(0.1, length=12), Pause(0.06)
    model = model_of(pause, steps_per_execution=steps_per_execution)
    monitor, ends = tfmpload.Monitor(dataset), []
    [wait] = fit(model, dataset.prefetch(1), monitor, clock(ends))["input_wait"]

    # The prefetch thread waits all the time. The model can't while its layer is at work.
    worked = sum(end - began for began, end in pause.spans if began > ends[0])
    assert 0 < wait <= 1 - 0.9 * worked / (ends[-1] - ends[0])


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_every_wait_counts_but_not_the_tracing(slow_dataset, steps_per_execution):
    dataset = slow_dataset(0.1, length=6, num_workers=0)
    model = model_of(Pause(0, tracing_seconds=0.5), steps_per_execution=steps_per_execution)
    monitor, ends = tfmpload.Monitor(dataset), []
    [wait] = fit(model, dataset, monitor, clock(ends))["input_wait"]

    slept = 0.1 * (6 - steps_per_execution)
    assert 0.95 * slept / (ends[-1] - ends[0]) <= wait <= 1


def test_input_wait_reaches_every_callback_whatever_their_order(slow_dataset, tmp_path, capsys):
    pytest.importorskip("tensorboard")
    dataset = slow_dataset(0.02)
    others = [
        keras.callbacks.History(),
        keras.callbacks.ProgbarLogger(),
        keras.callbacks.TensorBoard(tmp_path, write_graph=False),
    ]
    monitor = tfmpload.Monitor(dataset)
    history = fit(
        model_of(), dataset, *others, monitor, epochs=2, verbose=1, validation_data=dataset
    )

    assert sorted(history) == ["input_wait", "loss", "val_loss"]
    assert f"input_wait: {history['input_wait'][1]:.4f}" in capsys.readouterr().out
    written = [
        value.simple_value or float(tf.make_ndarray(value.tensor))
        for file in tmp_path.glob("train/events*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        for value in event.summary.value
        if value.tag == "epoch_input_wait"
    ]
    assert written == pytest.approx(history["input_wait"])


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_monitored_run_that_is_resumed_ends_as_a_plain_one(
    slow_dataset, tmp_path, steps_per_execution
):
    def crash(batch, logs):
        if int(model.optimizer.iterations) > 11:
            raise KeyboardInterrupt

    def callbacks():
        saver = tfmpload.CheckpointCallback(tmp_path, dataset, every_steps=1)
        return saver, tfmpload.Monitor(dataset)

    def start():
        dataset = slow_dataset(0, shuffle=True, seed=0, num_workers=0)
        return model_of(steps_per_execution=steps_per_execution), dataset

    plain, dataset = start()
    losses = fit(plain, dataset, epochs=3)["loss"]

    model, dataset = start()
    model.make_train_function()
    train_function = model.train_function
    crasher = keras.callbacks.LambdaCallback(on_train_batch_end=crash)
    with pytest.raises(KeyboardInterrupt):
        fit(model, dataset, *callbacks(), crasher, epochs=3)
    assert model.train_function is train_function

    model, dataset = start()
    history = fit(model, dataset, *callbacks(), epochs=3)
    assert history["loss"] == losses
    assert len(history["input_wait"]) == 3
    assert 0 < history["input_wait"][-1] <= 1
    assert all(map(np.array_equal, model.get_weights(), plain.get_weights()))


def test_later_epochs_trace_nothing(slow_dataset, monkeypatch):
    dataset, timestamp, calls, counts = slow_dataset(0, num_workers=0), tf.timestamp, [], []
    monkeypatch.setattr(tf, "timestamp", lambda: calls.append(1) or timestamp())
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(calls)))
    fit(model_of(steps_per_execution=2), dataset, tfmpload.Monitor(dataset), count, epochs=3)
    assert counts[0] == counts[2] > 0


def test_advice_is_said_once_and_the_run_is_drawn(slow_dataset, caplog):
    pytest.importorskip("matplotlib")
    dataset = slow_dataset(0.45, length=6, num_workers=0)
    monitor = tfmpload.Monitor(dataset)
    fit(model_of(), dataset, monitor, epochs=2)

    said = [each.getMessage() for each in caplog.records if each.name == "tfmpload"]
    assert said == [f"tfmpload: {monitor.advice}"]
    assert "Set num_workers" in monitor.advice
    assert re.search(r"its time in load \(test_monitor.py:\d+\), mostly in time.sleep", said[0])
    figure = monitor.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    throughput, wait = (axes.lines[0].get_ydata() for axes in figure.axes[:2])
    assert len(figure.axes) == 5
    assert 0 < np.nanmax(throughput) <= 1 / 0.45
    assert 0 < np.nanmin(wait) <= np.nanmax(wait) <= 1


def test_a_fit_of_one_step_has_nothing_to_measure_or_draw(slow_dataset):
    pytest.importorskip("matplotlib")
    dataset = slow_dataset(0, length=1, num_workers=0)
    monitor = tfmpload.Monitor(dataset.loader)
    assert math.isnan(*fit(model_of(), dataset, monitor)["input_wait"])
    with pytest.raises(tfmpload.Error, match="Nothing to plot yet"):
        monitor.plot()


def test_plot_without_matplotlib_names_it(slow_dataset, monkeypatch):
    for name in ("adapters.keras.monitor.plot", "inspection.figure"):
        monkeypatch.delitem(sys.modules, f"tfmpload.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        tfmpload.Monitor(slow_dataset(0, num_workers=0)).plot()


def test_the_wrong_dataset_and_a_second_monitor_are_refused(slow_dataset):
    with pytest.raises(TypeError, match="what make_dataset returned"):
        tfmpload.Monitor(tf.data.Dataset.range(3))
    one, other = slow_dataset(0, num_workers=0), slow_dataset(0, num_workers=0)
    with pytest.raises(ValueError, match="another dataset"):
        fit(model_of(), one, tfmpload.Monitor(other))
    with pytest.raises(ValueError, match="only one Monitor"):
        fit(model_of(), one, tfmpload.Monitor(one), tfmpload.Monitor(one))
