"""Accidents lose no work, and no run passes for another. It runs on each backend."""

import collections
import copy
import dataclasses
import gc
import itertools
import os
import random
import shutil
import signal
import time
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
from models import Stateless
from support import FIXTURES, wait_until

import tfmpload
from tfmpload import CheckpointCallback, StatusError

BACKEND = keras.backend.backend()
FIXTURE = FIXTURES / "checkpoint-format-3.npz"
X = np.cos(np.arange(96, dtype="f")).reshape(24, 4)
Y = X.sum(1, keepdims=True)


def data(source=(X[:12], Y[:12]), load=None, **options):
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 0, **options}
    return tfmpload.for_keras(tfmpload.Loader(source, load, **options))


def build(rate=0.125, activation="tanh", middle=(), loss="mse", seed=0, eagerly=True, **settings):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((4,)), keras.layers.Dense(2, activation), *middle, keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(rate, **settings), loss, run_eagerly=eagerly)
    return model


def fit(model, folder, *callbacks, dataset=None, saves=(), **options):
    dataset = dataset or data()
    saver = [CheckpointCallback(folder, dataset, **dict(saves))] if folder else []
    model.fit(dataset, callbacks=[*callbacks, *saver], **{"epochs": 2, "verbose": 0, **options})
    return model


def bits(model):
    return [each.tobytes() for each in model.get_weights()]


def steps(model):
    return int(keras.ops.convert_to_numpy(model.optimizer.iterations))


def rate_of(model):
    return float(model.optimizer.learning_rate.numpy())


def said(caplog):
    lines = [each.getMessage() for each in caplog.records if each.name == "tfmpload"]
    return [line for line in lines if "Ctrl-C again" not in line]  # That follows a slow step.


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Crash(Exception):
    pass


def crash():
    raise Crash


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


class At(Stateless):
    """Acts when this `fit` has called the hook so many times."""

    def __init__(self, count, action=crash, hook="on_train_batch_begin"):
        super().__init__()
        self.left, self.action = count, action
        setattr(self, hook, self.reach)

    def reach(self, *_, **__):
        self.left -= 1
        if not self.left:
            self.action()


def interrupted(job, folder, step=5):
    """Runs `job(folder, *callbacks)` until so many steps are trained and saved."""
    with pytest.raises(KeyboardInterrupt):
        job(folder, At(step, ctrl_c))


def resumes_exactly(job, tmp_path, result=bits):
    expected = result(job(tmp_path / "unbroken"))
    for count in (2, 1, 1):  # Within an epoch, after its last step, and in the next.
        interrupted(job, tmp_path / "broken", count)
    return result(job(tmp_path / "broken")) == expected


# NaN


def test_the_last_finite_checkpoint_stays_and_a_resume_takes_it(tmp_path, caplog):
    def spoil():
        model.set_weights([each * np.nan for each in model.get_weights()])

    fit(model := build(), tmp_path, At(5, spoil), epochs=4, saves={"every_steps": 1, "keep": 1})
    [line] = said(caplog)
    assert "no longer finite" in line and len(files(tmp_path)) == 2
    assert bits(fit(build(), tmp_path, epochs=4)) == bits(fit(build(), None, epochs=4))
    assert "checkpoint-00000005.npz, the last finite checkpoint" in caplog.text


def test_a_run_that_was_never_finite_begins_anew(tmp_path, caplog):
    fit(build(np.nan), tmp_path)
    assert bits(fit(build(), tmp_path)) == bits(fit(build(), None))
    assert "begins anew" in caplog.text


def test_a_variable_that_is_never_finite_by_design_is_no_accident(tmp_path, caplog):
    class Masked(keras.layers.Layer):
        def build(self, shape):
            self.bounds = keras.Variable(np.float32([-np.inf, np.nan]), trainable=False)

        def call(self, x):
            return x

    fit(build(middle=[Masked()]), tmp_path, epochs=1)
    fit(build(middle=[Masked()]), tmp_path)
    assert said(caplog) == [
        f"Resuming from {tmp_path}/checkpoint-00000001.npz: epoch 1, after 0 of its steps."
    ]


# Ctrl-C


