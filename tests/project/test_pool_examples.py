"""The examples and the benchmark of `Pool` and `preload` run as scripts."""

import re

from support import ROOT


def test_segmentation_learns_from_flipped_pairs(run_forked, tmp_path):
    output = run_forked(ROOT / "examples/segmentation.py", "--folder", tmp_path / "data").stdout
    assert float(output.rpartition("Test IoU: ")[2]) >= 0.8
    assert (tmp_path / "data/train.h5").is_file()


def test_metrics_are_reported_for_each_epoch(run_forked):
    output = run_forked(ROOT / "examples/pool_metrics.py").stdout
    rows = re.findall(r"^Epoch (\d): worst digit \d, F1 (\S+) \((\S+) to (\S+)\)$", output, re.M)
    assert [row[0] for row in rows] == list("123456")
    f1, low, high = map(float, rows[-1][1:])
    assert 0.7 < low < f1 < high


def test_benchmark_compares_both_pools(run_script):
    options = "--megabytes", 0.1, "--items", 4, "--repeats", 2, "--workers", 1
    output = run_script(ROOT / "benchmarks/pool.py", *options).stdout
    assert re.search(r"^  [\d.]+x multiprocessing.Pool.imap$", output, re.M)
