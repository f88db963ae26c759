"""Who loads what and when: threads, slow samples, many small batches, and the worker count."""

import logging
import os
import threading
import time

import numpy as np
import psutil
import pytest
from faults import hang_holding_the_gil, segfault
from support import as_bytes, first_time, is_idle, noisy, wait_until, worker_processes

import tfmpload
from tfmpload.executor import resources
from tfmpload.executor.buffer import Work, task_ids
from tfmpload.executor.protocol import Activity, Task
from tfmpload.executor.scheduler import Scheduler, WorkerState

MESSAGE_SECONDS = 0.025


class Batches(Work):
    is_ready, nbytes = False, None

    def __init__(self, count=1, divisible=True):
        super().__init__(32 * count, 32, divisible)

    def task_for(self, rows, allocate):
        return Task(next(task_ids), rows, None)

    def accept(self, rows, result):
        pass

    def fail(self, row, failure):
        raise AssertionError

    def name(self, row):
        return str(row)


def rows_in(message):
    return sum(len(task.rows) for task in message.tasks)


def settled_scheduler(seconds_per_row):
    scheduler = Scheduler(1, MESSAGE_SECONDS)
    scheduler.workers = {0: WorkerState(), 1: WorkerState()}
    for _ in range(8):
        for worker, message in scheduler.assign([Batches(5) for _ in range(100)], None, 0):
            scheduler.accept(worker, [(task.id, len(task.rows), None) for task in message.tasks])
            scheduler.finish(worker, message.tasks[0].id, seconds_per_row * rows_in(message))
    return scheduler


@pytest.mark.parametrize("seconds_per_row", [1e-5, 0.001, 0.003])
def test_quick_rows_go_out_in_messages_of_about_the_wanted_time(seconds_per_row):
    sent = settled_scheduler(seconds_per_row).assign([Batches(5) for _ in range(100)], None, 0)
    assert sorted(worker for worker, _ in sent) == [0, 0, 1, 1]  # Each has one in reserve.
    assert all(0.5 < seconds_per_row * rows_in(each) / MESSAGE_SECONDS < 2 for _, each in sent)


def test_slow_rows_go_out_one_at_a_time_and_none_waits_behind_another():
    sent = settled_scheduler(10.0).assign([Batches(5)], None, 0)
    assert [rows_in(message) for _, message in sent] == [1, 1]


@pytest.mark.parametrize("divisible", [True, False])
def test_rows_behind_a_slow_one_are_taken_back_after_the_deadline(divisible):
    scheduler, work = settled_scheduler(0.0002), Batches(100, divisible)
    sent = scheduler.assign([work], None, 0)
    (running,), (queued,) = (message.tasks for worker, message in sent if worker == 0)
    stuck, unsent = [Activity(running.id, running.rows[2], 0.1)], list(work.waiting)
    scheduler.reclaim(0, stuck, 0.0)
    assert work.waiting == unsent
    scheduler.reclaim(0, stuck, 60.0)
    assert work.waiting == running.rows[3 if divisible else 32 :] + queued.rows + unsent


def test_one_slow_sample_holds_up_no_other(make_loader, log):
    def load(item):
        if item == 41:
            wait_until(lambda: set(log.numbers()) >= set(range(100)) - {41})
        log.add(item)
        return item

    loader = make_loader(range(100), load, batch_size=5, capacity=20)
    assert np.concatenate(list(loader)).tolist() == list(range(100))


def test_batches_before_a_slow_sample_dont_wait_for_it(make_loader, tmp_path):
    def load(item):
        if item == 42:
            wait_until((tmp_path / "read").exists)
        return item

    loader = make_loader(range(60), load, batch_size=2, capacity=30, num_workers=1)
    assert [loader.get_batch()[0] for _ in range(21)] == list(range(0, 42, 2))
    (tmp_path / "read").touch()
    assert loader.get_batch().tolist() == [42, 43]


@pytest.mark.slow
@pytest.mark.parametrize("collate", [None, np.array, tfmpload.Pad()], ids=["rows", "array", "pad"])
def test_a_sample_that_hangs_with_the_gil_holds_back_no_earlier_batch(make_loader, collate):
    def load(item):
        return hang_holding_the_gil() if item == 9003 else str(item)

    loader = make_loader(range(20_000), load, batch_size=4, num_workers=1, collate=collate)
    assert [loader.get_batch()[0] for _ in range(2250)] == list(map(str, range(0, 9000, 4)))


