"""Pad makes one batch of samples of different sizes, and says which sizes will change."""

from collections import namedtuple

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmpload
from tfmpload import Buckets, Pad

Pair = namedtuple("Pair", "tokens tags")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def test_arrays_are_padded_at_the_end_and_scalars_stacked():
    samples = [{"x": ([1, 2, 3], ["a"]), "y": 0.5}, {"x": ([4], ["b", "c"]), "y": 1.5}]
    batch = Pad()(samples)
    assert batch["x"][0].tolist() == [[1, 2, 3], [4, 0, 0]]
    assert batch["x"][1].tolist() == [["a", ""], ["b", "c"]]
    assert (batch["y"].tolist(), batch["y"].dtype) == ([0.5, 1.5], np.float32)


@pytest.mark.parametrize(
    "pad", [Pad((0, -100), [4, 1]), Pad({"tags": -100}, {"tokens": 4})], ids=repr
)
def test_arguments_may_be_nested_like_the_sample(pad):
    batch = pad([Pair([1], [5]), Pair([2, 3], [6, 7])])
    assert batch.tokens.tolist() == [[1, 0, 0, 0], [2, 3, 0, 0]]
    assert batch.tags.tolist() == [[5, -100], [6, 7]]


@pytest.mark.parametrize(
    ("shapes", "multiple_of", "padded", "free_axes"),
    [
        ([(5,), (5,)], 8, (8,), (1,)),
        ([(5, 13), (9, 13)], 8, (16, 13), (1,)),
        ([(5, 13)], 8, (8, 13), (1,)),
        ([(5, 9, 3), (5, 9, 3)], 8, (8, 16, 3), (1, 2)),
        ([(2, 5, 6, 3), (9, 5, 6, 3)], 8, (16, 5, 6, 3), (1,)),
        ([(2, 5), (3, 9)], 8, (8, 16), (1, 2)),
        ([(13, 5), (13, 9)], (None, 8), (13, 16), (2,)),
        ([(13, 5)], (None, 8), (13, 8), (2,)),
        ([(0,), (0,)], 8, (0,), (1,)),
    ],
)
def test_only_lengths_are_rounded_up(shapes, multiple_of, padded, free_axes):
    batch = Pad(multiple_of=multiple_of)([ones(*shape, dtype=np.uint8) for shape in shapes])
    assert (batch.shape[1:], batch.free_axes, batch.dtype) == (padded, free_axes, np.uint8)
    assert [row.sum() for row in batch] == [np.prod(shape) for shape in shapes]


@pytest.mark.parametrize("sizes", [[(5, 9)], [(5, 9), (5, 3)]])
def test_a_mask_is_padded_like_its_image(sizes):
    images, masks = Pad((0, 255), 8)([(ones(*s, 3), ones(*s, dtype=np.uint8)) for s in sizes])
    assert images.shape == (*masks.shape, 3) == (len(sizes), 8, 16, 3)
    assert np.array_equal(images[..., 0] == 0, masks == 255)
    _, one_hot = Pad(0, 8)([(ones(*size, 3), ones(*size, 21)) for size in sizes])
    assert one_hot.shape == (*masks.shape, 21)


@pytest.mark.parametrize(
    ("samples", "shape", "dtype"),
    [
        ([[], [1, 2], []], (3, 2), np.int64),
        ([[], ["word"]], (2, 1), object),
        ([[], ones(2, 4, dtype=np.float16)], (2, 2, 4), np.float16),
        ([[], ones(0, dtype=np.int8)], (2, 0), np.int8),
        ([[], []], (2, 0), np.int64),
    ],
)
def test_an_empty_list_takes_the_dtype_of_its_neighbours(samples, shape, dtype):
    batch = Pad()(samples)
    assert (batch.shape, batch.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-1, np.uint8),
        (0.5, np.int32),
        (np.nan, np.int64),
        (2**70, np.int64),
        (2, bool),
        (-1e9, np.float16),
        (1j, np.float32),
        ("<pad>", np.int32),
        (-1, str),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_an_error(value, dtype):
    with pytest.raises(ValueError, match="doesn't fit tokens, of dtype"):
        Pad(value)([{"tokens": ones(2, dtype=dtype)}])


