"""Fixtures for all tests. Importing this file does not import TensorFlow."""

import functools
import json
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import Log, environment
from trainers import Launcher

import tfmpload

ROOT = Path(__file__).resolve().parent.parent

if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As in a shell's background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"make_dataset", "run_forked"} & {*item.fixturenames}:  # They import TensorFlow.
            item.add_marker(pytest.mark.slow)


def as_file(script, folder):
    if isinstance(script, Path):
        return script
    (folder / "script.py").write_text(textwrap.dedent(script), encoding="utf-8")
    return folder / "script.py"


@pytest.fixture
def run_script(tmp_path):
    """Run a script, given as a Path or as its text, check its exit code and return the result."""

    def run(script, *arguments, returncode=0):
        result = subprocess.run(
            [sys.executable, as_file(script, tmp_path), *map(str, arguments)],
            cwd=tmp_path,
            env=environment(),
            capture_output=True,
            text=True,
        )
        assert result.returncode == returncode, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, ROOT / "tests/fork_server.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(MPLBACKEND="agg"), text=True, **pipes) as server:
        yield server
        server.kill()


@pytest.fixture
def run_forked(fork_server, tmp_path):
    """As `run_script`, in an empty folder, for a script that needn't import Keras by itself."""
    (folder := tmp_path / "folder").mkdir()

    def run(script, *arguments, returncode=0):
        line = json.dumps(list(map(str, [folder, as_file(script, tmp_path), *arguments])))
        print(line, file=fork_server.stdin, flush=True)
        code = int(fork_server.stdout.readline())
        stdout, stderr = ((tmp_path / name).read_text("utf-8") for name in ("stdout", "stderr"))
        assert code == returncode, stdout + stderr
        return subprocess.CompletedProcess(line, code, stdout, stderr)

    yield run
    for script in psutil.Process(fork_server.pid).children():  # It has run into the time limit.
        script.kill()
        fork_server.stdout.readline()


@pytest.fixture(scope="session")
def launchers():
    own = {backend: Launcher(backend) for backend in ("jax", "torch")}
    yield own
    for launcher in own.values():
        launcher.close()


@pytest.fixture
def launch(launchers, backend, tmp_path):
    """Runs a function as the processes of a job, on the test's `backend`."""
    return functools.partial(launchers[backend], tmp_path)


@pytest.fixture
def make_dataset():
    """`tfmpload.make_dataset`, with two workers by default, which stop when the test ends."""
    with ExitStack() as stack:

        def make(*arguments, num_workers=2, **options):
            dataset = tfmpload.make_dataset(*arguments, num_workers=num_workers, **options)
            stack.callback(dataset.loader.close)
            return dataset

        yield make


@pytest.fixture
def make_loader():
    """`tfmpload.Loader`, with two workers by default, which stop when the test ends."""
    with ExitStack() as stack:

        def make(*arguments, num_workers=2, **options):
            loader = tfmpload.Loader(*arguments, num_workers=num_workers, **options)
            stack.callback(loader.close)
            return loader

        yield make


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log.txt")
