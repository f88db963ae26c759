"""`exclude` in a loop of the user's own over a dataset, which has read ahead."""

import itertools

import numpy as np
import pytest
import tensorflow as tf


@pytest.mark.parametrize(
    "steps", [lambda d: d, lambda d: d.prefetch(8), lambda d: d.repeat().map(abs).prefetch(8)]
)
def test_it_holds_from_the_next_batch(make_dataset, steps):
    dataset, seen = make_dataset(np.arange(40), batch_size=2, num_workers=None), []
    for number, batch in enumerate(itertools.islice(steps(dataset), 19)):
        seen += batch.numpy().tolist()
        if number == 3:
            dataset.loader.exclude([8, 9, 11])
    assert seen == [n for n in range(40) if n not in (8, 9, 11)]


def test_a_loop_that_cannot_give_batches_back_is_told_so(make_dataset, caplog):
    dataset = make_dataset(np.arange(40), batch_size=2, num_workers=None)
    batches = iter(dataset.take(15))
    seen = [next(batches).numpy().tolist() for _ in range(2)]
    dataset.loader.exclude([0])
    assert not caplog.text
    dataset.loader.exclude([5])
    assert "may still hold the excluded samples" in caplog.text
    seen += [batch.numpy().tolist() for batch in batches]
    assert [dataset.loader.batch_at(step).indices for step in range(15)] == seen


def test_a_signature_with_a_fixed_batch_size_gets_stand_ins(make_dataset):
    signature = tf.TensorSpec([4], tf.int64)
    dataset = make_dataset(range(8), int, batch_size=4, output_signature=signature, num_workers=0)
    dataset.loader.exclude([1])
    first, second = (batch.numpy().tolist() for batch in dataset)
    assert len(first) == 4 and 1 not in first and second == [4, 5, 6, 7]
