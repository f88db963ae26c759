"""The order of an epoch, without any process."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chi_square_score

from tfmpload.plans.sampler import Order, Shuffled
from tfmpload.plans.sized import SizedPlan
from tfmpload.samples.hashing import derive_key, permute


@pytest.mark.parametrize("length", [1, 2, 3, 100, 4096, 4097, 8192, 8193, 70_001])
def test_a_shuffle_holds_each_index_once(length):
    shuffled = permute(derive_key(length), length, np.arange(length))
    assert np.array_equal(np.sort(shuffled), np.arange(length))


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
        SizedPlan(length, Order(size, Shuffled(), 7, False, drop, shard, count))
        for shard in range(count)
    ]
    assert len({plan.steps for plan in plans}) == 1
    seen, position = [], plans[0].start
    for _ in range(plans[0].steps):
        steps = [plan.span(position, 1) for plan in plans]
        sizes = [len(step.indices) for step in steps]
        assert max(sizes) - min(sizes) <= 1
        seen += [index for step in steps for index in step.indices]
        position = plans[0].advance(position, 1)
    kept = length - length % (size * count) if drop else length
    assert seen == plans[0].indices(0, 0, length).tolist()[:kept]
    assert plans[0].epoch_of(position) == (1 if kept else 0)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.integers(1, 60), st.integers(1, 5), st.integers(1, 3), st.integers(1, 30))
def test_a_span_is_its_batches_one_after_the_other(data, length, size, count, most):
    order = Order(size, Shuffled(), 7, False, False, data.draw(st.integers(0, count - 1)), count)
    plan = SizedPlan(length, order, data.draw(st.sampled_from([None, (1, np.arange(length)[::2])])))
    start = position = plan.position_at(0, data.draw(st.integers(0, length)))
    for passed in range(3 * plan.steps):
        assert plan.advance(start, passed) == position
        assert plan.distance(start, position) in (passed, None if plan.given else passed)
        span = plan.span(position, most)
        singles = [plan.span(plan.advance(position, n), 1) for n in range(span.batches)]
        assert span.indices.tolist() == [index for each in singles for index in each.indices]
        draws = [each.draw_number(row) for each in singles for row in range(each.size)]
        assert list(map(span.draw_number, range(len(draws)))) == draws
        position = plan.advance(position, 1)
        assert span.ends_epoch == (plan.epoch_of(position) > span.epoch)
