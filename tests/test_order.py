"""The order of an epoch, without any process."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfmpload.order.permutation import derive_key, permute
from tfmpload.order.plan import Order, Plan, Position
from tfmpload.order.sampler import Shuffled


@pytest.mark.parametrize("length", [1, 2, 3, 100, 4096, 4097, 8192, 8193, 70_001])
def test_a_shuffle_holds_each_index_once(length):
    shuffled = permute(derive_key(length), length, np.arange(length))
    assert np.array_equal(np.sort(shuffled), np.arange(length))


def chi_square_score(counts):
    """How many standard deviations the counts are from being even."""
    counts = np.asarray(counts, float).ravel()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - (len(counts) - 1)) / np.sqrt(2 * (len(counts) - 1))


@pytest.mark.parametrize(("length", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_small_source_is_equally_likely(length, orders):
    seen = Counter(tuple(permute(derive_key(k), length, np.arange(length))) for k in range(6000))
    assert len(seen) == orders
    assert chi_square_score(list(seen.values())) < 4


@pytest.mark.parametrize("length", [4100, 50_000, 10**9])
def test_neighbours_in_a_large_shuffle_are_unrelated(length):
    pairs = [permute(derive_key(key), length, np.arange(200)) for key in range(300)]
    tenths = np.concatenate(pairs).reshape(-1, 2) * 10 // length
    assert chi_square_score(np.bincount(tenths[:, 0] * 10 + tenths[:, 1], minlength=100)) < 4


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_shards_cut_one_global_order_into_equal_numbers_of_steps(length, size, count, drop):
    plans = [
        Plan(Order(length, size, Shuffled(), 7, False, drop, shard, count))
        for shard in range(count)
    ]
    assert len({plan.steps for plan in plans}) == 1
    seen, position = [], Position(0, 0)
    for _ in range(plans[0].steps):
        steps = [plan.step(position) for plan in plans]
        sizes = [len(step.indices) for step in steps]
        assert max(sizes) - min(sizes) <= 1
        seen += [index for step in steps for index in step.indices]
        position = steps[0].following
    kept = length - length % (size * count) if drop else length
    assert seen == plans[0].indices(0, 0, length).tolist()[:kept]
    assert position == ((1, 0) if kept else (0, 0))
