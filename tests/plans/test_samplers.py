"""Balanced, Weighted, Buckets and Blocks decide the order, and keep every rule of a loader."""

import functools
import json
import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored import LENGTH, SAMPLERS
from support import as_bytes, chi_square_score, noisy

import tfmpload
from tfmpload import Balanced, Blocks, Buckets, Pad, Weighted
from tfmpload.plans.sampler import Order
from tfmpload.plans.sized import SizedPlan

each_sampler = pytest.mark.parametrize("name", SAMPLERS)
quick = settings(derandomize=True, deadline=None, max_examples=100)


def batches(sampler, length, size, *, epoch=0, seed=0, shard=(0, 1), drop=False):
    plan = SizedPlan(length, Order(size, sampler, seed, False, drop, *shard))
    starts = (plan.advance(plan.position_at(epoch, 0), step) for step in range(plan.steps))
    return [plan.span(start, 1).indices.tolist() for start in starts]


def order(*arguments, **options):
    return [index for batch in batches(*arguments, **options) for index in batch]


@each_sampler
def test_stream_is_the_same_for_any_workers_and_after_a_resume(make_loader, name):
    make = functools.partial(
        make_loader, range(LENGTH), noisy, batch_size=8, sampler=SAMPLERS[name], seed=1
    )
    alone, parallel, resumed = make(num_workers=0), make(), make(num_workers=0)
    first, second = as_bytes(alone), as_bytes(alone)
    assert first != second
    assert as_bytes(parallel.get_batch() for _ in range(3)) == first[:3]
    resumed.set_status(json.loads(json.dumps(parallel.get_status())))
    assert as_bytes([*resumed, *resumed]) == first[3:] + second


@each_sampler
@pytest.mark.parametrize("drop", [False, True])
def test_shards_cut_the_global_order(name, drop):
    sampler = SAMPLERS[name]
    parts = [batches(sampler, LENGTH, 3, shard=(shard, 3), drop=drop) for shard in range(3)]
    joined = [[*a, *b, *c] for a, b, c in zip(*parts, strict=True)]
    assert joined == batches(sampler, LENGTH, 9, drop=drop)


@each_sampler
def test_status_needs_the_same_sampler_and_batch_size_where_that_matters(make_loader, name):
    make = functools.partial(make_loader, range(LENGTH), seed=1, num_workers=0)
    saver = make(batch_size=8, sampler=SAMPLERS[name])
    saver.get_batch()
    other = {
        "balanced": Balanced([i % 3 for i in range(LENGTH)]),
        "weighted": Weighted([i % 4 / 3 for i in range(LENGTH)], num_samples=71),
        "buckets": Buckets(range(LENGTH)),
        "blocks": Blocks([10, 0, 25, 5, 1, 19], window=3),
    }
    with pytest.raises(tfmpload.StatusError, match="another shuffle or sampler"):
        make(batch_size=8, sampler=other[name]).set_status(saver.get_status())
    smaller = make(batch_size=5, sampler=SAMPLERS[name])
    if name in ("balanced", "buckets"):
        with pytest.raises(tfmpload.StatusError, match="another global batch size"):
            smaller.set_status(saver.get_status())
    else:
        smaller.set_status(saver.get_status())
        assert np.concatenate(list(smaller)).tolist() == saver.data_ids[8:]


def test_balanced_covers_the_large_class_and_cycles_the_small_one():
    epoch = batches(Balanced(["cat"] * 1000 + ["lynx"] * 37), 1037, 16)
    assert {(len(batch), sum(index >= 1000 for index in batch)) for batch in epoch} == {(16, 8)}
    ids = np.concatenate(epoch)
    assert sorted(ids[ids < 1000]) == list(range(1000))
    rounds = ids[ids >= 1000][: 27 * 37].reshape(27, 37)
    assert (np.sort(rounds) == np.arange(1000, 1037)).all()
    assert len(set(map(tuple, rounds))) == 27


