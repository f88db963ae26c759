"""Who loads what and when: threads, slow samples, runs of tiny batches, and the worker count."""

import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from faults import segfault
from support import as_bytes, first_time, noisy, wait_until, worker_processes

import tfmpload
from tfmpload.batching import run, window
from tfmpload.executor import buffer, resources
from tfmpload.executor.protocol import Activity, Task
from tfmpload.executor.scheduler import Scheduler, WorkerState
from tfmpload.executor.work import Work, task_ids


class Rows(Work):
    divisible, nbytes = True, None

    def task_for(self, rows, allocate):
        return Task(next(task_ids), rows, None)

    def accept(self, task, result):
        pass

    def fail(self, row, failure):
        raise AssertionError

    def name(self, row):
        return str(row)


def settled_scheduler(seconds_per_row):
    scheduler = Scheduler(1, 0.025)
    scheduler.desks = {0: WorkerState(), 1: WorkerState()}
    for _ in range(8):
        for worker, message in scheduler.assign([Rows(32) for _ in range(500)], None, 0):
            seconds = seconds_per_row * sum(len(task.rows) for task in message.tasks)
            scheduler.accept(worker, [(task.id, "result") for task in message.tasks], seconds)
    return scheduler


@pytest.mark.parametrize(
    ("seconds_per_row", "rows", "messages"),
    [(1e-5, 2496, 4), (0.001, 32, 4), (0.003, 8, 4), (1.0, 1, 2)],
)
def test_a_message_holds_as_many_rows_as_fill_its_time(seconds_per_row, rows, messages):
    sent = settled_scheduler(seconds_per_row).assign([Rows(32) for _ in range(500)], None, 0)
    assert [sum(len(task.rows) for task in m.tasks) for _, m in sent] == [rows] * messages


def test_rows_behind_a_slow_one_are_taken_back_after_the_deadline():
    scheduler, batch = settled_scheduler(0.003), Rows(32)
    sent = scheduler.assign([batch, Rows(32), Rows(32)], None, 0)
    (running,), (queued,) = (message.tasks for worker, message in sent if worker == 0)
    stuck = [Activity(running.id, running.rows[2], 0.1)]
    scheduler.reclaim(0, stuck, 0.1)
    assert batch.waiting == []
    scheduler.reclaim(0, stuck, 1.0)
    assert batch.waiting == running.rows[3:] + queued.rows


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


@pytest.fixture
def runs(monkeypatch):
    """Makes tiny batches travel in runs however slow the machine is, and counts the runs."""
    made = []

    class Counted(run.PendingRun):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(range(self.step.first, self.step.following.offset))

    monkeypatch.setattr(run, "_QUICK_SECONDS", 1e6)
    monkeypatch.setattr("tfmpload.executor.buffer._AMPLE_SECONDS", 1e6)
    monkeypatch.setattr(window, "PendingRun", Counted)
    return made


def test_runs_of_tiny_batches_change_neither_stream_nor_status(make_loader, runs):
    loader, inline = (
        make_loader(range(4003), noisy, batch_size=4, shuffle=True, seed=0, num_workers=n)
        for n in (2, 0)
    )
    for step in range(2200):
        assert as_bytes([loader.get_batch()]) == as_bytes([inline.get_batch()])
        assert loader.get_status() == inline.get_status()
        if step % 301 == 300:
            loader.set_status(loader.get_status())
    assert len(runs) > 10


@pytest.mark.parametrize("policy", ["raise", "replace", "drop"])
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "misfit", segfault])
def test_a_bad_sample_in_a_run_is_treated_like_any_other(make_loader, runs, policy, fault):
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
    assert any(2345 in rows for rows in runs)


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

    def load(item):
        if not (tmp_path / "cache").exists():
            log.add(len(worker_processes(os.getppid())))
            time.sleep(0.3)
            (tmp_path / "cache").touch()
        return item

    loader = make_loader(range(64), load, batch_size=8, num_workers=None, threads_per_worker=4)
    assert len(list(loader)) == 8
    assert log.numbers() == [1]
    assert len(loader.stats()["workers"]) == 3


def test_automatic_loaders_share_half_of_the_memory(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "usable_cpus", lambda: 8)
    monkeypatch.setattr(resources, "total_memory", lambda: 9 * 10**9)
    monkeypatch.setattr(resources, "private_bytes", lambda pid: 10**9)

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


@pytest.mark.parametrize(("memory", "pauses"), [(0, True), (1e6, False)])
def test_workers_give_no_head_start_to_a_consumer_that_has_lately_waited(
    make_loader, monkeypatch, memory, pauses
):
    slept = []
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=slept.append)
    monkeypatch.setattr(buffer, "time", clock)
    monkeypatch.setattr(buffer, "_SHORTAGE_SECONDS", memory)
    monkeypatch.setattr(buffer, "_AMPLE_ENTRIES", 16)
    loader = make_loader(range(100), lambda i: time.sleep(0.5 * (i == 0)) or i, batch_size=1)
    for _ in loader:  # It waits for the first batch, and for no other.
        wait_until(lambda: all(work.done for work in loader._feed.buffer.window.copy()))
    assert bool(slept) == pauses


@pytest.mark.parametrize(
    ("mebibytes", "seconds", "batches"),
    [(1, 1, 4), (1, 1 / 16, 32), (8, 1e-4, 32), (40, 0.1, 6), (40, 1e-4, 12), (80, 1e-4, 6)],
)
def test_the_default_capacity_grows_for_quick_batches_within_its_bytes(
    make_loader, monkeypatch, mebibytes, seconds, batches
):
    monkeypatch.setattr(resources, "buffer_bytes", lambda: 1 << 40)
    monkeypatch.setattr(buffer.Buffer, "seconds_per_row", seconds / 8)
    loader = make_loader(range(16), noisy, batch_size=8).start()
    size = loader._feed.stream.size_of(8)._replace(nbytes=mebibytes << 20)
    assert loader._feed.buffer.capacity(size) == batches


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
