"""A short, seeded run of the soak command."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("threads", [1, 3])
def test_stream_survives_random_kills_and_stops(threads):
    options = ["--kills", "15", "--batches", "2000", "--threads", str(threads), "--seed", "1"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", *options],
        cwd=Path(__file__).resolve().parent.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "all as with num_workers=0" in result.stdout
    assert "15 kills" in result.stdout