@quick
@given(st.lists(st.integers(0, 8), min_size=1, max_size=40), st.integers(1, 11), st.integers(1, 3))
def test_every_balanced_batch_and_shard_is_as_even_as_it_can_be(labels, size, count):
    sampler, classes = Balanced(labels), Counter(labels)
    parts = [batches(sampler, len(labels), size, shard=(shard, count)) for shard in range(count)]
    whole = batches(sampler, len(labels), size * count)
    for batch in (batch for epoch in (whole, *parts) for batch in epoch):
        shares = [sum(labels[index] == label for index in batch) for label in classes]
        assert max(shares) - min(shares) <= 1
    uses = np.bincount(np.concatenate(whole), minlength=len(labels))
    for label in classes:
        own = uses[np.equal(labels, label)]
        assert own.sum() == max(classes.values())
        assert own.max() - own.min() <= 1


def test_classes_that_outnumber_the_rows_meet_each_other():
    epoch = batches(Balanced(np.arange(600) % 6), 600, 2)
    assert len({frozenset(index % 6 for index in batch) for batch in epoch}) == 15


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_small_class_is_equally_likely(size, orders):
    labels = [0] * size + [1] * (size * 3000)
    ids = np.array(order(Balanced(labels), len(labels), 1000))
    seen = Counter(map(tuple, ids[ids < size].reshape(-1, size)))
    assert len(seen) == orders
    assert chi_square_score(list(seen.values())) < 4


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "b"],
        np.array([[7], [2], [7]]),
        [True, False, True],
        [1, "1", 1.0],
        pd.Series(["b", "a", "b"], index=[9, 0, 4], dtype="category"),
    ],
)
def test_labels_may_be_of_any_kind(labels):
    assert order(Balanced(labels), 3, 2) == order(Balanced([0, 1, 0]), 3, 2)


@pytest.mark.parametrize("scale", [1, 1e-320, 4e307])
def test_weighted_draws_in_proportion(scale):
    weights = np.array([0, 1, 4, 0, 2, 3, 0])
    counts = np.bincount(order(Weighted(weights * scale, 50_000), 7, 1000), minlength=7)
    assert counts.sum() == 50_000
    assert (abs(counts - weights * 5000) <= 4 * np.sqrt(weights * 5000)).all()


@quick
@given(st.lists(st.integers(0, 500), min_size=1, max_size=50), st.integers(1, 12))
def test_buckets_and_blocks_hold_each_sample_once(numbers, size):
    assert sorted(order(Buckets(numbers), len(numbers), size)) == list(range(len(numbers)))
    if total := sum(numbers):
        assert sorted(order(Blocks(numbers, size), total, 999)) == list(range(total))


def test_buckets_cut_the_padding_of_long_tailed_lengths_fivefold(make_loader):
    lengths = np.random.default_rng(0).lognormal(4, 1, 3000).astype(int) + 1

    def padding(**options):
        loader = make_loader(
            lengths, np.ones, batch_size=32, collate=Pad(), seed=0, num_workers=0, **options
        )
        return sum(int((batch == 0).sum()) for batch in loader)

    assert 0 < 5 * padding(sampler=Buckets(lengths)) < padding(shuffle=True)


def test_buckets_vary_their_batches_and_what_drop_remainder_costs():
    sampler = Buckets(np.arange(500) + 100.5)
    epochs = [batches(sampler, 500, 16, epoch=epoch, drop=True) for epoch in range(3)]
    assert len({frozenset(batch) for epoch in epochs for batch in epoch}) > 2 * 31
    assert set(np.ravel(epochs)) == set(range(500))
    assert abs(np.corrcoef(np.arange(31), np.mean(epochs[0], axis=1))[0, 1]) < 0.6


