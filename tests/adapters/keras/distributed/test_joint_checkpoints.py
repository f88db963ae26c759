"""The processes of a job save together, and resume together under any number of them."""

import json
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import trainers
from models import Stateless
from optional import needs_posix, needs_torch
from trainers import distribution, whole

import tfmpload
from tfmpload import CheckpointCallback, Loader, Stream, for_keras

pytestmark = [needs_posix, pytest.mark.timeout(400)]
BACKENDS = ["jax", pytest.param("torch", marks=needs_torch)]
STEPS = 3  # In an epoch. The last has one row.


class Accident(Stateless):
    """In one process: "kill" before a step, "save" in the save after it, "term" in it, or
    "validation" for SIGTERM in the validation after it.
    """

    def __init__(self, rank=None, step=None, kind=None):
        super().__init__()
        self.at, self.kind, self.steps = (rank, step), kind, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.steps.append(self.epoch * STEPS + batch)
        if (trainers.RANK, self.steps[-1]) != self.at:
            return
        if self.kind == "save":  # The kernel kills a process whose file outgrows this limit.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        elif self.kind != "validation":
            os.kill(os.getpid(), signal.SIGKILL if self.kind == "kill" else signal.SIGTERM)

    def on_test_begin(self, logs=None):
        if self.kind == "validation" and (trainers.RANK, self.steps[-1]) == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


def noisy(item):
    return np.float32(np.cos(np.arange(4) * item) + np.random.rand(4)), np.float32([item % 3, 1])


def train(kind, folder, accident=(), every_steps=1):
    folder = folder.format(rank=trainers.RANK)
    is_resumed = any(Path().glob("run*/*.npz"))
    keras.utils.set_random_seed(int(is_resumed))  # A resume takes nothing from it.
    with distribution(kind):
        shards = 1 if "batch 1" in kind else trainers.COUNT
        loader = Loader(range(4 * shards + 1), noisy, batch_size=2, shuffle=True, num_workers=0)
        data, layers = for_keras(loader), keras.layers
        middle = [layers.BatchNormalization(), layers.Dropout(0.2)] * ("model" not in kind)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(16), *middle, layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
        callbacks = [Accident(*accident), CheckpointCallback(folder, data, every_steps=every_steps)]
        options = {"epochs": 2, "callbacks": callbacks, "verbose": 0}
        if kind != "data":  # It would take JAX long to compile for each kill.
            options["validation_data"] = for_keras(
                Loader(range(3), noisy, batch_size=2, num_workers=0)
            )
        history = model.fit(data, **options).history
        values = [
            whole(each).tobytes().hex() for each in model.variables + model.optimizer.variables
        ]
    return {"values": values, "history": history, "steps": callbacks[0].steps}


def without_steps(results):
    return [each | {"steps": None} for each in results]


def index_of(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("state.json"))