@pytest.mark.parametrize(
    ("hook", "count", "saved"),
    [
        ("on_train_batch_end", 2, 2),
        ("on_train_batch_begin", 3, 3),
        ("on_test_batch_begin", 2, 3),
        ("on_epoch_end", 1, 3),
        ("on_epoch_begin", 2, 4),
    ],
)
def test_ctrl_c_saves_the_last_whole_step_and_fit_goes_on_from_it(tmp_path, hook, count, saved):
    def job(model, folder, *callbacks):
        return fit(model, folder, *callbacks, dataset=training, validation_data=data())

    training = data()
    expected = job(build(use_ema=True), None)
    model, training = build(use_ema=True), data()
    with pytest.raises(KeyboardInterrupt):
        job(model, tmp_path, At(count, ctrl_c, hook))
    assert steps(model) == saved and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    job(model, tmp_path)
    assert (bits(model), model.history.history) == (bits(expected), expected.history.history)


def test_a_second_ctrl_c_ends_fit_at_once_and_no_step_is_trained_twice(tmp_path):
    model, training = build(), data()
    with pytest.raises(KeyboardInterrupt):
        fit(model, tmp_path, At(3, lambda: (ctrl_c(), ctrl_c())), dataset=training)
    assert (steps(model), files(tmp_path)) == (2, {})
    assert bits(fit(model, tmp_path, dataset=training)) == bits(fit(build(), None))


def test_ctrl_c_is_not_held_back_after_fit_has_raised_or_from_a_handler_of_ones_own(tmp_path):
    with pytest.raises(Crash):
        fit(build(), tmp_path, At(2))
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(steps(model)))
    try:
        fit(model := build(), tmp_path, At(1, ctrl_c, "on_epoch_begin"))
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (heard, steps(model)) == ([0], 6)


# Other files


def test_only_files_that_tfmpload_wrote_are_removed(tmp_path):
    def save(epoch, logs):
        np.savez(tmp_path / f"checkpoint-{epoch + 1}", X)
        np.savez(tmp_path / f"checkpoint-{2 * epoch + 2:08}", X)
        (tmp_path / f"checkpoint-{epoch + 70}.npz").touch()

    for epochs in (1, 3):
        saver = keras.callbacks.LambdaCallback(on_epoch_end=save)
        model = fit(build(), tmp_path, saver, epochs=epochs, saves={"keep": 1})
    assert len(files(tmp_path)) == 3 * 3 + 1 and steps(model) == 9


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("accident", ["kill before the save", "lost disk", "finished"])
def test_the_csv_log_ends_as_that_of_an_unbroken_run(tmp_path, append, accident):
    def job(name, *callbacks):
        logger = keras.callbacks.CSVLogger(tmp_path / f"{name}.csv", append=append)
        options = {"epochs": 3, "validation_data": data(), "validation_freq": 2}
        fit(build(), name == "broken" and tmp_path / name, logger, *callbacks, **options)
        assert logger.append == append
        return (tmp_path / f"{name}.csv").read_bytes()

    for name in ("broken", "unbroken"):
        (tmp_path / f"{name}.csv").write_text("epoch,loss\n0,earlier\n")
    if accident == "finished":
        job("broken")
    else:
        with pytest.raises(Crash):
            job("broken", At(2, hook="on_epoch_end"))
    if accident == "lost disk":
        (tmp_path / "broken.csv").unlink()
    assert job("broken") == job("unbroken")


def test_a_refused_run_and_other_runs_rows_leave_the_csv_log_alone(tmp_path):
    log = tmp_path / "log.csv"
    for fold in ("a", "b", "a"):
        fit(build(), tmp_path / fold, keras.callbacks.CSVLogger(log, append=True))
    with pytest.raises(StatusError):
        fit(build(0.5), tmp_path / "a", keras.callbacks.CSVLogger(log))
    assert [line[0] for line in log.read_text().splitlines()] == list("e0101")


# Another run in the folder


def sweep(folder, scale=1.0, rows=range(12), decay=0.5, peak=0.5, dataset=(), **model_options):
    rows, calls = np.array(rows), []

    def load(index):
        calls.append(index)
        return X[rows[index]] * scale, Y[rows[index]]

    callbacks = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate * decay), WarmUp(peak)]
    training = data(range(12), load, **dict(dataset))
    return fit(build(**model_options), folder, *callbacks, dataset=training, epochs=1)


class WarmUp(keras.callbacks.Callback):
    def __init__(self, peak=0.5):
        super().__init__()
        self.peak, self.step = peak, 0

    def on_train_begin(self, logs=None):
        self.began = time.time()

    def on_train_batch_begin(self, batch, logs=None):
        self.step += 1
        self.model.optimizer.learning_rate.assign(self.peak * self.step / 20)


