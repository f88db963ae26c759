"""With `num_workers=None`, workers are added while that helps."""

import os
import time

import pytest
from support import wait_until

import tfmpload
from tfmpload.executor import resources
from tfmpload.executor.sizer import CpuUsage, Sizer


def settled(seconds_per_row, *, cpu=0.01, cores=8, taken=0, starved=True, busy=1):
    """The counts that a simulated job goes through in 15 seconds."""
    sizer, counts, used, idle = Sizer(), [2], 0, 0
    for tick in range(150):
        count = counts[-1]
        used, idle = used + cpu * count / 10, idle + max(cores - taken - cpu * count, 0) / 10
        sizer.note_rows(5 * count, 5 * count * seconds_per_row(count))
        sizer.look(starved, busy)
        if sizer.is_due(tick / 10, count):
            sizer.judge(tick / 10, CpuUsage(used, 0, idle, cores), count, 64)
        if max(sizer.count, 2) != count:
            counts.append(sizer.count)
            sizer.restart()
    return counts


def test_workers_that_wait_grow_to_the_bound_in_one_step():
    assert settled(lambda count: 0.02) == [2, 64]


def test_an_addition_that_does_not_help_is_taken_back():
    assert settled(lambda count: 0.02 * count) == [2, 64, 2]


def test_few_more_stay_than_a_server_answers_at_once():
    *_, most, kept = settled(lambda count: 0.02 * max(count / 8, 1))
    assert most == 64 and 8 <= kept <= 17


def test_workers_that_compute_grow_only_into_idle_cores():
    assert settled(lambda count: 0.02, cpu=1)[-1] == 7


@pytest.mark.parametrize("reason", [{"starved": False}, {"taken": 8}, {"busy": 0.5}])
def test_none_is_added_for_a_fed_model_on_full_cores_or_beside_idle_workers(reason):
    assert settled(lambda count: 0.02, **reason) == [2]


def test_a_load_that_waits_gets_more_workers_than_cores_and_no_threads(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "usable_cpus", lambda: 2)
    monkeypatch.setattr(resources, "most_workers", lambda: 5)
    monkeypatch.setattr(resources, "idle_seconds", lambda: 2 * time.monotonic())  # Other tests run.
    loader = make_loader(
        range(10**6), lambda n: time.sleep(0.02) or n, batch_size=4, num_workers=None
    )
    items = []
    wait_until(lambda: items.extend(loader.get_batch()) or len(loader.stats()["workers"]) == 5)
    assert items == list(range(len(items))) and loader.stats()["threads_per_worker"] == 1


@pytest.mark.slow
def test_readers_that_wait_move_to_workers_that_are_added(make_loader, monkeypatch):
    def read(_):
        for _ in range(5):
            time.sleep(0.02)
            yield os.getpid()

    monkeypatch.setattr(resources, "usable_cpus", lambda: 2)
    monkeypatch.setattr(resources, "most_workers", lambda: 4)
    monkeypatch.setattr(resources, "idle_seconds", lambda: 2 * time.monotonic())
    stream = tfmpload.Stream(range(10**6), read, window=16)
    loader, readers = make_loader(stream, batch_size=4, shuffle=True, num_workers=None), set()
    wait_until(lambda: readers.update(loader.get_batch().tolist()) or len(readers) == 4)
    assert loader.stats()["restarts"] == 0
