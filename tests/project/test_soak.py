"""A short, seeded run of the soak command."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("variant", ["--stream", "--threads=3"])
def test_the_batches_survive_random_kills_and_stops(variant):
    options = ["--kills", "10", "--batches", "1500", variant, "--seed", "1"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks", "soak", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "all as with num_workers=0" in result.stdout
    assert "10 kills" in result.stdout
