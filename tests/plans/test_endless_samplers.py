"""A sampler whose order has no end, or one too long to store."""

import itertools
import json

import numpy as np
import pytest
from support import as_bytes, noisy, saved

import tfmpload
from tfmpload import Loader, StatusError

WIDE = 50_000  # So many samples in a batch take a test through millions of them.


def reshuffled(epoch):
    while True:
        yield from np.random.permutation(1000).tolist()


def in_batches(epoch):
    while True:
        yield tfmpload.rng().integers(0, 1000, np.random.randint(1, WIDE))


class Stateful:
    """Like mmengine's InfiniteSampler, it can't start over, and its len is that of the source."""

    def __init__(self):
        self.indices = itertools.cycle(range(1000))

    def __iter__(self):
        yield from self.indices

    def __len__(self):
        return 1000


def inline(sampler, load=None, **options):
    options = {"batch_size": WIDE, "seed": 0, "num_workers": 0, **options}
    return Loader(np.arange(1000), load, sampler=sampler, **options)


def take(loader, count):
    return list(itertools.islice(loader, count))


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"shard": (0, 1)}])
def test_one_pass_gives_what_the_sampler_gives_alone(options):
    loader = inline(Stateful(), **options)
    next(iter(loader))  # A look.
    assert np.array_equal(np.concatenate(take(loader, 30)), np.arange(30 * WIDE) % 1000)
    assert (loader.epoch, loader.batch_idx, loader.global_step) == (0, 30, 30)


def test_its_random_draws_go_on_and_leave_the_scripts_alone():
    loader = inline(reshuffled)
    np.random.seed(1)
    rounds = np.concatenate(take(loader, 30)).reshape(-1, 1000)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert (np.sort(rounds) == np.arange(1000)).all() and len(np.unique(rounds, axis=0)) == 1500
    shards = [take(inline(reshuffled, batch_size=WIDE // 2, shard=(n, 2)), 30) for n in range(2)]
    assert np.array_equal(np.hstack(shards).reshape(-1, 1000), rounds)


@pytest.mark.parametrize("sampler", [reshuffled, in_batches, Stateful])
def test_a_small_status_resumes_it(sampler):
    def make(**options):
        return inline(sampler() if sampler is Stateful else sampler, **options)

    loader, batches, statuses = make(), [], []
    for batch in itertools.islice(loader, 60):
        batches.append(batch)
        statuses.append(saved(loader))
    assert max(len(json.dumps(each)) for each in statuses) < 500
    for step in (1, 2, 3, 55):
        (other := make()).set_status(statuses[step - 1])
        assert other.global_step == step and saved(other) == statuses[step - 1]
        assert as_bytes(take(other, 5)) == as_bytes(batches[step : step + 5])
    (other := make(batch_size=7)).set_status(statuses[49])
    assert np.array_equal(other.get_batch()[:7], batches[50][:7])


def test_workers_give_the_same_samples_and_draws_after_a_resume(make_loader):
    options = {"sampler": reshuffled, "batch_size": 4, "seed": 0}
    loader, other = make_loader(np.arange(1000), noisy, **options), inline(load=noisy, **options)
    first = take(loader, 3)
    other.set_status(saved(loader))
    assert as_bytes([loader.batch_at(1).batch]) == as_bytes(first[1:2])
    assert as_bytes([loader.batch_at(3).batch]) == as_bytes([other.get_batch()])


def test_a_resume_is_refused_if_the_sampler_now_gives_another_order():
    loader = inline(reshuffled)
    loader.get_batch()
    for sampler, cause in [(Stateful(), "no longer those"), (lambda _: range(9), "only 9 indices")]:
        with pytest.raises(StatusError, match=cause):
            (other := inline(sampler)).set_status(saved(loader))
        assert other.global_step == 0


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_a_long_order_that_ends_is_one_epoch(drop_remainder):
    length = 23 * WIDE + 3
    loader = inline(lambda _: (n % 1000 for n in range(length)), drop_remainder=drop_remainder)
    found = np.concatenate(list(loader))
    assert np.array_equal(found, np.arange(length - 3 * drop_remainder) % 1000)
    assert (loader.epoch, loader.global_step) == (1, 24 - drop_remainder)


def test_the_next_pass_has_the_next_epochs_order_and_params():
    loader = inline(
        reshuffled, lambda item: item + len(tfmpload.sample_info().params), batch_size=9
    )
    first = take(loader, 2)
    with pytest.raises(tfmpload.Error, match="no end in sight"):
        loader.set_params({"any": 1})
    with pytest.raises(ValueError, match="Pass limit"):
        tfmpload.check(loader)
    assert tfmpload.check(loader, limit=20).samples == 20
    assert not np.array_equal(take(loader, 2), first) and loader.epoch == 1
    loader.skip_epoch()
    loader.set_params({"any": 1})
    assert np.concatenate(take(loader, 112))[:1000].min() == 1 and loader.global_step == 116
