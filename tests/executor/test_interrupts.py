"""Ctrl-C at any point of a read, and children that the user's code forks."""

import itertools
import os
import sys
import threading

import numpy as np
import psutil
import pytest
from optional import needs_posix
from support import wait_until

import tfmpload
from tfmpload.executor import forks

PACKAGE = os.path.dirname(tfmpload.__file__)


def interrupted(function, step):
    """Raises KeyboardInterrupt in `function`, at that one of the points where a signal can.

    Python handles signals as a function begins, and when a built-in one has returned. This gives
    the number of such points that were passed.
    """
    steps = itertools.count()

    def profile(frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(steps)


def on_another_thread(function):
    """As TensorFlow calls it. A lock that the main thread has kept would block this."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(30)
    assert results, "It hangs, or has raised."
    return results[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("collate", [None, np.stack])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_reading_goes_on_after_ctrl_c_at_any_point(make_loader, num_workers, collate):
    def load(item):
        return np.full(3, item)

    options = {"batch_size": 2, "collate": collate, "num_workers": num_workers, "capacity": 6}
    loader = make_loader(range(14), load, **options)
    loader.get_batch()
    for step in itertools.count():
        if num_workers:
            wait_until(lambda: loader.stats()["buffer_fill"] > 0)
        was_reached = interrupted(loader.get_batch, step) > step
        first = 2 * loader.batch_idx
        assert on_another_thread(loader.get_batch).tolist() == [[first] * 3, [first + 1] * 3]
        if not was_reached and step > 150:
            break


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loader_closes_after_ctrl_c_while_it_starts(make_loader):
    def start_and_close(step):
        loader = make_loader(range(8), abs, batch_size=2, num_workers=1)
        points = interrupted(loader.start, step)
        on_another_thread(loader.close)
        assert not [thread for thread in threading.enumerate() if thread.name == "tfmpload"]
        return points

    # Most points lie in the look at the script's modules, which starts nothing.
    points = min(start_and_close(-1) for _ in range(2))
    assert points > 100
    for step in [*range(0, points, points // 4), *range(max(points - 300, 0), points, 19)]:
        start_and_close(step)


@pytest.mark.slow
@pytest.mark.parametrize(("num_workers", "signals"), [(0, 500), (1, 15)])
def test_reading_goes_on_after_real_signals(run_script, num_workers, signals):
    result = run_script(f"""
        import random, signal, numpy as np, tfmpload

        options = dict(batch_size=8, num_workers={num_workers})
        loader = tfmpload.Loader(range(4000), lambda i: np.full(16, i), **options)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        draw = random.Random(0)

        def read_until_the_signal():  # In Python 3.13, a signal can escape a try around a while.
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-3, 3e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                loader.get_batch()
            (lambda: None)()  # A signal that has just come is handled here.

        for _ in range({signals}):
            try:
                read_until_the_signal()
            except KeyboardInterrupt:
                pass
            first = 8 * loader.batch_idx
            assert loader.get_batch()[:, 0].tolist() == list(range(first, first + 8))
        loader.close()
        print("done")
    """)
    assert result.stdout == "done\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("place", ["load", "collate"])
@pytest.mark.parametrize(
    ("ending", "code"), [(lambda: sys.exit(7), 7), (lambda: 1 / 0, 1), (int, 0)]
)
def test_a_child_that_comes_back_out_of_the_users_code_ends_there(
    make_loader, log, num_workers, place, ending, code
):
    def step(value):
        if np.max(value) != 43:
            return value
        if (child := os.fork()) == 0:
            ending()
            return np.negative(value)
        log.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return value

    loader = make_loader(range(80), batch_size=4, num_workers=num_workers, **{place: step})
    assert np.concatenate(list(loader)).tolist() == list(range(80))
    assert log.numbers()[0] == code


def test_a_child_forked_in_a_pools_function_gives_no_result():
    def function(item):
        if (child := os.fork()) == 0:
            return -1
        return item + os.waitpid(child, 0)[1]

    with tfmpload.Pool(function, num_workers=1) as pool:
        assert list(pool.map(range(5))) == list(range(5))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "kill"])
@pytest.mark.parametrize("library", ["multiprocessing", "joblib"])
def test_a_pool_that_load_has_made_leaves_nothing_in_dev_shm(run_script, log, library, ending):
    script = f"""
        import multiprocessing, os, signal, time, tfmpload

        def load(item):
            global pool
            if {library == "joblib"}:
                from joblib.externals.loky import get_reusable_executor as make
                (pool := make(1)).submit(abs, 1).result()
            else:
                (pool := multiprocessing.get_context("spawn").Pool(1)).apply(abs, [1])
            with open({str(log.path)!r}, "a") as file:
                print(os.getpid(), file=file)
            time.sleep(600)

        loader = tfmpload.Loader([0], load, batch_size=1, num_workers=1, capacity=1).start()
        while not os.path.getsize({str(log.path)!r}):
            time.sleep(0.01)
        maps = open(f"/proc/{{loader.stats()['workers'][0]['pid']}}/maps").read().splitlines()
        print(*(line.split()[4] for line in maps if "/dev/shm" in line), flush=True)
        loader.close() if {ending == "close"} else os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run_script(script, returncode=0 if ending == "close" else -9)
    inodes = set(map(int, result.stdout.split()))
    assert inodes
    wait_until(lambda: inodes.isdisjoint(entry.inode() for entry in os.scandir("/dev/shm")), 10)
    assert result.stderr == ""


@pytest.mark.slow
@needs_posix
def test_ctrl_c_twice_or_while_workers_start_leaves_no_worker_and_no_descriptor(run_script):
    script = """
        import gc, random, signal, threading, time, psutil, tfmpload

        def interrupt(seconds):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                loader.get_batch()
            except KeyboardInterrupt:
                pass

        def leftovers():
            loader.close()
            children = len(psutil.Process().children())
            while threading.active_count() > 1:
                time.sleep(0.01)
            gc.collect()
            return children, psutil.Process().num_fds()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        loader = tfmpload.Loader(range(8), lambda _: time.sleep(600), batch_size=4, num_workers=1)
        interrupt(1), interrupt(0.05)
        before, draw = leftovers(), random.Random(0)
        for _ in range(25):
            interrupt(draw.uniform(0.001, 0.03))
            loader.close()
        assert leftovers() == before and before[0] == 0, (before, leftovers())
    """
    assert run_script(script).returncode == 0


def test_a_dropped_loader_does_not_hold_up_the_thread_that_collects_it():
    loader = tfmpload.Loader(range(8), abs, batch_size=4, num_workers=1)
    loader.get_batch()
    worker = psutil.Process(loader.stats()["workers"][0]["pid"])
    with forks.lock:  # As while another loader starts a worker. Stopping one needs it too.
        del loader
        assert any(thread.name == "tfmpload-close" for thread in threading.enumerate())
    wait_until(lambda: not worker.is_running())
