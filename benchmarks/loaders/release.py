"""tfmpload as it was first released, taken from this repository's history."""

import importlib
import io
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks.loaders import ours
from benchmarks.workloads import Unavailable, Workload

COMMIT = "5ff6f10"

_ROOT = Path(__file__).resolve().parents[2]
_FOLDER = _ROOT / "build" / f"release-{COMMIT}"


def _build() -> None:
    """Unpacks the commit and compiles its C file, once."""
    if _FOLDER.is_dir():
        return
    draft = _FOLDER.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        archive = subprocess.run(
            ["git", "archive", COMMIT], cwd=_ROOT, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(draft, filter="data")
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(command, cwd=draft, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(
            f"it needs git, and a clone that has the commit {COMMIT}: {error}"
        ) from error
    for path in draft.iterdir():  # Its copy of the benchmarks must not hide these.
        if path.is_dir() and path.name != "tfmpload":
            shutil.rmtree(path)
    draft.rename(_FOLDER)


def exchange_package() -> None:
    """For a measurement that has a process of its own."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tfmpload"]:
        del sys.modules[name]
    sys.path.insert(0, str(_FOLDER))


def imported() -> Any:
    exchange_package()
    return importlib.import_module("tfmpload")


@contextmanager
def _open(workload: Workload, **settings: Any) -> Iterator[tf.data.Dataset]:
    exchange_package()
    with ours.open_dataset(workload, **settings) as dataset:
        assert sys.modules["tfmpload"].__file__ == str(_FOLDER / "tfmpload" / "__init__.py")
        yield dataset


_build()
LOADER = replace(ours.LOADER, open=_open)
