"""The parent's side of things: Ctrl-C, exits, forks, and nothing left behind."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest
from support import TESTS, shared_bytes, template_processes, wait_until, worker_processes

import tfmpload

_FORK_WARNING = "ignore::DeprecationWarning:__main__"  # Of a fork beside threads.

# It reads until sample 20 hangs a worker, which has a child of its own.
HANGING = """
import os, signal, subprocess, sys, threading
import numpy as np
import tfmpload
from faults import hang_holding_the_gil

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

def load(item):
    if item == 20 and not os.path.exists("healed"):
        _child = subprocess.Popen(["sleep", "600"])
        open("hanging", "w").close()
        hang_holding_the_gil()
    return np.ones(2, np.float32), 1.0

options = dict(batch_size=4, num_workers=2, capacity=2)
if sys.argv[1] == "loader":
    data = tfmpload.Loader(range(40), load, **options)
    def read():
        return len(list(data))
else:
    import keras
    data = tfmpload.make_dataset(range(40), load, **options)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    def read():
        steps = []
        def note(step, logs):
            steps.append(step)
            if step == 5:  # By the time that this fires, the step is waiting inside TensorFlow.
                threading.Timer(0.5, lambda: open("stuck", "w").close()).start()
        callback = keras.callbacks.LambdaCallback(on_train_batch_begin=note)
        model.fit(data.prefetch(2), verbose=0, shuffle=False, callbacks=[callback])
        return len(steps)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a script in a process group of its own, as a terminal would."""
    started = []

    def start(text, *arguments):
        (tmp_path / "script.py").write_text(HANGING + textwrap.dedent(text))
        (tmp_path / "tmp").mkdir()
        paths = os.pathsep.join(map(str, [TESTS.parent, TESTS]))
        process = subprocess.Popen(
            [
                sys.executable,
                "-W",
                "always::ResourceWarning",
                "-W",
                _FORK_WARNING,
                "script.py",
                *arguments,
            ],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": paths, "TMPDIR": str(tmp_path / "tmp")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        wait_until(lambda: (tmp_path / "hanging").exists() or process.poll() is not None, 100)
        assert process.poll() is None, process.communicate()
        return process, psutil.Process(process.pid).children(recursive=True)

    yield start
    for process in started:
        process.kill()
        process.wait()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("way", ["loader", "fit"])
def test_ctrl_c_gets_through_a_hang_and_the_data_works_again(start, tmp_path, way):
    process, _ = start(
        """
        try:
            read()
        except KeyboardInterrupt:
            print("interrupted")
        open("healed", "w").close()
        print(read())
        """,
        way,
    )
    wait_until(lambda: way == "loader" or (tmp_path / "stuck").exists(), 100)
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate()
    assert (output, process.returncode) == ("interrupted\n10\n", 0), errors
    assert "KeyboardInterrupt" not in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "end"),
    [
        ("loader", "exit"),
        ("loader", "raise"),
        ("loader", "SIGKILL"),
        ("loader", "SIGINT"),
        ("loader", "fork, then SIGKILL"),
        ("fit", "exit"),
        ("fit", "SIGKILL"),
    ],
)
def test_nothing_is_left_when_the_parent_ends_while_a_worker_hangs(start, tmp_path, way, end):
    shared_before = set(os.listdir("/dev/shm"))
    process, children = start(
        """
        if sys.argv[2] in ("SIGKILL", "SIGINT"):
            read()
        batches = iter(data if sys.argv[1] == "loader" else data.prefetch(4))
        kept = [next(batches) for _ in range(4)]
        sys.stdin.readline()
        if sys.argv[2] == "raise":
            raise RuntimeError("the end")
        if "fork" in sys.argv[2]:
            os.kill(os.getpid(), 9) if os.fork() else (sys.stdin.readline(), os._exit(0))
        """,
        way,
        end,
    )
    assert len(children) == 4  # The template, two workers and the child of one.
    if end.startswith("SIG"):
        process.send_signal(getattr(signal, end))
    else:
        print(file=process.stdin, flush=True)
    code = process.wait()
    wait_until(lambda: all(map(is_gone, children)), seconds=3)
    _, errors = process.communicate()
    assert code == {"exit": 0, "raise": 1, "SIGINT": -2}.get(end, -9), errors
    if way == "loader":  # TensorFlow logs the error that frees its prefetch thread.
        assert errors.count("Traceback") == (end in ("raise", "SIGINT")), errors
    assert not re.search(r"\wWarning", errors)  # Those of Python, such as ResourceWarning.
    assert not [path for path in (tmp_path / "tmp").iterdir() if "autograph" not in path.name]
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_before if "tfmp" in name]


def test_a_dropped_loader_stops_its_workers_at_once():
    loader = tfmpload.Loader(range(8), batch_size=2, num_workers=2)
    next(iter(loader))
    assert len(worker_processes()) == 2
    started = [*worker_processes(), *template_processes()]
    del loader
    assert not [process for process in started if process.is_running()]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_dropping_datasets_without_close_gives_everything_back(run_script):
    result = run_script("""
        import gc, threading, time
        import numpy as np, psutil, tfmpload

        def one_fold():
            load = lambda item: np.full(10**6, item, np.uint8)
            data = tfmpload.make_dataset(range(16), load, batch_size=4, num_workers=1)
            next(iter(data))

        def holdings():
            me, deadline = psutil.Process(), time.monotonic() + 20
            gc.collect()
            # Another thread may hold the last reference, and be closing the loader just now.
            while time.monotonic() < deadline and ":tfmpload" in open("/proc/self/maps").read():
                time.sleep(0.05)
                gc.collect()
            for thread in threading.enumerate():
                if thread.name == "tfmpload":
                    thread.join(20)
            threads = [t for t in threading.enumerate() if not t.name.startswith("Dummy")]
            mapped = open("/proc/self/maps").read().count("memfd:tfmpload")
            megabytes = me.memory_info().rss >> 20
            print(len(me.children()), len(threads), me.num_fds(), mapped, megabytes)

        one_fold()
        holdings()
        for _ in range(10):
            one_fold()
        holdings()
    """)
    before, after = (list(map(int, line.split())) for line in result.stdout.splitlines())
    assert after[:4] == before[:4]
    assert after[0] == 0
    assert after[4] - before[4] < 40  # One fold's batches are 16 MB and more.


@pytest.mark.slow
def test_memory_goes_back_to_the_system_when_kept_batches_are_dropped(make_loader):
    gc.collect()
    before = shared_bytes()
    loader = make_loader(range(80), lambda i: np.ones(10**7, np.uint8), batch_size=1, capacity=2)
    kept = list(loader)
    assert shared_bytes() - before >= 80 * 10**7
    del kept
    gc.collect()
    assert shared_bytes() - before < 32 * 10**7


@pytest.mark.slow
def test_a_small_dev_shm_is_no_limit(tmp_path):
    shrink = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*shrink, "true"]).returncode:
        pytest.skip("Only root can give a process a /dev/shm of its own.")
    script = """