@pytest.mark.parametrize("value", [-np.inf, np.nan, 0.1, -100])
def test_floats_take_any_value_in_their_range(value):
    np.testing.assert_equal(Pad(value)([ones(1), ones(2)])[0, 1], np.float32(value))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pad(None), "a number or a string"),
        (lambda: Pad(multiple_of={"x": 0}), "at least 1"),
        (lambda: Pad((0, 0, 0))([([1], [2])]), "not nested like the sample, with 2 parts"),
        (lambda: Pad({"typo": 1})([{"x": [1]}]), r"with the keys \['x'\]"),
        (lambda: Pad((0, 1))([[1]]), "doesn't fit the sample"),
        (lambda: Pad((0, 1))([[]]), "doesn't fit the sample"),
        (lambda: Pad(multiple_of=(8, 8))([[1]]), "for each axis"),
        (lambda: Pad(multiple_of=8)([ones(13, 5), ones(13, 9)]), r"\(None, 8\)"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": [0.5], "y": ones(2), "z": 1}, "has x dtype float32; the others have int64"),
        ({"x": 3, "y": ones(2), "z": 1}, r"has x of shape \(\); the others have 1 ax"),
        ({"x": [1], "y": ones(3), "z": 1}, "the others have 2 on axis 0"),
        ({"x": [1], "y": ones(2), "z": []}, r"has z of shape \(0,\)"),
        ({"x": None, "y": ones(2), "z": 1}, "has None as x"),
        ({"x": [1]}, "has structure"),
    ],
)
def test_the_sample_that_does_not_fit_is_named(make_loader, odd, message):
    usual = {"x": [1, 2], "y": ones(2), "z": 1}
    options = {"batch_size": 3, "collate": Pad(multiple_of={"y": None}), "num_workers": 0}
    source = [usual] * 3 + [odd, usual, usual]
    with pytest.raises(tfmpload.SampleError, match=message) as caught:
        list(make_loader(source, **options))
    assert caught.value.index == 3
    dropping = make_loader(source, on_error="drop", **options)
    assert [len(batch["x"]) for batch in dropping] == [3, 2]


def test_padded_axes_are_inferred_as_none_even_if_the_first_batch_is_even(make_dataset):
    def load(n):
        return np.ones((n, 13)), np.ones((n, n + 1, 3)), np.ones(10), n

    options = {"collate": Pad(multiple_of=(4, 4, None, 1)), "drop_remainder": True}
    dataset = make_dataset([2, 2, 3, 9], load, batch_size=2, **options)
    shapes = [spec.shape.as_list() for spec in dataset.element_spec]
    assert shapes == [[2, None, 13], [2, None, None, 3], [2, 10], [2]]
    assert [batch[1].shape for batch in dataset] == [(2, 4, 4, 3), (2, 12, 12, 3)]


def test_a_shard_without_rows_gets_an_empty_batch(make_loader):
    loader = make_loader([[1], [2, 3], [4]], batch_size=1, collate=Pad(), shard=(1, 2))
    assert [(type(b), b.shape) for b in loader] == [(np.ndarray, (1, 2)), (np.ndarray, (0, 0))]


def test_buckets_train_without_a_retrace_for_each_shape(make_dataset):
    traced = []

    class Mean(keras.layers.Layer):
        def call(self, values):
            traced.append(values.shape[1])
            return tf.reduce_mean(values, axis=1)

    lengths = np.arange(1, 161)
    dataset = make_dataset(
        lengths, lambda n: ([1] * n, 1.0), batch_size=8, sampler=Buckets(lengths), collate=Pad()
    )
    assert len({tokens.shape[1] for tokens, _ in dataset}) > 10
    model = keras.Sequential([keras.Input((None,)), keras.layers.Embedding(2, 1), Mean()])
    model.compile("sgd", "mse")
    losses = model.fit(dataset, epochs=2, shuffle=False, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert None in traced
    assert len(traced) <= 4


def scene(item):
    """The image is too large for a batch to count as small, and the boxes change its size."""
    side = 90 + item % 3 * (item > 40)
    image = np.full((side, 100, 3), item, np.float32)
    return {"image": image, "boxes": np.full((item * 7 % 11, 4), item, np.float32), "id": item}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_that_are_padded_in_place_keep_nothing_of_earlier_ones(make_loader, num_workers):
    pad = Pad({"boxes": -1})
    loader = make_loader(range(240), scene, batch_size=8, collate=pad, num_workers=num_workers)
    for step, batch in enumerate(loader):
        expected = pad([scene(item) for item in range(8 * step, 8 * step + 8)])
        assert all(np.array_equal(batch[key], expected[key]) for key in expected), step
    assert step == 29
