"""How the user's code and data reach the workers."""

import gc
import importlib.machinery
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import private_megabytes, worker_processes

import tfmpload


@pytest.mark.slow
def test_script_without_a_main_guard_shares_globals_between_setup_and_load(run_script):
    result = run_script("""
        import sys
        import tfmpload

        print("top level")
        table = None

        def setup():
            global table
            table = {i: i * i for i in range(6)}

        loader = tfmpload.Loader(range(6), lambda i: table[i], batch_size=6, setup=setup)
        print(loader.get_batch().tolist(), table, "tensorflow" in sys.modules)
    """)
    assert result.stdout == "top level\n[0, 1, 4, 9, 16, 25] None False\n"
    assert result.stderr == ""


@pytest.mark.parametrize("num_workers", [0, 2])
def test_setup_runs_once_in_each_worker_before_its_first_sample(make_loader, log, num_workers):
    def load(item):
        return log.numbers().count(os.getpid())

    loader = make_loader(
        range(40), load, batch_size=4, setup=lambda: log.add(os.getpid()), num_workers=num_workers
    )
    assert set(np.concatenate([*loader, *loader])) == {1}


def test_load_in_a_file_is_imported_only_in_the_workers(make_loader, tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 3")
    (tmp_path / "my_job.py").write_text("from neighbour import *\ndef load(i): return i * FACTOR")
    loader = make_loader(range(3), f"{tmp_path}/my_job.py:load", batch_size=3)
    assert loader.get_batch().tolist() == [0, 3, 6]
    assert "my_job" not in sys.modules
    with pytest.raises(tfmpload.WorkerError, match="defines no function 'lod'"):
        make_loader(range(3), f"{tmp_path}/my_job.py:lod", batch_size=3).get_batch()


def test_workers_get_the_search_path_and_working_directory(make_loader, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/late_module.py").write_text("def read(name): return open(name).read()")
    (tmp_path / "item.txt").write_text("found")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    import late_module

    assert make_loader(["item.txt"], late_module.read, batch_size=1).get_batch()[0] == "found"


def test_workers_hide_gpus_and_cap_threads_unless_the_user_set_them(make_loader, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    names = ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS"]
    assert make_loader(names, os.getenv, batch_size=3).get_batch().tolist() == ["", "3", "1"]


def test_workers_leave_glibcs_way_of_copying_alone(make_loader, monkeypatch):
    """With its streaming threshold lowered, `image.copy()` in `load` takes seven times as long."""
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    assert make_loader(["GLIBC_TUNABLES"], os.getenv, batch_size=1).get_batch().tolist() == [""]


def test_a_finished_task_leaves_no_cycle_for_the_collector(make_loader):
    def load(item):
        gc.disable()
        return gc.collect() if item % 500 == 499 else 0

    unreachable = np.concatenate(list(make_loader(range(2000), load, batch_size=4, num_workers=1)))
    assert unreachable[999::500].tolist() == [0, 0, 0]


def test_workers_leave_pythons_loader_of_modules_alone(make_loader):
    def load(name):
        return getattr(importlib.machinery.SourceFileLoader, name).__code__.co_filename

    names = ["get_code", "get_data", "exec_module", "source_to_code"]
    assert make_loader(names, load, batch_size=4).get_batch().tolist() == list(map(load, names))


def test_workers_give_way_to_the_trainer(make_loader):
    assert make_loader([0], os.nice, batch_size=1).get_batch()[0] == min(os.nice(0) + 5, 19)


def test_workers_agree_on_the_hash_of_a_string(make_loader):
    first, second = (make_loader(["word"], hash, batch_size=1).get_batch() for _ in "ab")
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("place", ["source", "closure", "strided", "memmap"])
def test_a_large_array_is_held_once_for_all_workers(make_loader, tmp_path, place):
    array = np.arange(25_000_000).reshape(5000, 5000)
    if place == "memmap":
        np.save(tmp_path / "array.npy", array)
        array = np.load(tmp_path / "array.npy", mmap_mode="r")[::-1, 1:]
    elif place == "strided":
        array = array[:, ::2]
    if place == "closure":
        loader = make_loader(range(5000), lambda i: array[i].sum(), batch_size=500)
    else:
        loader = make_loader(array, np.sum, batch_size=500)
    assert np.array_equal(np.concatenate(list(loader)), array.sum(axis=1))
    assert max(map(private_megabytes, worker_processes())) < 60


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windows", "reversed", "broadcast", "memmap"])
def test_a_view_that_overlaps_itself_is_shared_as_its_base(make_loader, tmp_path, kind):
    series = np.arange(400_000, dtype=np.float32).reshape(-1, 4)
    if kind == "memmap":
        np.save(tmp_path / "series.npy", series)
        series = np.load(tmp_path / "series.npy", mmap_mode="r+")
    view = np.lib.stride_tricks.sliding_window_view(series[5:], 256, axis=0)
    if kind == "reversed":
        view = view[::-3, 1:, ::-1]
    elif kind == "broadcast":
        view = np.broadcast_to(series[:, None], (len(series), 256, 4))
    rows = [0, 1, 777, len(view) - 1]
    tracemalloc.start()
    try:
        loader = make_loader(rows, lambda row: view[row], batch_size=4, num_workers=1)
        for _ in range(2):
            assert np.array_equal(np.concatenate(list(loader)), view[rows])
            series += 1
        assert tracemalloc.get_traced_memory()[1] < view.nbytes / 5
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "item",
    [
        lambda i: f"/data/é\udcff/{i}.jpg",
        lambda i: Path(f"/data/{i}.jpg"),
        lambda i: (f"{i}.jpg", i),
        lambda i: {"path": Path(f"{i}.jpg"), "label": None},
    ],
)
def test_items_of_a_long_list_arrive_as_they_are(make_loader, item):
    items = [item(i) for i in range(10_001)]
    assert np.concatenate(list(make_loader(items, repr, batch_size=999))).tolist() == list(
        map(repr, items)
    )


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("del os.killpg, os.register_at_fork, select.poll, signal.SIGUSR2", "process groups"),
        ("sys.frozen = True", "a Python interpreter"),
        (
            "from tfmpload.system import posix; posix._memfd_create = None; "
            "tempfile.tempdir = '/no/such/folder'",
            "shared memory",
        ),
    ],
)
def test_a_system_that_cant_have_workers_says_so_and_works_without(run_script, lack, words):
    result = run_script(f"""
        import concurrent.futures.thread, os, select, signal, subprocess, sys, tempfile
        import psutil
        {lack}
        import tfmpload

        try:
            tfmpload.Loader(range(2), batch_size=2, num_workers=1).get_batch()
        except tfmpload.WorkerError as error:
            print(error)
        print(tfmpload.Loader(range(2), batch_size=2, num_workers=0).get_batch())
    """)
    assert words in result.stdout
    assert result.stdout.endswith("num_workers=0 to load in this process.\n[0 1]\n")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_slots_stay_off_the_disk_where_python_has_no_memfd_create(run_script):
    result = run_script("""
        import os, pathlib
        vars(os).pop("memfd_create", None)  # As in conda's builds.
        import tfmpload

        loader = tfmpload.Loader(range(40), batch_size=2, num_workers=1)
        list(loader)
        print(pathlib.Path("/proc/self/maps").read_text())
    """)
    assert "memfd:tfmpload-slots" in result.stdout


@pytest.mark.parametrize("memfd_create", [None, lambda *_: -1], ids=["missing", "refused"])
def test_temporary_files_stand_in_for_memfd(make_loader, monkeypatch, memfd_create):
    monkeypatch.setattr("tfmpload.system.posix._memfd_create", memfd_create)
    batches = list(make_loader(range(40), lambda i: np.full(10**4, i), batch_size=4))
    assert np.concatenate(batches)[:, -1].tolist() == list(range(40))


def test_a_named_tuple_from_a_file_needs_no_import_in_the_parent(make_loader, tmp_path):
    text = "import typing\nclass Row(typing.NamedTuple):\n x: int\ndef load(i): return Row(i)"
    (tmp_path / "my_rows.py").write_text(text)
    batches = list(make_loader(range(40), f"{tmp_path}/my_rows.py:load", batch_size=4))
    assert np.concatenate([batch.x for batch in batches]).tolist() == list(range(40))
    assert "my_rows" not in sys.modules
