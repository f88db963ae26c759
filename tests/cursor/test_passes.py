"""Where the next pass begins, by how the last one has ended."""

import itertools
import json

import numpy as np
import pytest

import tfmpload
from tfmpload import Loader, Mix, Pack, Stream

INLINE = {"batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 0}


def noisy(item):
    return item + tfmpload.rng().random()


def tokens(item):
    return np.full(3, noisy(item))


FINITE = {
    "sized": lambda **more: Loader(range(22), noisy, **INLINE, **more),
    "sampler": lambda **more: Loader(
        range(22), noisy, **{**INLINE, "shuffle": False}, sampler=lambda _: range(22), **more
    ),
    "stream": lambda **more: Loader(Stream([9, 13], range), noisy, **INLINE, **more),
    "mix": lambda **more: Loader(Mix([range(9), range(13)]), noisy, **INLINE, **more),
    "pack": lambda **more: Loader(range(22), tokens, collate=Pack(3), **INLINE, **more),
}
ENDLESS = {
    "stream": lambda **more: Loader(Stream([9, 13], range, endless=True), noisy, **INLINE, **more),
    "mix": lambda **more: Loader(Mix([Stream([9], range), range(13)]), noisy, **INLINE, **more),
}


def read(batches, count=None):
    some = itertools.islice(batches, count)
    return [(each["tokens"] if isinstance(each, dict) else each).tolist() for each in some]


@pytest.fixture(params=FINITE)
def finite(request):
    return FINITE[request.param]


@pytest.fixture(params=ENDLESS)
def endless(request):
    return ENDLESS[request.param]


@pytest.mark.parametrize("steps", [2, 5, 6])
def test_a_pass_that_is_left_is_followed_by_the_next_epoch(finite, steps):
    whole, left = finite(), finite()
    for _ in range(3):
        assert read(left, steps) == read(whole)[:steps]


def test_same_each_epoch_repeats_a_pass_that_is_left(finite):
    loader = finite(same_each_epoch=True)
    assert read(loader, 3) == read(loader, 3) == read(loader)[:3]


def test_a_look_changes_nothing(finite):
    plain, looked_at = finite(), finite()
    for steps in (None, 3, None):
        first = read(looked_at, 1)
        assert read(looked_at, 1) == first
        assert first == (batches := read(looked_at, steps))[:1]
        assert batches == read(plain, steps)


def test_a_status_or_skip_epoch_after_a_break_decides(finite):
    whole, loader = finite(), finite()
    start = read(loader, 2)
    loader.set_status(json.loads(json.dumps(loader.get_status())))
    assert start + read(loader) == read(whole)
    assert read(loader, 2) == read(whole)[:2]
    loader.skip_epoch()
    assert read(loader) == read(whole)


def test_a_pass_inside_a_loop_leaves_that_loop_whole(finite):
    whole, loader, batches = finite(), finite(), []
    for step, batch in enumerate(loader):
        batches += read([batch])
        assert (loader.epoch, loader.batch_idx) == divmod(step + 1, 6)
        read(loader, 1 + step % 2)
    assert batches == read(whole)


def test_an_endless_loader_goes_on_where_it_was_left(endless):
    loader, batches = endless(), []
    for steps in (3, 2, 9):
        read(loader, 1)
        batches += read(loader, steps)
    assert batches == read(endless(), 14)


def test_an_endless_loader_starts_over_with_same_each_epoch(endless):
    loader = endless(same_each_epoch=True)
    assert read(loader, 7) == read(loader, 7)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_params_reach_the_next_batch_of_an_endless_loader(make_loader, num_workers):
    def make():
        stream = Stream([5], range, endless=True)
        load = lambda _: tfmpload.sample_info().params.get("step", 0)  # noqa: E731
        return make_loader(stream, load, batch_size=2, num_workers=num_workers)

    loader = make()
    for step, batch in zip(range(8), loader, strict=False):
        assert batch.tolist() == [step] * 2
        loader.set_params({"step": step + 1})
    resumed = make()
    resumed.set_status(loader.get_status())
    assert resumed.get_batch().tolist() == [8, 8]