def test_ready_batches_are_delivered_while_the_supervisor_is_held_up(
    make_loader, tmp_path, monkeypatch
):
    logging_began, has_read = threading.Event(), threading.Event()

    def slow_handler(record):
        logging_began.set()
        assert has_read.wait(60)

    monkeypatch.setattr(logging.getLogger("tfmpload"), "filters", [slow_handler])
    loader = make_loader(range(40), batch_size=4, capacity=5, num_workers=1).start()
    wait_until(lambda: loader.stats()["buffer_fill"] == 1)
    worker_processes()[0].kill()
    assert logging_began.wait(60)
    assert [loader.get_batch()[0] for _ in range(5)] == [0, 4, 8, 12, 16]
    has_read.set()
    assert loader.get_batch()[0] == 20


def own_draws(item):
    first = tfmpload.rng().random()
    time.sleep(0.001)
    return [item, tfmpload.sample_info().index, first, tfmpload.rng().random()]


@pytest.mark.parametrize(
    "way",
    [
        {"load": own_draws},
        {"load": own_draws, "collate": np.array},
        {"load": lambda items: tfmpload.rng().permutation(items), "load_batches": True},
    ],
)
def test_threads_change_no_byte(make_loader, way):
    options = {"batch_size": 7, "shuffle": True, "seed": 0, **way}
    inline = make_loader(range(200), num_workers=0, **options)
    assert as_bytes(make_loader(range(200), threads_per_worker=8, **options)) == as_bytes(inline)


@pytest.mark.parametrize("collate", [None, np.array])
def test_each_worker_loads_exactly_as_many_samples_at_once_as_it_has_threads(make_loader, collate):
    shared = {}

    def setup():
        shared.update(barrier=threading.Barrier(6, timeout=30), places=threading.Semaphore(6))

    def load(item):
        assert shared["places"].acquire(blocking=False)
        if not shared.get("has_met"):
            shared["barrier"].wait()
            shared["has_met"] = True
        time.sleep(0.002)
        shared["places"].release()
        return item

    options = {"setup": setup, "collate": collate, "threads_per_worker": 6, "num_workers": 1}
    batches = list(make_loader(range(96), load, batch_size=12, **options))
    assert np.concatenate(batches).tolist() == list(range(96))


@pytest.mark.slow
def test_many_tiny_batches_change_neither_stream_nor_status(make_loader):
    loader, inline = (
        make_loader(range(4003), noisy, batch_size=4, shuffle=True, seed=0, num_workers=n)
        for n in (2, 0)
    )
    for step in range(2200):
        assert as_bytes([loader.get_batch()]) == as_bytes([inline.get_batch()])
        assert loader.get_status() == inline.get_status()
        if step % 301 == 300:
            loader.set_status(loader.get_status())


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["raise", "replace", "drop"])
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "misfit", segfault])
def test_a_bad_sample_among_many_tiny_batches_is_treated_like_any_other(make_loader, policy, fault):
    def read(fault, **options):
        def load(item):
            return fault() if item == 2345 else noisy(item)

        loader = make_loader(range(4000), load, batch_size=4, seed=0, on_error=policy, **options)
        batches, raised = [], None
        try:
            batches.extend(loader)
        except tfmpload.SampleError as error:
            raised = error.index
        return as_bytes(batches), raised, [error.index for error in loader.errors]

    assert read(fault) == read(lambda: 1 / 0, num_workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [1, 2])
def test_good_samples_outvote_a_long_stretch_of_misfits_with_any_workers(make_loader, num_workers):
    def load(item):
        return np.full(4, item, "float64" if 6000 <= item < 6600 else "float32")

    options = {"batch_size": 4, "seed": 0, "on_error": "replace", "max_errors": 600}
    loader, inline = (
        make_loader(range(8000), load, num_workers=n, **options) for n in (num_workers, 0)
    )
    assert as_bytes(loader) == as_bytes(inline)
    assert len(loader.errors) == 600


@pytest.mark.parametrize("num_workers", [None, 2])
@pytest.mark.parametrize("shard", [None, (2, 3)])
def test_gathered_columns_equal_samples_loaded_one_by_one(make_loader, num_workers, shard):
    images = np.arange(2003 * 6, dtype=np.int16).reshape(2003, 2, 3)
    source = ({"z": images, "a": images[:, ::-1, 1]}, np.arange(2003) / 2)
    options = {"batch_size": 7, "shuffle": True, "seed": 0, "shard": shard}
    gathered = make_loader(source, num_workers=num_workers, **options)
    loaded = make_loader(source, lambda item: item, num_workers=0, **options)
    assert as_bytes([*gathered, *gathered]) == as_bytes([*loaded, *loaded])
    assert len(worker_processes()) == (num_workers or 0)