def test_a_finished_run_is_restored_by_an_equal_script_and_refuses_any_other(tmp_path):
    finished, before = sweep(tmp_path), files(tmp_path)
    for part, change in [
        ("model", {"activation": "relu"}),
        ("model", {"middle": [keras.layers.Identity()]}),
        ("loss", {"loss": "mae"}),
        ("optimizer", {"weight_decay": 0.1}),
        ("learning rate", {"rate": 0.25}),
        ("schedule", {"decay": 0.9}),
        ("schedule", {"peak": 0.9}),
        ("seed", {"seed": 1}),
        ("loading code", {"scale": 0.5}),
        ("batch size", {"dataset": {"batch_size": 2}}),
    ]:
        with pytest.raises(StatusError, match=f"differs from that one in its {part}"):
            sweep(tmp_path, **change)
    with pytest.raises(StatusError, match="other rows"):
        sweep(tmp_path, rows=range(12, 24))
    assert bits(sweep(tmp_path, dataset={"num_workers": 1})) == bits(finished)
    assert files(tmp_path) == before


@pytest.mark.parametrize("is_stopped", [False, True])
def test_more_epochs_take_another_model_only_on_request(tmp_path, is_stopped):
    stop = At(1, lambda: setattr(stop.model, "stop_training", True), "on_epoch_end")
    ended = (
        fit(build(), tmp_path, stop, epochs=2) if is_stopped else fit(build(), tmp_path, epochs=1)
    )
    with pytest.raises(StatusError, match=r"in its model\. .* epochs=0"):
        fit(build(activation="relu"), tmp_path)
    assert bits(model := fit(build(activation="relu"), tmp_path, epochs=0)) == bits(ended)
    assert steps(fit(model, tmp_path)) == 6
    assert bits(fit(build(activation="relu"), tmp_path)) == bits(model)


def test_of_a_config_only_what_the_training_uses_makes_another_run(tmp_path):
    def job(folder, name="first", **changes):
        @dataclasses.dataclass
        class Config:
            run: str = name
            began: float = time.time()
            ticks: float = time.perf_counter()
            gain: float = 1.0
            scale: float = 1.0

        class Gain(keras.layers.Layer):
            def call(self, x):
                return x * config.gain

        def load(index):
            assert config.began <= time.time() and config.ticks <= time.perf_counter()
            return X[index] * config.scale, Y[index]

        config = Config(**changes)
        return bits(fit(build(middle=[Gain()]), folder, dataset=data(range(4), load), epochs=1))

    assert job(tmp_path) == job(tmp_path, "second")
    for part, change in [("model's code", {"gain": 2.0}), ("loading code", {"scale": 2.0})]:
        with pytest.raises(StatusError, match=f"in its {part}\\."):
            job(tmp_path, **change)


def test_caches_clocks_folders_and_orders_of_the_loading_code_make_no_other_run(tmp_path):
    class Source:
        def __init__(self, number):
            self.folder, self.cache = str(tmp_path / str(number)), np.full((12, 4), number, "f")
            self.seconds, self.seen, self.unused = time.time(), {number: 0}, number

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.seconds, self.seen[index] = time.time(), self.folder
            return index

    def job(number):
        source = Source(number)
        source.steps = dict([("a", lambda x: +x), ("b", lambda x: -x)][:: number * 2 - 3])

        def load(index):
            source.cache[index] = source.steps["a"](X[source[index]])
            return source.cache[index], Y[index]

        return bits(fit(build(), tmp_path, dataset=data(range(12), load), epochs=1))

    assert job(1) == job(2)


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
@pytest.mark.parametrize("source", [(X, Y), (X[12:], Y[12:])], ids=["more rows", "other rows"])
def test_other_data_are_refused_with_a_way_to_keep_the_weights(tmp_path, steps_per_epoch, source):
    def job(folder, *callbacks, **saves):
        options = {"dataset": data(source), "saves": saves, "steps_per_epoch": steps_per_epoch}
        return fit(build(), folder, *callbacks, **options)

    old = build()
    with pytest.raises(KeyboardInterrupt):
        fit(old, tmp_path, At(4, ctrl_c), steps_per_epoch=steps_per_epoch)
    with pytest.raises(StatusError, match="allow_new_data=True") as raised:
        job(tmp_path)
    assert "set_status" not in str(raised.value)
    # The option may stay in the script: data that fit go on.
    interrupted(lambda *given: job(*given, allow_new_data=True), tmp_path, 1)
    resumed = job(tmp_path, allow_new_data=True)
    fit(old, None, dataset=data(source), epochs=1, steps_per_epoch=steps_per_epoch and 2)
    assert bits(resumed) == bits(old)


