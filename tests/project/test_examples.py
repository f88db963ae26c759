"""The examples run as scripts and learn."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from optional import HUB_PYTHON, needs_hub
from pages import EXAMPLES, printed_accuracy
from support import environment

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def test_demo_learns_the_digits(run_forked):
    assert printed_accuracy(run_forked(EXAMPLES / "digits.py")) >= 0.9


def test_mlp_learns_fashion_mnist(run_forked):
    if not FASHION_MNIST.is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{FASHION_MNIST} is missing: install dataset-fashion-mnist or set FASHION_MNIST")
    result = run_forked(EXAMPLES / "fashion_mnist.py", "--data", FASHION_MNIST.resolve())
    assert printed_accuracy(result) >= 0.87


def test_missing_fashion_mnist_files_are_named_with_the_remedy(run_forked, tmp_path):
    result = run_forked(EXAMPLES / "fashion_mnist.py", "--data", tmp_path, returncode=2)
    assert "train-images-idx3-ubyte.gz is missing" in result.stderr
    assert "dataset-fashion-mnist" in result.stderr


def test_the_language_model_learns_across_a_kill(run_forked):
    run_forked(EXAMPLES / "language_model.py", "run", "--kill-at", 70, returncode=-9)
    result = run_forked(EXAMPLES / "language_model.py", "run")
    assert "epoch 1, after 10 of its steps" in result.stderr
    assert float(re.findall(r"^Loss: (\S+),", result.stdout, re.MULTILINE)[0]) < 2.7


@needs_hub
def test_the_keras_hub_classifier_learns(tmp_path):
    command = [HUB_PYTHON, EXAMPLES / "keras_hub_classifier.py", tmp_path]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert printed_accuracy(result) >= 0.85
