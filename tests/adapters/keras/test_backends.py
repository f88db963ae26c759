"""Keras on JAX and on torch, where TensorFlow can't be imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from optional import needs_torch

FILES = (
    "test_for_keras.py",
    "test_keras_data.py",
    "test_bad_steps.py",
    "checkpoint/test_checkpoint_accidents.py",
)
WITHOUT_TENSORFLOW = "import sys, pytest; sys.modules['tensorflow'] = None; sys.exit(pytest.main())"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=needs_torch)])
def test_for_keras_and_the_callbacks(backend):
    tests = [Path(__file__).parent / name for name in FILES]
    variables = {"KERAS_BACKEND": backend, "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, *tests, "-q", "-p", "no:cacheprovider"],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " 1 skipped" in result.stdout, result.stdout + result.stderr
