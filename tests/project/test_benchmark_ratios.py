"""A comparison sets tfmpload against each peer's fastest settings."""

from benchmarks import report, runner
from benchmarks.loaders.base import Loader
from benchmarks.runner import Result


def test_a_loader_runs_all_the_settings_that_can_win():
    loader = Loader(open, best={"a": {"n": 1}, "b": {"n": 2}}, also={"a": [{"n": 3}]})
    assert loader.finalists("a") == [{"n": 1}, {"n": 3}]
    assert loader.finalists("b") == [{"n": 2}]
    assert loader.finalists("c") == []


def test_each_peer_keeps_its_highest_median_and_its_failures():
    ours = Result("tfmpload", rates=[12, 12, 12])
    lucky = Result("peer", {"n": 1}, True, [1, 2, 9])
    steady = Result("peer", {"n": 2}, True, [4, 4, 4])
    tied = Result("peer", {"n": 3}, True, [4, 4, 4])
    failed = Result("peer", {"n": 4}, True, error="killed")
    rows = runner.fastest([ours, lucky, steady, tied, failed])
    assert rows == [ours, steady, failed]
    assert report.ratios(rows) == {"tfmpload": {"peer": 3}}
