"""What macOS, gVisor and some file systems lack is taken away here."""

import collections
import errno
import fcntl
import mmap
import time

import h5py
import numpy as np
import psutil
import pytest
from support import shared_bytes

import tfmpload
from tfmpload.executor import resources
from tfmpload.preloading import places
from tfmpload.system import posix


@pytest.fixture(params=["macOS", "gVisor"])
def no_shared_figure(request, monkeypatch):
    original = psutil.Process.memory_info
    fields = {"shared": 0} if request.param == "gVisor" else {}
    kind = collections.namedtuple("Memory", ["rss", "vms", *fields])
    monkeypatch.setattr(psutil.Process, "memory_info", lambda p: kind(*original(p)[:2], **fields))
    monkeypatch.setattr(resources, "growth_limit", lambda memory, workers: 40 << 20)


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_figure")
def test_slots_are_no_growth_and_a_leak_still_is(make_loader):
    def restarts(load):
        loader = make_loader(range(24), load, batch_size=1, num_workers=1, capacity=1)
        assert len(list(loader)) == 24
        return loader.stats()["restarts"]

    leak = []
    assert not restarts(lambda _: time.sleep(0.02) or np.ones(1 << 20))
    assert restarts(lambda _: time.sleep(0.02) or leak.append(np.ones(1 << 20)) or 0)


@pytest.mark.parametrize("can_punch_holes", [True, False])
def test_freed_memory_goes_back_without_madvise(make_loader, monkeypatch, can_punch_holes):
    monkeypatch.delattr(mmap, "MADV_REMOVE")
    monkeypatch.setattr(resources, "surplus_bytes", lambda: 8 << 20)
    if not can_punch_holes:
        monkeypatch.setattr(posix, "_libc", None)
    before = shared_bytes()
    loader = make_loader(range(50), lambda i: np.full(1 << 19, i), batch_size=1, capacity=2)
    kept = list(loader)
    assert shared_bytes() - before > 150 << 20
    del kept[5:]
    assert [batch.mean() for batch in loader] == list(range(50))
    assert shared_bytes() - before < 70 << 20
    loader.close()
    assert [batch.mean() for batch in kept] == list(range(5))
    kept.clear()
    assert shared_bytes() <= before


def test_preload_reuses_its_file_where_there_are_no_locks(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def without_locks(name, *arguments, locking=None, **options):
        if locking is None and not hasattr(name, "write"):
            refuse()
        return original(name, *arguments, locking=locking, **options)

    original, path = h5py.File, tmp_path / "samples.h5"
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(h5py, "File", without_locks)
    for _ in range(2):
        assert tfmpload.preload([-1, 2], abs, path=path, num_workers=0)[:] == [1, 2]
    assert not caplog.text


def test_a_cache_in_memory_needs_no_proc(make_loader, monkeypatch, log, tmp_path):
    monkeypatch.setattr(places, "_HAS_PROC", False)
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path / "temp"))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    folder.mkdir()
    cached = tfmpload.Cached(range(8), lambda item: log.add(item) or item)
    with tfmpload.Loader(cached, batch_size=8, num_workers=1) as loader:
        assert loader.get_batch().tolist() == list(cached) == log.numbers()
    assert len(list(folder.iterdir())) == 1