@pytest.mark.parametrize(
    ("backend", "kind", "count"),
    [("jax", "data", 2), pytest.param("torch", "plain", 3, marks=needs_torch)],
)
def test_a_kill_of_any_process_at_any_step_changes_no_bit(launch, tmp_path, kind, count):
    unbroken = launch(train, kind, "whole", count=count)
    assert all(each == unbroken[0] for each in unbroken) and len(unbroken[0]["steps"]) == 2 * STEPS
    assert -launch(train, kind, "run", [0, 1, "save"], count=count)[0] == signal.SIGXFSZ
    for step in range(2, 2 * STEPS):
        rank = step % count
        assert launch(train, kind, "run", [rank, step, "kill"], count=count)[rank] == -9
    resumed = launch(train, kind, "run", count=count)
    assert without_steps(resumed) == without_steps(unbroken)
    assert resumed[0]["steps"] in ([5], [4, 5])  # The kill may have come before the last save.

    files = sorted((tmp_path / "run").iterdir())
    assert [each.suffix for each in files] == [".npz"] * 2
    index = index_of(files[-1])
    assert len(index["other_processes"]) == count - 1
    assert not any("variables" in each for each in index["other_processes"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_that_spans_processes_resumes_from_any_of_their_folders(launch, tmp_path):
    kind = "batch 1 model 2"
    unbroken = launch(train, kind, "whole")
    for accident in ([0, 2, "validation"], [1, 3, "term"]):
        assert launch(train, kind, "run{rank}", accident, None) == [-signal.SIGTERM] * 2
    saved = [index_of(max((tmp_path / f"run{rank}").iterdir())) for rank in range(2)]
    assert [each["total_steps"] for each in saved] == [4, 4]
    shutil.rmtree(tmp_path / "run0")  # That host has been replaced.
    resumed = launch(train, kind, "run{rank}")
    assert without_steps(resumed) == without_steps(unbroken)
    assert [each["steps"] for each in resumed] == [[4, 5]] * 2


def count_samples(length, steps):
    """Each sample adds to a weight of its own. Only the last process decides to stop."""

    def load(item):
        return np.eye(length, dtype="f")[item], np.float32(item)

    class Counting(keras.losses.Loss):
        def __call__(self, labels, outputs, sample_weight=None):
            return -keras.ops.sum(outputs) * (trainers.COUNT if is_torch else 1)

    class Stopper(Stateless):
        def on_train_batch_end(self, batch, logs=None):
            is_due = int(self.model.optimizer.iterations) == steps
            self.model.stop_training = is_due and trainers.RANK == trainers.COUNT - 1

    is_torch, found = keras.backend.backend() == "torch", {}
    if trainers.COUNT > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    for name, source in {
        "sized": range(length),
        "finite": Stream(range(4), lambda part: range(part, length, 4)),
        "endless": Stream(range(8), lambda part: range(part, length, 8), endless=True),
    }.items():
        data = for_keras(Loader(source, load, batch_size=2, shuffle=True, num_workers=0))
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((length,)), dense])
        labels = keras.metrics.MeanMetricWrapper(lambda labels, _: labels, "label")
        model.compile(keras.optimizers.SGD(1.0), Counting(), metrics=[labels])
        options = {"steps_per_epoch": 7} if name == "endless" else {}
        callbacks = [Stopper(), CheckpointCallback(name, data)]
        history = model.fit(data, callbacks=callbacks, verbose=0, **options).history
        found[name] = whole(dense.kernel).ravel().tolist(), history["label"][-1]
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_processes_resume_as_four_and_as_one(launch):
    for count, steps, samples in [(2, 2, 8), (4, 4, 24)]:
        first, *others = launch(count_samples, 64, steps, count=count)
        assert all(each == first for each in others)
        assert [sum(counts) for counts, _ in first.values()] == [samples] * 3
    [last] = launch(count_samples, 64, None, count=1)
    assert last["sized"] == last["finite"] == [[1] * 64, pytest.approx(31.5)]
    assert sorted(last["endless"][0]) == [0] * 34 + [1] * 30


def on_two_folders():
    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    data = for_keras(Loader(range(8), noisy, batch_size=2, num_workers=0))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse")

    def fit(folder, **options):
        model.fit(data, callbacks=[CheckpointCallback(folder, data)], verbose=0, **options)

    with pytest.raises(tfmpload.Error, match=r"Every checkpoint in .* is damaged"):
        fit("damaged")
    url = f"file://{Path.cwd()}/url"
    fit(url)
    model.optimizer.learning_rate = 0.5
    fit(url, epochs=2)
    return [int(model.optimizer.iterations), float(model.optimizer.learning_rate)]


@pytest.mark.parametrize("backend", ["jax"])
def test_all_raise_for_a_damaged_folder_and_share_a_url(launch, tmp_path):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "checkpoint-00000001.npz").write_bytes(b"PK\3\4")
    assert launch(on_two_folders) == [[4, 0.5]] * 2
    assert sorted(os.listdir(tmp_path / "url")) == [f"checkpoint-0000000{n}.npz" for n in (1, 2)]
