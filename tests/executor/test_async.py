"""An `async def load` has many calls in flight, and keeps every promise of an ordinary one."""

import asyncio
import functools
import os
import random
import signal

import numpy as np
import pytest
from support import as_bytes, first_time, wait_until

import tfmpload


async def noisy(item):
    first = tfmpload.rng().random()
    await asyncio.sleep(item % 5 / 500)

    async def in_own_task():
        return tfmpload.rng().random(), tfmpload.sample_info().index

    return first, *await asyncio.create_task(in_own_task())


@pytest.mark.slow
def test_rng_and_sample_info_are_those_of_an_ordinary_load(make_loader, caplog):
    def ordinary(item):
        return tfmpload.rng().random(), tfmpload.rng().random(), item

    options = {"batch_size": 16, "shuffle": True, "seed": 0}
    expected = as_bytes(make_loader(range(200), ordinary, num_workers=0, **options))
    for load, num_workers in [(noisy, 0), (functools.partial(noisy), 2)]:
        assert (
            as_bytes(make_loader(range(200), load, num_workers=num_workers, **options)) == expected
        )
    assert not caplog.records


@pytest.mark.parametrize(("threads", "calls"), [(1, 64), (5, 5)])
def test_so_many_calls_are_in_flight_on_the_loop_of_setup(make_loader, threads, calls):
    state = {"running": 0}

    def setup():
        state.update(loop=asyncio.get_running_loop(), full=asyncio.Event())

    async def load(item):
        assert asyncio.get_running_loop() is state["loop"]
        state["running"] += 1
        if (running := state["running"]) == calls:
            state["full"].set()
        await state["full"].wait()
        state["running"] -= 1
        return running

    options = {"setup": setup, "num_workers": 1, "threads_per_worker": threads}
    assert (
        np.concatenate(list(make_loader(range(400), load, batch_size=8, **options))).max() == calls
    )


@pytest.mark.slow
def test_retries_timeouts_and_crashes_are_handled_as_for_any_load(make_loader, tmp_path):
    async def load(item):
        await asyncio.sleep(3600 if item == 7 else 0)
        if item == 3 and first_time(tmp_path / "raised"):
            raise SystemExit
        if item == 5 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    options = {"retries": 1, "timeout": 0.5, "on_error": "drop", "num_workers": 1}
    loader = make_loader(range(12), load, batch_size=4, **options)
    assert np.concatenate(list(loader)).tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11]
    assert [(type(each), each.index) for each in loader.errors] == [(tfmpload.SampleTimeout, 7)]


def test_a_file_may_hold_an_async_load_and_setup(make_loader, tmp_path):
    file = tmp_path / "fetching.py"
    file.write_text("async def setup(): global n; n = 10\nasync def load(item): return item + n")
    loader = make_loader([1, 2], f"{file}:load", setup=f"{file}:setup", batch_size=2, num_workers=1)
    assert loader.get_batch().tolist() == [11, 12] and loader.stats()["threads_per_worker"] == 64


def test_it_runs_in_the_caller_under_a_running_loop_and_behind_a_cache(make_loader):
    async def cell():
        return make_loader(tfmpload.Cached([3], noisy), batch_size=1, num_workers=0).get_batch()

    assert asyncio.run(cell())[2].tolist() == [0]


@pytest.mark.slow
def test_the_other_generators_draw_as_in_an_ordinary_load(make_loader, caplog):
    held = np.random.default_rng(0)

    def draw():  # A normal draw leaves the second of a pair behind.
        return [np.random.randn(), random.gauss(0, 1), held.random()]

    def mix(samples):
        return np.array(samples) * np.random.rand()

    async def later():
        await asyncio.sleep(os.urandom(1)[0] / 50_000)
        return draw()

    async def load(item):
        return draw() + await later() + await asyncio.create_task(later()) + draw()

    options = {"batch_size": 8, "seed": 0, "collate": mix}
    ordinary = lambda item: draw() + draw() + draw() + draw()  # noqa: E731
    plain, alone, parallel = (
        np.concatenate(list(make_loader(range(200), each, num_workers=num_workers, **options)))
        for each, num_workers in [(ordinary, 0), (load, 0), (load, 2)]
    )
    assert parallel.tolist() == alone.tolist() and len(np.unique(alone)) == alone.size
    assert np.array_equal(*(each.reshape(-1, 3)[:, :2] for each in (plain, alone)))
    assert not caplog.records


def test_a_draw_on_another_thread_and_a_missing_await_are_told_of(make_loader, caplog):
    async def load(item):
        return await asyncio.to_thread(np.random.rand)

    list(make_loader(range(200), load, batch_size=8, num_workers=1))
    assert wait_until(lambda: "asyncio.to_thread" in caplog.text)
    with pytest.raises(tfmpload.SampleError, match="Define load with async def"):
        make_loader([1], lambda item: load(item), batch_size=1, num_workers=0).get_batch()
