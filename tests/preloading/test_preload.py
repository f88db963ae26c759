"""`preload` keeps what `load` returned, in memory or in a file that is whole and its own."""

import io
import operator
import os
import pickle
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from faults import KILLED
from optional import needs_posix
from support import FIXTURES, as_bytes, worker_processes

import tfmpload
from tfmpload.executor import resources
from tfmpload.snapshot.pickling import pack

FORMAT_1 = FIXTURES / "preload-format-1.h5"
FORMAT_2 = FORMAT_1.with_name("preload-format-2.h5")


class Pair(NamedTuple):
    image: np.ndarray
    weight: float


def everything(n):
    """The fixture of format 1 holds `everything(n) for n in range(3)`."""
    return {
        "ragged": np.arange(3 * n, dtype=np.int16).reshape(n, 3).T,
        "pair": Pair(np.full((2, 2), n, ">f4"), 0.1),
        "text": ("é\0\udc80" * n, b"\0\xff\0" * n, Path("a/b"), np.array(["ab", "c"])),
        "python": [None, True, 2**70, float("inf"), 1j, [1, 2.0], (), {(1, 2): {}}],
        "numpy": (np.float64(n), np.bool_(n), np.array(n), np.array(["2020-01-01"], "M8[D]")),
        7: (np.array(["a", b"b"], object), np.ones(2, [("x", "u1"), ("y", "f4", (2,))])),
    }


def write_inputs():
    """The fixture of format 2 is made from these files."""
    for number in range(4):
        Path(f"{number}.bin").write_bytes(bytes([number]))
        os.utime(f"{number}.bin", (1e9, 1e9))
    return [Path(f"{number}.bin") for number in range(4)]


def exactly(value):
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype == object else value.tobytes()
        return value.dtype, value.shape, data
    if isinstance(value, (dict, list, tuple)):
        return type(value), list(map(exactly, value.items() if type(value) is dict else value))
    return type(value), value


@pytest.fixture(params=["memory", "file"])
def path(request, tmp_path):
    return tmp_path / "new folder" / "samples.h5" if request.param == "file" else None