def test_new_validation_data_leave_the_training_data_where_they_were(tmp_path):
    interrupted(lambda *given: fit(build(), *given, validation_data=data()), tmp_path)
    resumed = fit(build(), tmp_path, validation_data=data((X, Y)), saves={"allow_new_data": True})
    assert bits(resumed) == bits(fit(build(), None))


def test_a_loop_over_fit_trains_each_time_or_names_initial_epoch(tmp_path):
    model = fit(build(), tmp_path, epochs=1)
    with pytest.raises(tfmpload.Error, match="initial_epoch=1 and epochs=2"):
        fit(model, tmp_path, epochs=1)
    assert steps(fit(model, tmp_path, initial_epoch=1, epochs=2)) == 6


@pytest.mark.parametrize("step", [3, 6, 8])
def test_a_loop_that_changes_the_model_between_its_fits_resumes_exactly(tmp_path, step):
    def job(folder, *callbacks):
        model, training = build(), data()
        for epoch in range(3):
            fit(model, folder, *callbacks, dataset=training, initial_epoch=epoch, epochs=epoch + 1)
            model.optimizer.learning_rate = rate_of(model) / 2
            model.set_weights([each * 0.9 for each in model.get_weights()])
        return model

    interrupted(job, tmp_path, step)
    assert bits(job(tmp_path)) == bits(job(tmp_path)) == bits(job(None))


def test_after_fit_a_dropped_loader_is_freed_without_the_collector(tmp_path):
    gc.disable()
    try:
        model = fit(build(), tmp_path, WarmUp(), dataset=(training := data()))
        loader = weakref.ref(training.loader)
        del training
        wait_until(lambda: loader() is None)
    finally:
        gc.enable()
    assert steps(model) == 6


def test_a_deep_copy_trains_as_the_callback_itself(tmp_path):
    training = data()
    callbacks = [CheckpointCallback(tmp_path, training), tfmpload.Monitor(training)]
    build().fit(training, callbacks=copy.deepcopy(callbacks), verbose=0)
    assert bits(fit(build(), tmp_path)) == bits(fit(build(), None))


# Rates