def test_the_first_worker_loads_a_sample_alone(make_loader, tmp_path, log, monkeypatch):
    monkeypatch.setattr(resources, "usable_cpus", lambda: 3)
    trainer = os.getpid()

    def load(item):
        if not (tmp_path / "cache").exists():
            log.add(len(worker_processes(trainer)))
            time.sleep(0.3)
            (tmp_path / "cache").touch()
        return item

    loader = make_loader(range(64), load, batch_size=8, num_workers=None, threads_per_worker=4)
    assert len(list(loader)) == 8
    assert log.numbers() == [1]
    assert wait_until(lambda: len(loader.stats()["workers"]) == 3)


def test_automatic_loaders_share_half_of_the_memory(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "usable_cpus", lambda: 8)
    monkeypatch.setattr(resources, "total_memory", lambda: 11 * 10**9)
    monkeypatch.setattr(resources, "private_bytes", lambda pid: 10**9)  # Also of their template.

    def has_workers(loader, count):
        loader.get_batch()
        return len(loader.stats()["workers"]) == count

    training, validation = (make_loader(range(9), batch_size=3, num_workers=None) for _ in "ab")
    assert wait_until(lambda: has_workers(training, 4))
    assert wait_until(lambda: has_workers(validation, 2) and has_workers(training, 2))
    validation.close()
    assert wait_until(lambda: has_workers(training, 4))


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "900",
            "sys/fs/cgroup/pod/memory.stat": "anon 400\ninactive_file 300\nactive_file 200\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_and_affinity_count(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert resources.usable_cpus() == 3
    assert (resources.total_memory(), resources.available_memory()) == (1000, 600)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5})
    assert resources.usable_cpus() == 2


@pytest.mark.slow
def test_nothing_wakes_up_while_the_buffer_is_full(make_loader):
    loader = make_loader(range(1000), noisy, batch_size=4, capacity=3, timeout=5)
    loader.get_batch()
    ids = [thread.id for worker in worker_processes() for thread in worker.threads()]
    ids += [thread.native_id for thread in threading.enumerate() if thread.name == "tfmpload"]

    def sleeps_through():
        counts = [psutil.Process(each).num_ctx_switches() for each in ids]
        time.sleep(1.2)
        return counts == [psutil.Process(each).num_ctx_switches() for each in ids]

    assert wait_until(sleeps_through)


def settled_capacity(loader):
    for _ in range(6):
        loader.get_batch()
    wait_until(lambda: is_idle(loader))
    return loader.stats()["capacity"]


@pytest.mark.slow
def test_the_default_capacity_grows_for_quick_batches_but_not_for_slow_or_large_ones(make_loader):
    def capacity(seconds, nbytes):
        def load(item):
            time.sleep(seconds)
            return np.zeros(nbytes, np.uint8)

        with make_loader(range(10_000), load, batch_size=1) as loader:
            return settled_capacity(loader)

    slow, quick, large = capacity(0.5, 8), capacity(0, 8), capacity(0, 40 << 20)
    assert 2 < slow < quick / 10
    assert 2 < large <= 512 / 40  # The manual's bound, in MiB.


def test_stats_and_repr_tell_what_happened(make_loader, tmp_path):
    def load(item):
        if item == 5 and first_time(tmp_path / "once"):
            os._exit(1)
        return 1 / (item - 7)

    loader = make_loader(range(10), load, batch_size=4, capacity=2, on_error="drop")
    assert repr(loader) == (
        "<Loader: 10 samples in 3 batches of 4; at epoch 0, batch 0; 2 workers, not started>"
    )
    loader.get_batch(), loader.get_batch()
    wait_until(lambda: loader.stats()["buffer_fill"] == 1)
    stats = loader.stats()
    counts = {"batches": 2, "samples": 7, "restarts": 1, "bad_samples": 1, "capacity": 2}
    assert counts.items() <= stats.items()
    assert 0 < stats["wait"] <= 1
    assert {worker["pid"] for worker in stats["workers"]} == {p.pid for p in worker_processes()}
    assert all(worker["memory"] > 0 for worker in stats["workers"])
    assert repr(loader).endswith("at epoch 0, batch 2; 2 workers>")
