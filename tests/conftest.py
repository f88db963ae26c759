"""Fixtures for all tests. Importing this file does not import TensorFlow."""

import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import Log

import tfmpload

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def run_script(tmp_path):
    """Run a script, given as a Path or as its text, check its exit code and return the result."""

    def run(script, *arguments, returncode=0):
        if not isinstance(script, Path):
            text, script = script, tmp_path / "script.py"
            script.write_text(textwrap.dedent(text), encoding="utf-8")
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        result = subprocess.run(
            [sys.executable, script, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": search_path},
            capture_output=True,
            text=True,
        )
        assert result.returncode == returncode, result.stdout + result.stderr
        return result

    return run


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
