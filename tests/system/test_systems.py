"""Each feature once, in a way that holds on every system. tests/wine.sh runs this on Windows."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from faults import hang_holding_the_gil, hang_sleeping, os_exit, segfault, sigkill
from support import as_bytes, first_time, noisy, saved, wait_until

import tfmpload
from tfmpload import Cached, Loader, Mix, Pack, Stream

SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 0}


def image(item):
    return np.random.random((200, 200)) + item, f"é{item}" * 9000


def test_batches_come_through_shared_memory_whichever_way_workers_die(make_loader, tmp_path):
    def load(item):
        for at, fault in {20: sigkill, 40: os_exit, 60: segfault}.items():
            if item == at and first_time(tmp_path / str(at)):
                fault()
        return image(item)

    loader = make_loader(range(80), load, **SHUFFLED)
    batches = list(loader)
    assert loader.stats()["restarts"] == 3
    loader.close()
    assert as_bytes(batches) == as_bytes(Loader(range(80), image, num_workers=0, **SHUFFLED))
    assert type(batches[-2][0].base.base.obj).__name__ == "mmap"


def test_a_workers_memory_is_its_own_and_not_the_batches(make_loader):
    held = []

    def load(item):
        held.extend(np.ones(100 << 20, np.uint8) for _ in range(item == 0))
        return np.ones(10 << 20, np.uint8)

    loader = make_loader(range(30), load, batch_size=1, num_workers=1, capacity=1)
    kept = [loader.get_batch() for _ in range(25)]
    assert 100 << 20 < loader.stats()["workers"][0]["memory"] < len(kept) * 10 << 20


@pytest.mark.slow
@pytest.mark.parametrize("hang", [hang_sleeping, hang_holding_the_gil])
def test_a_timeout_names_the_sample(make_loader, hang):
    options = {"batch_size": 2, "num_workers": 1, "timeout": 0.5}
    loader = make_loader(["a.jpg", "b.jpg"], lambda name: name == "b.jpg" and hang(), **options)
    with pytest.raises(tfmpload.SampleTimeout, match=r"sample 1 \('b.jpg'\)") as caught:
        loader.get_batch()
    assert "hang_sleeping" in str(caught.value) or hang is hang_holding_the_gil


def test_a_failing_setup_is_told_with_its_traceback(make_loader):
    with pytest.raises(tfmpload.WorkerError, match="ZeroDivisionError"):
        make_loader(range(2), abs, batch_size=1, setup=lambda: 1 / 0, num_workers=1).get_batch()


STUCK = """
    import _thread, os, signal, subprocess, sys, threading, time
    import tfmpload

    def load(_):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        print(os.getpid(), child.pid, flush=True)
        time.sleep(600)

    def interrupt_once_told():
        while not os.path.exists("interrupt"):
            time.sleep(0.02)
        _thread.interrupt_main() if os.name == "nt" else os.kill(os.getpid(), 2)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_told, daemon=True).start()
    try:
        tfmpload.Loader([0], load, batch_size=1, num_workers=1).get_batch()
    except KeyboardInterrupt:
        sys.exit(5)
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("end", ["killed", "interrupted"])
def test_no_worker_or_child_of_one_outlives_the_parent(tmp_path, end):
    (tmp_path / "temp").mkdir()
    variables = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(tmp_path / "temp"))
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(STUCK)],
        cwd=tmp_path,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
    ) as parent:
        try:
            worker, child = map(int, parent.stdout.readline().split())
            if end == "interrupted":
                (tmp_path / "interrupt").touch()
                assert parent.wait() == 5
        finally:
            parent.kill()
    wait_until(lambda: is_gone(worker) and is_gone(child))
    wait_until(lambda: not os.listdir(tmp_path / "temp"))


def test_files_reach_workers_by_their_paths(make_loader, tmp_path):
    folder = tmp_path / "día 猫"
    folder.mkdir()
    np.save(folder / "rows.npy", np.arange(6) * 2)
    (folder / "loads.py").write_text("def add(pair):\n    return int(sum(pair))\n")
    with h5py.File(folder / "rows.h5", "w") as file:
        file["rows"] = np.arange(6)
    with h5py.File(folder / "rows.h5") as file:
        source = file["rows"], np.load(folder / "rows.npy", "r")
        loader = make_loader(source, f"{folder / 'loads.py'}:add", batch_size=6, num_workers=1)
        assert loader.get_batch().tolist() == [0, 3, 6, 9, 12, 15]


def test_nested_folders_come_in_one_order(tmp_path):
    names = ["a/b/1.jpg", "a/b/c/1.jpg", "a/bZ/1.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths = tfmpload.class_folders(tmp_path)[0]
    assert list(map(Path, paths)) == [tmp_path / name for name in names]


def test_a_mixed_and_packed_stream_resumes_on_other_workers(make_loader):
    def read(part):
        return (np.arange(9000 if n == 7 else n % 9, dtype=np.int32) + part for n in range(60))

    source = Mix([Stream(range(3), read, window=16), [np.int32([1, 2])]], length=200)
    inline = make_loader(source, collate=Pack(500), num_workers=0, **SHUFFLED)
    loader = make_loader(source, collate=Pack(500), **SHUFFLED)
    inline.get_batch()
    loader.set_status(saved(inline))
    inline.set_status(saved(inline))
    assert as_bytes(loader) == as_bytes(inline)


def test_a_pool_returns_large_results_in_order():
    with tfmpload.Pool(lambda n: np.full(100_000, n), num_workers=1) as pool:
        assert [result[-1] for result in pool.map(range(20))] == list(range(20))


@pytest.mark.parametrize("in_directory", [False, True])
def test_workers_fill_one_cache(make_loader, tmp_path, log, in_directory):
    cached = Cached(
        range(300), lambda i: log.add(i) or noisy(i), directory=tmp_path if in_directory else None
    )
    with make_loader(cached, same_each_epoch=True, **SHUFFLED) as loader:
        batches = as_bytes(loader)  # Its workers would go on to check hits of the next epoch.
    log.path.write_text("")
    assert as_bytes(make_loader(cached, num_workers=0, **SHUFFLED)) == batches
    assert len(log.lines()) <= 3 * in_directory  # On disk, the first few hits are checked.


def test_preload_builds_a_file_and_reuses_it(make_loader, tmp_path, caplog):
    path = tmp_path / "samples.h5"
    built = tfmpload.preload(range(9), abs, path=path, num_workers=1)
    stamp = path.stat().st_mtime_ns
    reused = tfmpload.preload(range(9), abs, path=path, num_workers=0)
    assert make_loader(reused, batch_size=9, num_workers=1).get_batch().tolist() == built[:]
    assert path.stat().st_mtime_ns == stamp and os.listdir(tmp_path) == [path.name]
    assert not caplog.text