import shutil, numpy as np, tfmpload
assert shutil.disk_usage("/dev/shm").total == 64 << 20
load = lambda item: np.full(50 << 20, item, np.uint8)
print([int(b[-1, -1]) for b in tfmpload.Loader(range(6), load, batch_size=2, num_workers=2)])
"""
    command = [*shrink, sys.executable, "-c", script]
    result = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert result.stdout == "[1, 3, 5]\n", result.stderr


def test_a_daemonic_parent_has_workers_too(run_script):
    result = run_script("""
        import multiprocessing, tfmpload

        def train():
            print(sum(tfmpload.Loader(range(8), batch_size=4, num_workers=2)).tolist())

        child = multiprocessing.get_context("fork").Process(target=train, daemon=True)
        child.start()
        child.join()
    """)
    assert (result.stdout, result.stderr) == ("[4, 6, 8, 10]\n", "")


def test_a_fork_harms_neither_side(run_script):
    result = run_script("""
        import os, sys, warnings
        import numpy as np, tfmpload

        warnings.simplefilter("ignore", DeprecationWarning)
        load = lambda item: np.full(10**5, item)
        loader = tfmpload.Loader(range(100), load, batch_size=1, num_workers=2, capacity=2)
        kept = loader.get_batch()
        wait, go = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            print("child", kept.max(), loader.get_batch().max(), flush=True)
            sys.exit()
        del kept
        seen = [int(loader.get_batch().max()) for _ in range(40)]
        os.write(go, b"!")
        os.wait()
        seen += [int(loader.get_batch().max()) for _ in range(40)]
        print("parent", seen == list(range(1, 81)))
    """)
    assert (result.stdout, result.stderr) == ("child 0 1\nparent True\n", "")


def test_close_frees_a_reader_on_another_thread(make_loader, log):
    loader = make_loader([0], lambda i: (log.add(i), threading.Event().wait()), batch_size=1)
    closer = threading.Thread(target=lambda: (wait_until(log.lines), loader.close()))
    closer.start()
    with pytest.raises(tfmpload.Error, match="closed"):
        loader.get_batch()
    closer.join()
    assert not worker_processes()


@pytest.mark.slow
def test_collecting_an_abandoned_iterator_while_it_prefetches_is_no_deadlock(run_script):
    result = run_script("""
        import gc, threading, weakref
        import tfmpload

        abandoned, collected = threading.Event(), threading.Event()

        def load(item):
            if item == 2:  # On the thread that the iterator's destructor would wait for.
                abandoned.wait()
                gc.collect()
                collected.set()
            return item

        gc.disable()
        dataset = tfmpload.make_dataset(range(8), load, batch_size=1, num_workers=0)
        cycle = [iter(dataset.prefetch(4))]
        cycle.append(cycle)
        next(cycle[0])
        iterator = weakref.ref(cycle[0])
        del cycle
        abandoned.set()
        print(collected.wait(30), flush=True)
        while iterator() is not None:
            gc.collect()
        print(len(list(dataset)))
    """)
    assert result.stdout == "True\n8\n"


@pytest.mark.slow
def test_closing_busy_workers_with_threads_and_collate_prints_nothing(run_script):
    result = run_script("""
        import numpy as np, tfmpload

        options = {"collate": np.stack, "num_workers": 1, "threads_per_worker": 4}
        for _ in range(3):
            with tfmpload.Loader(range(10**6), np.float32, batch_size=32, **options) as loader:
                for _ in range(200):
                    loader.get_batch()
    """)
    assert result.stderr == ""