@pytest.fixture
def target(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache" / "samples.h5"


def preload_here(*arguments, **options):
    return tfmpload.preload(*arguments, num_workers=0, **options)


@pytest.mark.slow
def test_items_are_what_load_returned(path):
    before = worker_processes()
    samples = tfmpload.preload(range(5), everything, path=path, num_workers=2)
    assert exactly(list(samples)) == exactly([everything(n) for n in range(5)])
    assert exactly(samples[-2:]) == exactly([samples[np.int8(3)], samples[-1]])
    assert set(worker_processes()) <= set(before)


def test_a_file_of_format_1_is_still_read(target, monkeypatch):
    shutil.copy(FORMAT_1, target)
    monkeypatch.setattr("tfmpload.preloading.preload.released_fingerprint", lambda *_: "fixture")
    samples = preload_here(range(3), everything, path=target)
    assert exactly(list(samples)) == exactly([everything(n) for n in range(3)])
    assert target.read_bytes() == FORMAT_1.read_bytes()


@needs_posix
def test_a_file_of_format_2_is_reused_until_one_of_its_inputs_changes(target, monkeypatch, caplog):
    monkeypatch.chdir(target.parent)
    names, read = write_inputs(), operator.methodcaller("read_bytes")
    shutil.copy(FORMAT_2, target)
    assert b"".join(preload_here(names, read, path=target)) == b"\0\1\2\3"
    assert target.read_bytes() == FORMAT_2.read_bytes() and not caplog.text
    names[2].write_bytes(b"\7")
    assert b"".join(preload_here(names, read, path=target)) == b"\0\1\7\3"


def test_array_likes_become_arrays():
    image = pytest.importorskip("PIL.Image").new("L", (3, 2), 9)
    half = np.ones(3, pytest.importorskip("ml_dtypes").bfloat16)
    (sample,) = preload_here([0], lambda _: (image, half))
    assert exactly(sample) == exactly((np.array(image), half))


@pytest.mark.slow
def test_a_loader_gives_the_same_batches_as_on_the_source(make_loader, path):
    class Local(NamedTuple):
        name: str
        tokens: list

    def load(item):
        row, label = item
        return {"row": row * 2, "more": Local(f"#{label}", [1, 2]), "weight": 0.1, "raw": b"\0"}

    source = (np.arange(60, dtype=np.uint8).reshape(20, 3), list(range(20)))
    samples = tfmpload.preload(source, load, path=path, num_workers=1)
    options = {"batch_size": 6, "shuffle": True, "seed": 1}
    batches = list(make_loader(samples, **options))
    assert as_bytes(batches) == as_bytes(make_loader(source, load, num_workers=0, **options))
    assert batches[0]["more"]._fields == Local._fields


def test_draws_are_the_same_for_any_workers_and_leave_the_callers_alone():
    def load(_):
        return np.random.rand(), tfmpload.rng().random()

    state = pickle.dumps(np.random.get_state())
    samples = list(preload_here(range(6), load))
    assert samples == list(tfmpload.preload(range(6), load, num_workers=2))
    assert len(set(samples)) == 6
    assert pickle.dumps(np.random.get_state()) == state


def test_changes_in_place_reach_neither_the_source_nor_the_store(path):
    rows = np.zeros((2, 4))
    samples = preload_here(rows, lambda row: np.add(row, 1, out=row), path=path)
    samples[0][:] = 5
    assert (rows == 0).all()
    assert samples[0].tolist() == [1] * 4


def test_workers_get_no_copy_of_their_own(path):
    payload = pack(preload_here(range(2000), lambda n: (str(n), np.zeros(n)), path=path), "source")
    assert len(payload.parts[0]) < 2000
    assert exactly(payload.open()[1999]) == exactly(("1999", np.zeros(1999)))


def test_a_file_is_written_without_holding_the_samples(target):
    preload_here([1], abs, path=target)  # The imports are not what is measured.
    tracemalloc.start()
    try:
        samples = preload_here(range(60), lambda n: np.full(10**6, n, np.uint8), path=target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15e6
    assert [set(sample[::1000]) for sample in samples] == [{n} for n in range(60)]


def test_too_much_for_memory_names_the_way_out(monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 10_000)
    with pytest.raises(tfmpload.Error, match="Pass path="):
        preload_here(range(10), lambda n: np.zeros(1000))


def test_a_file_is_reused_until_it_is_stale(target, log, caplog):
    def run(items, factor):
        return list(preload_here(items, lambda n: log.add(n) or n * factor, path=target))

    assert run(range(99), 10) == run(range(99), 10) == list(range(0, 990, 10))
    assert len(log.numbers()) < 110 and not caplog.messages  # A few are checked.
    assert run([1, 3], 10) == [10, 30]
    assert run([1, 3], 20) == [20, 60]
    assert ["another source or another load" in line for line in caplog.messages] == [True] * 2
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("reason", ["can't be read", "has format 99"])
def test_a_damaged_file_or_another_format_is_rebuilt(target, caplog, reason):
    preload_here([-1], abs, path=target)
    if reason == "can't be read":
        os.truncate(target, target.stat().st_size // 2)
    else:
        with pytest.importorskip("h5py").File(target, "r+") as file:
            file.attrs["format"] = 99
    assert list(preload_here([-1], abs, path=target)) == [1]
    assert reason in caplog.text


@pytest.mark.parametrize("kind", ["hdf5", "text", "empty", "meanwhile"])
def test_a_file_of_someone_else_is_never_overwritten(target, kind):
    content = io.BytesIO(b"" if kind in ("hdf5", "empty") else b"precious")
    if kind == "hdf5":
        with pytest.importorskip("h5py").File(content, "w") as file:
            file.attrs["format"] = 1
    if kind != "meanwhile":
        target.write_bytes(content.getvalue())
    with pytest.raises(ValueError, match="was not written by preload"):
        preload_here([1], lambda n: target.exists() or target.write_text("precious"), path=target)
    assert target.read_bytes() == content.getvalue()
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize(
    ("load", "message"),
    [(lambda name: 1 / (name != "b"), "ZeroDivision"), (lambda n: n != "b" or object(), "object")],
)
def test_a_bad_sample_is_named_and_the_old_file_stays(target, load, message):
    preload_here([1], abs, path=target)
    old = target.read_bytes()
    with pytest.raises(tfmpload.SampleError, match=rf"sample 1 \('b'\) .*{message}"):
        tfmpload.preload(["a", "b"], load, path=target, num_workers=1)
    assert target.read_bytes() == old
    assert os.listdir(target.parent) == [target.name]


def test_a_killed_run_leaves_no_file_and_the_next_one_tidies_up(run_script, target):
    script = """
        import os, sys, tfmpload
        load = lambda n: bytes(10**6) if n < 5 else os.kill(os.getpid(), 9)
        tfmpload.preload(range(9), load, path=sys.argv[1], num_workers=0)
    """
    run_script(script, target, returncode=KILLED)
    assert [file.suffix for file in target.parent.iterdir()] == [".tfmpload-draft"]
    preload_here([1], abs, path=target)
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.slow
def test_two_processes_at_once_both_succeed(run_script, tmp_path, target):
    script = tmp_path / "both.py"
    script.write_text(
        "import glob, os, sys, time, tfmpload\n"
        "def load(n):\n"
        "    if n == 3:\n"
        "        open(f'{os.getpid()}.here', 'w').close()\n"
        "        while len(glob.glob('*.here')) < 2: time.sleep(0.01)\n"
        "    return os.urandom(10**6)\n"
        "samples = tfmpload.preload(range(5), load, path=sys.argv[1], num_workers=0)\n"
        "print(next(iter(tfmpload.Loader(samples, sum, batch_size=5, num_workers=1))))\n"
    )
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: run_script(script, target).stdout, range(2))
    assert first == second != ""
    assert os.listdir(target.parent) == [target.name]


@needs_posix
def test_workers_refuse_a_file_that_has_been_replaced(make_loader, target):
    samples = preload_here([-1], abs, path=target)
    preload_here([-2], abs, path=target)
    assert samples[0] == 1
    with pytest.raises(tfmpload.SampleError, match="has been replaced"):
        list(make_loader(samples, batch_size=1, num_workers=1))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    stream.isatty = lambda: is_terminal
    preload_here(range(4), abs)
    assert "4/4" in stream.getvalue() if is_terminal else not stream.getvalue()


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="load must be"):
        tfmpload.preload([1], None)
    with pytest.raises(TypeError, match="path must be"):
        tfmpload.preload([1], abs, path=True)
    with pytest.raises(ValueError, match="not written by preload"):
        tfmpload.preload([1], abs, path=tmp_path)
    with pytest.raises(ValueError, match="source is empty"):
        tfmpload.preload([], abs)