class Halve(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = rate_of(self.model) / 2


@pytest.mark.parametrize(("script", "expected"), [(1 / 8, 1 / 32), (1 / 128, 1 / 256)])
@pytest.mark.parametrize("step", [4, 6])
def test_a_new_rate_counts_and_otherwise_the_callbacks_goes_on(tmp_path, script, expected, step):
    interrupted(lambda *given: fit(build(), *given, Halve()), tmp_path, step)
    assert rate_of(fit(build(script), tmp_path, Halve())) == expected
    assert rate_of(fit(build(script), tmp_path, Halve(), epochs=3)) == expected / 2


@pytest.mark.parametrize("is_set", [False, True])
def test_after_an_exception_the_live_models_rate_counts_if_the_script_has_set_it(tmp_path, is_set):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    with pytest.raises(Crash):
        fit(model := build(), tmp_path, halve, At(5))
    if is_set:
        model.optimizer.learning_rate = 1 / 8
    assert rate_of(fit(model, tmp_path, halve)) == (1 / 16 if is_set else 1 / 32)


def test_a_schedulers_new_rate_counts_within_the_epoch(tmp_path):
    def job(rate, *given):
        return fit(build(), *given, keras.callbacks.LearningRateScheduler(lambda epoch: rate))

    interrupted(lambda *given: job(0.25, *given), tmp_path, 4)
    assert rate_of(job(0.0625, tmp_path)) == 0.0625


# State in Python


class Fade(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.steps, self.recent, self.noise = 0, collections.deque(maxlen=2), random.Random(0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        if training:
            self.steps += 1
            self.recent.append(self.noise.random() + np.random.rand())
        return x * (self.steps / 9 + sum(self.recent))


class Averaging(keras.callbacks.Callback):
    """It makes its attributes only as training goes on."""

    def on_train_batch_end(self, batch, logs=None):
        weights = self.model.get_weights()
        self.sums = [a + b for a, b in zip(getattr(self, "sums", weights), weights, strict=True)]

    def on_train_end(self, logs=None):
        self.model.set_weights(self.sums)


class Sharing(keras.callbacks.Callback):
    """It reaches one array in two ways, and swaps two layers."""

    def on_train_begin(self, logs=None):
        self.sums, (self.frozen, self.free) = {"seen": np.zeros(1)}, self.model.layers
        self.seen, self.parameters = self.sums["seen"], [w.value for w in self.model.weights]

    def on_train_batch_begin(self, batch, logs=None):
        assert self.free in self.model.layers  # On JAX, this puts the weights back.
        self.sums["seen"] += 1
        self.frozen, self.free = self.free, self.frozen
        self.free.bias.assign_add(np.float32(self.seen / 8))


class TopTwo(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.numbers, self.best = itertools.count(1, 2), []

    def on_train_batch_end(self, batch, logs=None):
        self.best = sorted([*self.best, (float(logs["loss"]), Path(str(next(self.numbers))))])[:2]
        self.model.optimizer.learning_rate = int(self.best[-1][1].name) / 64


class Jitter(keras.callbacks.Callback):
    """It makes its generators during training: one once, and two for each epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        self.legacy, self.plain = np.random.RandomState(epoch), random.Random(epoch)

    def on_train_batch_begin(self, batch, logs=None):
        self.modern = getattr(self, "modern", None) or np.random.default_rng(0)
        draws = self.legacy.randn() ** 2 + self.plain.random() + self.modern.random()
        self.model.optimizer.learning_rate = draws / 50


def in_a_closure(folder, *callbacks):
    model, step = build(), 0

    def warm_up(*_, **__):
        nonlocal step
        step += 1
        hook.model.optimizer.learning_rate = step / 50

    hook = keras.callbacks.LambdaCallback(on_train_batch_begin=warm_up)
    return fit(model, folder, hook, *callbacks)


JOBS = {
    "a callback's counter": lambda *given: fit(build(), *given, WarmUp()),
    "a callback's arrays": lambda *given: fit(build(), *given, Averaging()),
    "shared objects": lambda *given: fit(build(), *given, Sharing()),
    "paths and a count": lambda *given: fit(build(), *given, TopTwo()),
    "late generators": lambda *given: fit(build(), *given, Jitter()),
    "a closure": in_a_closure,
    "a layer's attributes": lambda *given: fit(build(middle=[Fade()]), *given),
    "accumulation": lambda *given: fit(build(eagerly=False, gradient_accumulation_steps=2), *given),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_resume_is_exact_with(tmp_path, caplog, name):
    assert resumes_exactly(JOBS[name], tmp_path)
    assert all(line.startswith("Resuming from") for line in said(caplog))


def test_a_setting_that_training_leaves_alone_is_the_scripts(tmp_path):
    interrupted(lambda *given: fit(build(), *given, WarmUp(0.5)), tmp_path)
    fit(build(), tmp_path, resumed := WarmUp(0.25))
    assert (resumed.peak, resumed.step) == (0.25, 6)


def test_a_callback_that_opens_its_file_at_the_first_step_does_so_again(tmp_path):
    class Writer(keras.callbacks.Callback):
        is_open, count = False, 0

        def on_train_batch_begin(self, batch, logs=None):
            if not self.is_open:
                self.file, self.is_open = open(tmp_path / "log", "a", buffering=1), True  # noqa: SIM115
            self.count += 1
            print(self.count, file=self.file)

    interrupted(lambda folder, stop: fit(build(), folder, Writer(), stop), tmp_path)
    fit(build(), tmp_path, Writer())
    assert (tmp_path / "log").read_text().split() == list("123456")


def test_state_that_no_checkpoint_can_hold_is_named_once(tmp_path, caplog):
    class Collector(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.things = [*getattr(self, "things", []), object()]

    fit(build(), tmp_path, Collector(), epochs=4)
    [line] = said(caplog)
    assert "changed Collector 1.things, which a checkpoint can't hold" in line


def test_a_callback_may_hold_a_memory_map_and_an_object_without_a_module(tmp_path):
    def job(*given):
        holder = WarmUp()
        holder.rows = np.memmap(tmp_path / "rows", "f", "w+", shape=1 << 20)
        holder.compiled = type("Compiled", (), {"__module__": property()})()  # As Numba has them.
        return fit(build(), *given, holder)

    assert resumes_exactly(job, tmp_path)


def test_log_lines_and_the_loader_count_epochs_alike(tmp_path, caplog):
    interrupted(lambda *given: fit(build(), *given), tmp_path, 4)
    training, places = data(), []
    look = At(
        1,
        lambda: places.append((training.loader.epoch, training.loader.batch_idx)),
        "on_epoch_begin",
    )
    fit(build(), tmp_path, look, dataset=training)
    assert "epoch {}, after {} of its steps".format(*places[0]) in caplog.text


def test_a_variable_that_has_got_another_name_is_refused(tmp_path):
    class Holder:
        def __init__(self):
            self.count = keras.Variable(0.0)

    def having(name):
        setattr(model := build(), name, Holder())
        return model

    interrupted(lambda *given: fit(having("average"), *given), tmp_path)
    with pytest.raises(StatusError, match=r"model\.average\.count, and the script has no such"):
        fit(having("teacher"), tmp_path)


def test_no_checkpoint_holds_the_password_of_a_url(tmp_path):
    class Uploader(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.last = f"https://me:hunter2@example.org/{epoch}?token=hunter2"
            self.sent = {self.last: epoch}

    fit(build(), tmp_path, Uploader())
    assert not any(b"hunter2" in content for content in files(tmp_path).values())


def format_3_job(folder, *callbacks):
    logger = keras.callbacks.CSVLogger(folder.parent / f"{folder.name}.csv")
    model = build(middle=[Fade()], momentum=0.5)
    model.set_weights([np.cos(np.arange(w.size)).reshape(w.shape) for w in model.get_weights()])
    return fit(model, folder, WarmUp(), logger, *callbacks)


if BACKEND == "tensorflow":

    def test_format_3_is_still_read(tmp_path):
        """The fixture is that job's checkpoint after its fifth step, on TensorFlow."""
        (tmp_path / "resumed").mkdir()
        shutil.copy(FIXTURE, tmp_path / "resumed" / "checkpoint-00000002.npz")
        whole, resumed = format_3_job(tmp_path / "whole"), format_3_job(tmp_path / "resumed", At(2))
        assert resumed.get_weights()[0] == pytest.approx(whole.get_weights()[0], rel=1e-4)
        assert [line[0] for line in (tmp_path / "resumed.csv").read_text().split()] == list("e01")


if BACKEND == "torch":
    import torch

    class OwnOptimizer(keras.Model):
        def __init__(self, rate):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
            self.adam = torch.optim.Adam(self.net.parameters(), rate)
            self.decay = torch.optim.lr_scheduler.StepLR(self.adam, 2, 0.5)
            self.compile()
            self(X[:2])

        def call(self, x):
            return self.net(x)

        def train_step(self, batch):
            self.adam.zero_grad()
            (loss := ((self(batch[0]) - batch[1]) ** 2).mean()).backward()
            self.adam.step()
            self.decay.step()
            return {"loss": loss.detach()}

    def with_own_optimizer(folder, *callbacks, rate=0.125):
        keras.utils.set_random_seed(0)
        return fit(OwnOptimizer(rate), folder, *callbacks)

    def test_a_torch_optimizer_and_its_scheduler_resume_exactly(tmp_path, caplog):
        assert resumes_exactly(with_own_optimizer, tmp_path)
        assert all(line.startswith("Resuming from") for line in said(caplog))

    def test_a_torch_optimizers_new_rate_counts(tmp_path):
        interrupted(with_own_optimizer, tmp_path)
        assert with_own_optimizer(tmp_path, rate=1 / 512).adam.param_groups[0]["lr"] == 1 / 1024

    def test_torchs_buffers_are_restored_under_ddp(tmp_path, monkeypatch):
        def job(folder, *callbacks):
            norm = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(2), output_shape=(None, 2))
            return fit(build(middle=[norm]), folder, *callbacks)

        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        meeting = (tmp_path / "meeting").as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)
        try:
            assert resumes_exactly(
                job, tmp_path, lambda m: m.layers[1].module.running_mean.tolist()
            )
        finally:
            torch.distributed.destroy_process_group()

    def test_the_generators_of_other_devices_are_restored(tmp_path, monkeypatch):
        """Mocks stand in for the devices."""
        restored, state = {}, torch.ByteTensor([7])
        for owner, name, value in [
            (torch.backends.mps, "is_available", lambda: True),
            (torch.mps, "get_rng_state", lambda: state),
            (torch.mps, "set_rng_state", lambda own: restored.update(mps=own)),
            (torch.xpu, "is_initialized", lambda: True),
            (torch.xpu, "device_count", lambda: 1),
            (torch.xpu, "get_rng_state_all", lambda: [state]),
            (torch.xpu, "set_rng_state_all", lambda own: restored.update(xpu=own[0])),
        ]:
            monkeypatch.setattr(owner, name, value)
        fit(build(), tmp_path, epochs=1)
        fit(build(), tmp_path)
        assert restored == {"mps": state, "xpu": state}
