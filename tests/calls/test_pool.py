"""`Pool` runs any function on real workers."""

import gc
import itertools
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from optional import needs_posix
from support import first_time, wait_until, worker_processes

import tfmpload
from tfmpload import SampleError
from tfmpload.executor.processes.channel import Channel

anywhere = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def make_pool():
    with ExitStack() as stack:

        def make(function, num_workers=2, **options):
            return stack.enter_context(tfmpload.Pool(function, num_workers=num_workers, **options))

        yield make


def same(item):
    return item


def hang():
    threading.Event().wait()


class Unreadable:
    """It can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("no number",)


@anywhere
def test_results_come_in_order_and_unchanged(make_pool, workers):
    values = [None, 0.1, 2**70, "é" * 9000, b"\0" * 99999, {1}, [1, (2,)], range(3), np.float16(1)]
    pool = make_pool(same, workers)
    results = list(pool.map(values))
    assert results == values
    assert list(map(type, results)) == list(map(type, values))
    assert list(pool.map(range(3000))) == list(range(3000))
    assert list(pool.map([])) == []
    assert isinstance(next(pool.map([SampleError("only a value")])), SampleError)


def test_a_slow_item_does_not_lose_its_place(make_pool, log):
    def first_is_last(item):
        log.add(item)
        return wait_until(lambda: item or len(log.lines()) == 4) and item

    assert list(make_pool(first_is_last).map(range(4))) == [0, 1, 2, 3]


def test_large_arrays_pass_the_socket_by_and_are_the_consumers_to_keep(make_pool, monkeypatch):
    sizes, flush, receive = [], Channel.flush, Channel.receive

    def flush_and_measure(channel):
        sizes.extend(map(len, channel.unsent))
        flush(channel)

    def receive_and_measure(channel):
        frames = receive(channel)
        sizes.extend(len(pickle.dumps(frame)) for frame in frames or ())
        return frames

    monkeypatch.setattr(Channel, "flush", flush_and_measure)
    monkeypatch.setattr(Channel, "receive", receive_and_measure)

    def refilled():
        array = np.empty((512, 512), np.int32)
        for number in range(30):
            array[:] = number
            yield array.T if number % 2 else array

    with make_pool(lambda array: {"sum": np.add(array, 1, out=array)}, capacity=3) as pool:
        kept = [result["sum"] for result in pool.map(refilled())]
    assert [np.unique(array).tolist() for array in kept] == [[n + 1] for n in range(30)]
    assert all(array.flags.writeable for array in kept)
    assert 0 < max(sizes) < 10_000


def test_items_are_read_lazily_and_work_starts_before_the_first_read(make_pool, log):
    items = itertools.count()
    results = make_pool(lambda item: log.add(item) or item, capacity=5).map(items)
    wait_until(lambda: len(log.lines()) == 5)
    assert list(itertools.islice(results, 20)) == list(range(20))
    assert next(items) == 25


def test_default_capacity_is_bounded_too(make_pool):
    items = itertools.count()
    assert sum(itertools.islice(make_pool(same, None).map(items), 2000)) == 1999 * 1000
    assert next(items) < 3000


@anywhere
def test_an_error_in_the_items_comes_after_the_results_before_it(make_pool, workers):
    results = make_pool(same, workers).map(6 // n for n in (1, 2, 0))
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@anywhere
@pytest.mark.parametrize("kind", [StopIteration, SystemExit])
def test_a_failed_item_is_raised_or_returned_in_its_place(make_pool, workers, kind):
    def picky(item):
        if item == "b":
            raise kind("no b")
        return item

    pool = make_pool(picky, workers)
    results = pool.map(["a", "b", "c"])
    assert next(results) == "a"
    with pytest.raises(SampleError, match=r"item 1 \('b'\) raised \w+: no b"):
        next(results)
    first, error, last = pool.map(["a", "b", "c"], on_error="return")
    assert (first, error.index, error.item, last) == ("a", 1, "b", "c")
    assert "in picky" in error.traceback


def test_what_cannot_travel_fails_only_its_own_item(make_pool):
    def function(item):
        return {"lock": threading.Lock, "unreadable": Unreadable, "pid": os.getpid}[item]()

    items = ["pid", threading.Lock(), Unreadable(), "lock", "unreadable", "pid"]
    before, *errors, after = make_pool(function, 1).map(items, on_error="return")
    assert before == after
    assert [error.index for error in errors] == [1, 2, 3, 4]
    reasons = ["can't be pickled", "can't be unpickled in a worker"]
    reasons += ["result that can't be pickled", "result that can't be unpickled"]
    assert all(reason in str(error) for reason, error in zip(reasons, errors, strict=True))


def test_a_killed_worker_changes_no_result(make_pool, tmp_path):
    def dies_once(array):
        array += 1
        if array[0] == 4 and first_time(tmp_path / "died"):
            os.kill(os.getpid(), 9)
        return array.sum()

    items = (np.full(10_000, n) for n in range(8))
    assert list(make_pool(dies_once).map(items)) == [10_000 * n for n in range(1, 9)]
    assert (tmp_path / "died").exists()


def test_an_item_that_always_crashes_is_named(make_pool):
    pool = make_pool(lambda item: item or os._exit(3))
    one, error, two = pool.map([1, 0, 2], on_error="return")
    assert (one, error.index, two) == (1, 1, 2)
    assert "exit code 3" in str(error)


@pytest.mark.slow
def test_an_item_that_hangs_times_out(make_pool):
    error, one = make_pool(lambda item: item or hang(), timeout=1).map([0, 1], on_error="return")
    assert isinstance(error, tfmpload.SampleTimeout)
    assert one == 1


@anywhere
def test_a_new_map_cancels_the_pending_one(make_pool, workers):
    pool = make_pool(same, workers)
    finished = pool.map([7])
    assert list(finished) == [7]
    old = pool.map(itertools.count())
    assert next(old) == 0
    new = pool.map(["x", "y"])
    with pytest.raises(tfmpload.Error, match="cancelled by a later one, after 1 results"):
        next(old)
    assert list(new) == ["x", "y"]
    pool.map(itertools.count())
    assert list(pool.map(["z"])) == ["z"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["map", "close"])
def test_another_thread_can_end_a_map_that_hangs(make_pool, log, ending):
    pool = make_pool(lambda item: item or log.add("hanging") or hang(), 1)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(list, pool.map([0]))
        wait_until(log.lines)
        if ending == "close":
            pool.close()
        assert list(pool.map([1, 2])) == [1, 2]
        assert "cancelled" in str(waiting.exception())


def test_draws_depend_on_numpys_seed_and_not_on_the_workers(make_pool):
    def draws(workers):
        np.random.seed(0)
        pool = make_pool(lambda _: (np.random.rand(), tfmpload.rng().random()), workers)
        return [*pool.map(range(5)), *pool.map(range(5))]

    assert draws(2) == (inline := draws(0))
    assert len(set(itertools.chain(*inline))) == 20


def test_no_workers_means_the_caller(make_pool):
    lock = threading.Lock()
    assert list(make_pool(lambda item: (item, os.getpid()), 0).map([lock])) == [(lock, os.getpid())]


def test_setup_runs_once_and_the_function_may_be_in_a_file(make_pool, tmp_path, log):
    (tmp_path / "pool_job.py").write_text("def double(item):\n    return 2 * item\n")
    pool = make_pool(f"{tmp_path}/pool_job.py:double", 1, setup=lambda: log.add("set up"))
    assert [*pool.map([1, 2]), *pool.map([3])] == [2, 4, 6]
    assert log.lines() == ["set up"]
    with pytest.raises(tfmpload.WorkerError, match="ZeroDivisionError"):
        list(make_pool(same, setup=lambda: 1 / 0).map([1]))


@pytest.mark.parametrize("ending", ["finished", "abandoned", "failed"])
@needs_posix
def test_a_dropped_pool_leaves_nothing_behind(ending):
    gc.collect()
    process = psutil.Process()
    before = set(worker_processes()), process.num_fds(), threading.active_count()
    items = [np.ones(10_000), None if ending == "failed" else np.ones(10_000)]
    results = tfmpload.Pool(np.negative, num_workers=1).map(items)
    assert next(results)[0] == -1
    if ending == "finished":
        assert len(list(results)) == 1
    elif ending == "failed":
        with pytest.raises(SampleError):
            next(results)
    del results
    assert (set(worker_processes()), process.num_fds(), threading.active_count()) == before


def test_a_scripts_classes_travel_both_ways_and_stay_its_own(run_script):
    script = """
        import dataclasses, tfmpload

        SCALE = 1

        @dataclasses.dataclass
        class Box:
            side: int

            def area(self):
                return SCALE * self.side**2

        pool = tfmpload.Pool(lambda box: Box(box.area()), num_workers=1)
        boxes = list(pool.map([Box(2), Box(3)]))
        SCALE = 10
        print(boxes == [Box(4), Box(9)], boxes[0].area())
        pending = pool.map(Box(n) for n in range(10**9))
    """
    result = run_script(script)
    assert (result.stdout, result.stderr) == ("True 160\n", "")


def test_wrong_arguments_are_refused_at_once(make_pool):
    with pytest.raises(TypeError, match="function must be"):
        tfmpload.Pool(None)
    with pytest.raises(ValueError, match="capacity"):
        tfmpload.Pool(same, capacity=0)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="function can't be sent"):
        tfmpload.Pool(lambda item: lock).map([1])
    pool = make_pool(same, 0)
    pending = pool.map([1])
    with pytest.raises(ValueError, match="'raise', 'return'"):
        pool.map([1], on_error="drop")
    for items in (3, "photo.jpg"):
        with pytest.raises(TypeError):
            pool.map(items)
    assert list(pending) == [1]
