"""Training that is killed, and started again, ends bit for bit where an unbroken run does.

Set TFMPLOAD_SWEEP=1 to kill at every step for each feature in turn, which takes some minutes.
"""

import contextlib
import json
import multiprocessing
import os
from multiprocessing import forkserver
from signal import SIGKILL, SIGTERM, SIGXFSZ
from socket import create_server

import pytest
from support import Log

from tfmpload.adapters.keras.checkpoint.folders import folder_at
from tfmpload.adapters.keras.checkpoint.store import Store

pytestmark = pytest.mark.timeout(900)


def train(*arguments, **options):
    import training

    training.train(*arguments, **options)


@pytest.fixture(scope="module")
def processes():
    """Forks each run from a process that has imported TensorFlow, and has run none of it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras", "pytest", "psutil"])
    yield context
    forkserver._forkserver._stop()


class Job:
    """One script and its folder. Each start has another worker count."""

    def __init__(self, processes, folder, features, epochs):
        folder.mkdir()
        self.processes, self.folder, self.features = processes, folder, features
        self.epochs, self.starts = epochs, 0
        self.log = Log(folder / "steps.txt")

    def run(self, exitcode=0, **options):
        """The steps that this start has trained, as "epoch.batch"."""
        before = len(self.log.lines())
        self.starts += 1
        arguments = self.folder, self.features, self.epochs, self.starts % 3
        process = self.processes.Process(target=train, args=arguments, kwargs=options)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        assert process.exitcode == exitcode
        return self.log.lines()[before:]

    def kill(self, *at, number=SIGKILL, every_steps=1):
        exitcode = -SIGXFSZ if at[0] == "save" else -number
        return self.run(exitcode, at=at, number=number, every_steps=every_steps)

    def finish(self):
        return self.run(every_steps=None)

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())


@pytest.fixture
def jobs(processes, tmp_path):
    """A job to kill, and the same one run to its end, without any CheckpointCallback."""

    def make(features, epochs):
        unbroken = Job(processes, tmp_path / "unbroken", features.split(), epochs)
        unbroken.run()
        return Job(processes, tmp_path / "broken", features.split(), epochs), unbroken

    return make


def test_kills_at_every_kind_of_moment_change_nothing(jobs):
    job, unbroken = jobs("validation class_weight scheduler plateau early_stopping best_model", 9)
    assert job.kill("before", 0, 1) == ["0.0"]
    assert job.kill("save", 0, 2) == ["0.1", "0.2"]
    assert (job.folder / "run" / "checkpoint.partial").stat().st_size == 4000
    assert job.kill("before", 1, 0) == ["0.2", "0.3"]
    assert job.kill("validation", 1, 2) == ["1.0", "1.1", "1.2", "1.3"]
    assert job.kill("after", 2, 3, every_steps=5) == ["2.0", "2.1", "2.2", "2.3"]
    assert job.finish() == ["2.2", "2.3", "3.0", "3.1", "3.2", "3.3"]
    assert job.result == unbroken.result
    assert job.result["epochs"] == [0, 1, 2, 3]
    assert job.result["best"] == ["best-1.weights.h5"]
    rates = job.result["history"]["learning_rate"]
    assert rates[3] / rates[2] == pytest.approx(0.09)

    assert job.finish() == []  # EarlyStopping has stopped it, and puts back the best weights.
    assert job.result == unbroken.result


def test_sigterm_saves_the_current_step_and_then_ends_the_process(jobs):
    features = "repeat steps_per_execution validation unbuilt ema loss_scale bad_sample"
    job, unbroken = jobs(features, 3)
    assert job.kill("before", 1, 0, number=SIGTERM, every_steps=None) == ["0.0", "0.4", "1.0"]
    assert job.kill("validation", 1, 0, number=SIGTERM, every_steps=None) == ["1.4"]
    assert job.finish() == ["2.0", "2.4"]
    assert job.result == unbroken.result


def test_a_mirrored_run_resumes_exactly(jobs):
    job, unbroken = jobs("mirrored validation", 2)
    assert job.kill("before", 1, 2)[-1] == "1.1"
    assert job.finish() == ["1.2", "1.3"]
    assert job.result == unbroken.result
    assert job.result["validations"] == 2
    _, state = Store(folder_at(job.folder / "run"), 1).newest()
    assert state["loaders"]["training"]["epoch"] == 2


def test_a_finite_stream_resumes_in_its_first_epoch_and_in_a_longer_one(jobs):
    job, unbroken = jobs("stream validation", 3)
    assert job.kill("before", 0, 3) == ["0.0", "0.1", "0.2"]
    assert job.kill("before", 2, 6)[::6] == ["0.3", "2.0"]
    assert job.finish() == ["2.6"]
    assert job.result == unbroken.result and job.log.lines() == unbroken.log.lines()
    assert job.result["validations"] == 3


def test_an_endless_stream_resumes_with_steps_per_epoch(jobs):
    job, unbroken = jobs("stream endless", 3)
    assert job.kill("before", 1, 2)[-1] == "1.1"
    assert job.finish() == ["1.2", "2.0", "2.1", "2.2"]
    assert job.result == unbroken.result


def train_together(*arguments):
    import training

    training.train_together(*arguments)


def test_two_trainers_take_equal_steps_on_uneven_parts_and_resume_as_four(processes, tmp_path):
    def steps_of(count, last_step):
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(create_server(("127.0.0.1", 0))) for _ in range(count)]
            addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
        arguments = [(tmp_path, addresses, index, last_step) for index in range(count)]
        trainers = [processes.Process(target=train_together, args=each) for each in arguments]
        with contextlib.ExitStack() as stack:
            for trainer in trainers:
                trainer.start()
                stack.callback(trainer.kill)
            for trainer in trainers:
                trainer.join(120)
        logs = [Log(tmp_path / f"log-{count}-{index}.txt").lines() for index in range(count)]
        return [list(map(json.loads, step)) for step in zip(*logs, strict=True)]

    steps = steps_of(2, 5) + steps_of(4, None)
    batches = [[item for items, _ in step for item in items] for step in steps]
    assert [len(batch) for batch in batches] == [8] * 11 + [1]
    assert len({item for batch in batches for item in batch}) == 89
    assert [{total for _, total in step} for step in steps] == [{sum(each)} for each in batches]


SWEEP = [
    "",
    "validation",
    "class_weight",
    "repeat bad_sample",
    "short_epochs",
    "steps_per_execution",
    "scheduler plateau best_model",
    "early_stopping",
    "unbuilt ema loss_scale",
    "mirrored",
    "stream validation",
    "stream steps_per_execution",
    "stream repeat",
    "stream endless",
]


@pytest.mark.skipif(not os.environ.get("TFMPLOAD_SWEEP"), reason="Set TFMPLOAD_SWEEP=1.")
@pytest.mark.parametrize("features", SWEEP)
def test_a_kill_after_each_step_changes_nothing(jobs, features):
    has_patience = "plateau" in features or "early_stopping" in features
    job, unbroken = jobs(features, 5 if "early" in features else 4 if has_patience else 2)
    steps = [tuple(map(int, step.split("."))) for step in unbroken.log.lines()]
    for epoch, batch in steps[1:]:
        if batch == 0:
            job.kill("end", epoch - 1, 0)
        job.kill("before", epoch, batch)
    job.kill("end", steps[-1][0], 0)
    job.finish()
    assert job.log.lines() == unbroken.log.lines()
    assert job.result == unbroken.result