def test_blocks_open_each_file_once_for_each_worker(make_loader, tmp_path, log):
    sizes = [20 + shard % 5 * 10 for shard in range(18)]
    for shard, size in enumerate(sizes):
        np.save(tmp_path / f"{shard}.npy", sum(sizes[:shard]) + np.arange(size))

    @functools.lru_cache(maxsize=4)
    def read(shard):
        log.add(f"{os.getpid()} {shard}")
        return np.load(tmp_path / f"{shard}.npy")

    source = [(shard, row) for shard, size in enumerate(sizes) for row in range(size)]
    loader = make_loader(
        source,
        lambda item: -1 if tfmpload.sample_info().epoch else read(item[0])[item[1]],
        batch_size=8,
        sampler=Blocks(sizes, window=4),
        seed=0,
    )
    epoch = list(loader)
    assert sorted(np.concatenate(epoch)) == list(range(len(source)))
    assert len(log.lines()) <= 1.25 * len(set(log.lines())) <= 1.25 * 2 * len(sizes)
    assert np.mean([len({source[index][0] for index in batch}) for batch in epoch]) > 2.5


@pytest.mark.parametrize(
    "sampler",
    [
        Balanced([0] * 20 + [1] * 20),
        Weighted([1] * 20 + [0] * 20, 200),
        Buckets([10] * 20 + [500] * 20),
        Blocks([20, 20]),
    ],
)
def test_a_bad_sample_is_replaced_from_its_own_group(make_loader, sampler):
    def load(index):
        if index % 3 == 1:
            raise OSError("unreadable")
        return index

    options = {"sampler": sampler, "seed": 0, "on_error": "replace", "num_workers": 0}
    loader = make_loader(range(40), load, batch_size=8, **options)
    planned, found = np.array(loader.data_ids), np.concatenate(list(loader))
    assert (found != planned).sum() == (planned % 3 == 1).sum() > 0
    assert np.array_equal(found // 20, planned // 20)


def test_a_sample_of_a_rare_length_still_has_peers():
    assert set(Buckets([*range(20), 9999]).peers(20, 21)) == {16, 17, 18, 19, 20}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Balanced([0, 1]), "2 labels, but the source has 3"),
        (lambda: Balanced([]), "labels is empty"),
        (lambda: Balanced(np.eye(3)), "argmax"),
        (lambda: Balanced([[0], [0, 1], []]), "single values"),
        (lambda: Balanced(pd.Series([[0], [0, 1], []])), "one number or string"),
        (lambda: Balanced(["a", float("nan"), "b"]), r"labels\[1\] is nan"),
        (lambda: Balanced(["a", "b", None]), r"labels\[2\] is None"),
        (lambda: Balanced(pd.array(["a", None, "b"])), r"labels\[1\] is <NA>"),
        (lambda: Balanced("label"), "a list or an array"),
        (lambda: Weighted([1] * 4), "4 weights, but the source has 3"),
        (lambda: Weighted([1, -1, 1]), r"weights\[1\] is -1"),
        (lambda: Weighted([1, 1, np.nan]), r"weights\[2\] is nan"),
        (lambda: Weighted([np.inf, 1, 1]), r"weights\[0\] is inf"),
        (lambda: Weighted([1, "2", 1]), r"weights\[1\] is '2'"),
        (lambda: Weighted([0, 0, 0]), "all 0"),
        (lambda: Weighted({0: 1.0, 1: 9.0}), "a list or an array"),
        (lambda: Weighted([1, 1, 1], 0), "num_samples must be at least 1"),
        (lambda: Buckets([5]), "1 lengths, but the source has 3"),
        (lambda: Buckets(["some", "text", "here"]), "must be a number"),
        (lambda: Blocks([1, 1]), "add up to 2, but the source has 3"),
        (lambda: Blocks([1.5, 1.5]), r"sizes\[0\] is 1.5"),
        (lambda: Blocks([3], window=0), "window must be at least 1"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfmpload.Loader(range(3), batch_size=2, sampler=make())
