"""What goes wrong in `read` or `load` of a stream is healed, or named, and memory stays flat."""

import itertools
import os
import random
import signal
import time
import tracemalloc

import numpy as np
import pytest
from optional import needs_posix
from support import as_bytes, first_time, shared_bytes, wait_until

import tfmpload
from tfmpload import Stream
from tfmpload.executor import resources

PARTS = ["a.gz", "b.gz", "c.gz"]


def reader(mishap):
    def read(part):
        for number in range(50):
            if (part, number) == ("b.gz", 30):
                mishap()
            yield 100 * PARTS.index(part) + number

    return read


def items_of(batches):
    return [item for batch in batches for item in batch.tolist()]


MISHAPS = {
    "raised ZeroDivisionError": lambda: 1 / 0,
    "kills its worker": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "took longer than timeout": lambda: time.sleep(60),
}
ALL = [*range(50), *range(100, 150), *range(200, 250)]


@pytest.mark.parametrize("words", MISHAPS)
def test_a_fault_in_read_names_the_part_and_the_item_after_the_batches_before_it(
    make_loader, words
):
    stream, got = Stream(PARTS, reader(MISHAPS[words])), []
    loader = make_loader(stream, batch_size=10, timeout=0.5)
    with pytest.raises(tfmpload.SampleError, match=rf"item 30 of part 1 \('b.gz'\) {words}") as e:
        got.extend(loader)
    assert e.value.index == (1, 30) and items_of(got) == ALL[:80]


@pytest.mark.parametrize(
    ("words", "on_error", "shuffle"),
    [("raised ZeroDivisionError", "drop", False), ("kills its worker", "replace", True)],
)
def test_on_error_leaves_out_the_rest_of_that_part(make_loader, words, on_error, shuffle):
    stream = Stream(PARTS, reader(MISHAPS[words]), window=40)
    loader = make_loader(stream, batch_size=10, on_error=on_error, shuffle=shuffle)
    assert sorted(items_of(loader)) == ALL[:80] + ALL[100:]
    assert [error.index for error in loader.errors] == [(1, 30)]


@pytest.mark.parametrize("words", MISHAPS)
def test_a_passing_fault_in_read_changes_nothing(make_loader, tmp_path, words):
    mishap = MISHAPS[words]
    stream = Stream(PARTS, reader(lambda: first_time(tmp_path / "flag") and mishap()))
    assert items_of(make_loader(stream, batch_size=10, retries=1, timeout=0.5)) == ALL


def test_a_resume_after_the_fault_is_mended_gives_each_item_once(make_loader):
    is_broken = [True]
    stream = Stream(PARTS, reader(lambda: is_broken and 1 / 0), window=36)
    for on_error, steps in [("raise", 99), ("drop", 16)]:
        loader = make_loader(stream, batch_size=5, shuffle=True, on_error=on_error, num_workers=0)
        is_broken[:], got = [True], []
        try:
            got.extend(itertools.islice(loader, steps))
        except tfmpload.SampleError:
            assert on_error == "raise"
        is_broken.clear()
        loader.set_status(loader.get_status())
        got = items_of(got) + items_of(loader)
        assert len(got) == len(set(got)) and set(ALL) - set(got) <= {130}


def test_parts_that_all_fail_end_even_an_endless_stream(make_loader):
    stream = Stream(range(1000), lambda part: 1 / 0, endless=True)
    loader = make_loader(stream, batch_size=2, on_error="drop", max_errors=5, num_workers=0)
    with pytest.raises(tfmpload.SampleError, match="more than max_errors=5"):
        loader.get_batch()


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_bad_sample_gets_the_same_stand_in_on_any_workers_and_after_a_resume(
    make_loader, batch_size
):
    def made(num_workers):
        stream = Stream(PARTS, reader(int))
        options = {"on_error": "replace", "num_workers": num_workers, "seed": 0}
        return make_loader(
            stream, lambda n: n + 0 // (n % 50 - 49), batch_size=batch_size, **options
        )

    loader, other = made(0), made(2)
    expected = items_of(loader)
    assert len(expected) == 150 and {49, 149, 249}.isdisjoint(expected)
    assert [error.index for error in loader.errors] == [(0, 49), (1, 49), (2, 49)]
    got = items_of(itertools.islice(other, 49 // batch_size))
    other.set_status(other.get_status())
    assert got + items_of(other) == expected


@pytest.mark.slow
def test_killing_workers_at_random_changes_no_byte(make_loader):
    def read(part):
        for number in range(60 * part):
            time.sleep(0.0005)
            yield np.random.rand(5000 if number % 20 == 0 else 1)

    def made(num_workers):
        stream = Stream(range(7), read, interleave=3, window=90)
        options = {"batch_size": 8, "shuffle": True, "seed": 0, "num_workers": num_workers}
        return make_loader(stream, lambda x: x.sum() + np.random.rand(), **options)

    def pids():
        return [worker["pid"] for worker in loader.stats()["workers"]]

    loader, got, chance = made(3), [], random.Random(0)
    for step, batch in enumerate(loader):
        got.append(batch)
        if step % 18 == 9:
            os.kill(pid := chance.choice(wait_until(pids)), 9)
            wait_until(lambda pid=pid: pid not in pids())
    assert as_bytes(got) == as_bytes(made(0)) and loader.stats()["restarts"] >= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "stream",
    [
        Stream([0], lambda _: map(str, range(10**9))),
        Stream(range(100_000), lambda part: [str(part)]),
    ],
    ids=["one long part", "many parts"],
)
def test_the_parents_memory_is_flat(make_loader, stream):
    loader, held = make_loader(stream, int, batch_size=1000, shuffle=True, capacity=4), []
    tracemalloc.start()
    try:
        for _ in range(2):
            assert all(len(loader.get_batch()) == 1000 for _ in range(45))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 6 << 20  # The items in between took 20 MB.


def read_large(part):
    return (np.full(1 << 19, 100 * part + number) for number in range(100))


@pytest.mark.slow
@needs_posix
def test_items_of_several_mb_stay_in_shared_memory_and_within_the_windows_bound(make_loader):
    loader = make_loader(
        Stream(range(3), read_large, window=12), np.max, batch_size=2, shuffle=True
    )
    got, shared = [], 0
    tracemalloc.start()
    try:
        for step, batch in enumerate(loader):
            got += batch.tolist()
            shared = max(shared, shared_bytes())
            if step == 100:  # Each part's first item has come through a socket.
                tracemalloc.reset_peak()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert sorted(got) == list(range(300)) and 48 << 20 < shared < 800 << 20


def test_a_window_that_would_not_fit_in_memory_is_refused(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 300 << 20)
    loader = make_loader(Stream([0], read_large), np.max, batch_size=2, shuffle=True)
    with pytest.raises(tfmpload.Error, match=r"items of 4.2 MB.*window=12\)"):
        loader.get_batch()


def test_closing_a_loader_closes_its_parts_and_keeps_its_place(make_loader):
    closed = []

    def generate():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    loader = make_loader(generate, batch_size=2, num_workers=0)
    loader.get_batch()
    loader.close()
    assert closed and loader.get_batch().tolist() == [2, 3]
