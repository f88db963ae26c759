"""Ragged and sparse samples, dataclasses, and values whose form follows the first batch."""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from models import At, Crash
from support import as_bytes, saved, scene

import tfmpload
from tfmpload import Pad, Ragged

MATRIX = scipy.sparse.random(23, 40, 0.05, "csr", np.float32, 0)

both_ways = pytest.mark.parametrize("num_workers", [0, 2])


@both_ways
def test_ragged_gives_values_and_row_splits_and_stacks_the_rest(make_loader, num_workers):
    loader = make_loader(range(400), scene, batch_size=3, collate=Ragged(), num_workers=num_workers)
    for items, batch in zip(np.array_split(range(400), range(3, 400, 3)), loader, strict=True):
        values, row_splits = batch["boxes"]
        assert values is batch["boxes"].values and type(values) is np.ndarray
        assert as_bytes(np.split(values, row_splits[1:-1])) == as_bytes(
            scene(i).boxes for i in items
        )
        assert batch["image"].shape == (len(items), 5, 6, 3) and batch["name"][0] == f"n{items[0]}"


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"shard": (1, 2)}])
def test_a_dataset_has_ragged_tensors_though_the_first_batch_is_even(make_dataset, options):
    items = [1, 5, 9, 13, *range(197)]
    dataset = make_dataset(items, scene, batch_size=2, collate=Ragged(), **options)
    rows = 2 if "drop_remainder" in options else None
    assert dataset.element_spec["boxes"] == tf.RaggedTensorSpec([rows, None, 4], tf.float32, 1)
    assert dataset.element_spec["image"] == tf.TensorSpec([rows, 5, 6, 3], tf.uint8)
    batches = list(dataset)
    assert len(batches) == len(dataset.loader)
    for batch in batches:
        expected = [scene(int(name[1:])).boxes.tolist() for name in batch["name"].numpy()]
        assert batch["boxes"].to_list() == expected


def test_varies_overrides_the_shape(make_loader):
    samples = [{"hot": np.ones(3), "points": np.ones((2, 17, 3)), "words": ["a", "b"]}] * 2
    collate = Ragged(varies={"hot": False, "points": True})
    batch = make_loader(samples, batch_size=2, collate=collate, num_workers=0).get_batch()
    assert batch["hot"].shape == (2, 3) and batch["points"].values.shape == (4, 17, 3)
    assert batch["words"].values.tolist() == ["a", "b"] * 2


def test_ragged_names_the_sample_whose_other_axis_differs(make_loader):
    samples = [np.ones((2, 4)), np.ones((3, 5)), np.ones((1, 4))]
    with pytest.raises(tfmpload.SampleError, match=r"(?s)sample 1 .*\(3, 5\).*only the first"):
        make_loader(samples, batch_size=3, collate=Ragged(), num_workers=0).get_batch()


@pytest.mark.parametrize("collate", [Pad(), Ragged()])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_error_for_lists_of_boxes_says_what_to_return(make_loader, collate, batch_size):
    boxes = [[[0.0, 0, 1, 1]], [[0.0, 0, 1, 1]] * 2]
    with pytest.raises(tfmpload.SampleError, match=r"np.array\(boxes, np.float32\).reshape\(-1, 4"):
        list(make_loader(boxes, batch_size=batch_size, collate=collate, num_workers=0))


def floats(samples):
    return [np.float32(samples[start : start + 2]) for start in range(0, len(samples), 2)]


RATINGS = [4, 4.5, 3, 5, 2.5, 1, 2, 2]
BOXES = [np.ones((1, 4), np.int64), [], [], []]
POINTS = [np.ones((n, 2, 3)) for n in (1, 2, 2, 2)]
OPEN_FORMS = {
    "whole numbers": (RATINGS, None, floats(RATINGS)),
    "in lists": ([[n] for n in RATINGS], None, [each[:, None] for each in floats(RATINGS)]),
    "padded": ([[n] for n in RATINGS], Pad(), [each[:, None] for each in floats(RATINGS)]),
    "beside padded": (RATINGS, Pad(), floats(RATINGS)),
    "no text": (
        [["a"], [], [], []],
        Pad(),
        [np.array([["a"], [""]], object), np.empty((2, 0), object)],
    ),
    "no boxes": (BOXES, Pad(), [np.int64([[[1] * 4], [[0] * 4]]), np.empty((2, 0, 4), np.int64)]),
    "no ragged boxes": (
        BOXES,
        Ragged(),
        [(BOXES[0], np.int64([0, 1, 1])), (BOXES[0][:0], np.int64([0, 0, 0]))],
    ),
    "like images": (
        POINTS,
        Ragged(),
        [(np.ones((3, 2, 3)), np.int64([0, 1, 3])), (np.ones((4, 2, 3)), np.int64([0, 2, 4]))],
    ),
}


@pytest.mark.parametrize("case", OPEN_FORMS)
def test_an_open_form_follows_the_first_batch_also_after_a_resume(make_loader, case):
    samples, collate, expected = OPEN_FORMS[case]
    options = {"batch_size": 2, "collate": collate, "on_error": "replace"}
    assert as_bytes(make_loader(samples * 40, **options)) == as_bytes(expected * 40)
    loader = make_loader(samples, num_workers=0, **options)
    for done in range(1, len(expected)):
        loader.get_batch()
        resumed = make_loader(samples, num_workers=0, **options)
        resumed.set_status(saved(loader))
        assert as_bytes(resumed) == as_bytes(expected[done:])


@both_ways
@pytest.mark.parametrize(
    ("samples", "words"),
    [([1, 2, 3, 4.5], r"only whole numbers .* float\(...\)"), ([0.5, 1, 2, 2**24 + 1], "exactly")],
)
def test_a_number_that_cant_follow_is_named(make_loader, num_workers, samples, words):
    with pytest.raises(tfmpload.SampleError, match=f"(?s)sample 3 .*{words}"):
        list(make_loader(samples, batch_size=2, num_workers=num_workers))


SPARSE_WAYS = {
    "source": {"source": MATRIX.tocoo()},
    "rows of a matrix": {"source": MATRIX, "load": lambda row: row},
    "rows of an array": {"source": scipy.sparse.csr_array(MATRIX), "load": lambda row: row},
    "batches": {"source": range(23), "load": lambda items: MATRIX[items], "load_batches": True},
    "padded": {"source": MATRIX, "collate": Pad(multiple_of=8)},
}


@pytest.mark.parametrize("way", SPARSE_WAYS)
def test_sparse_rows_become_csr_and_sparse_tensors(make_dataset, way):
    dataset = make_dataset(**SPARSE_WAYS[way], batch_size=2, num_workers=int(way == "source"))
    assert dataset.element_spec == tf.SparseTensorSpec([None, 40], tf.float32)
    dense = np.concatenate([tf.sparse.to_dense(batch) for batch in dataset])
    assert np.array_equal(dense, MATRIX.toarray())
    batches = list(dataset.loader)
    assert {(batch.format, batch.dtype.name) for batch in batches} == {("csr", "float32")}
    assert np.array_equal(scipy.sparse.vstack(batches).toarray(), dense)


@pytest.mark.parametrize("dtype", [bool, np.uint32, np.complex64])
def test_a_sparse_row_is_dropped_and_a_shard_may_have_none(make_dataset, dtype):
    def load(item):
        twice = ([1, 1], ([0, 0], [item, item]))
        return scipy.sparse.coo_matrix(twice, (1, 9 + (item == 5)), dtype)

    options = {"batch_size": 3, "shard": (1, 2), "on_error": "drop", "num_workers": 0}
    dataset = make_dataset(range(7), load, **options)
    assert [batch.indices.numpy().tolist() for batch in dataset] == [[[0, 3], [1, 4]], []]
    assert next(iter(dataset)).values.numpy().tolist() == [dtype(2)] * 2
    assert "shape (10,); the others have (9,)" in str(dataset.loader.errors[0])


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_batch_may_hold_tensorflows_own(make_dataset, is_declared):
    def batch(n):
        nested = tf.ragged.constant([[["a"] * n, []], [["b"]]], row_splits_dtype=tf.int32)
        return nested, tf.SparseTensor([[1, 0, n], [0, 1, 0]], [n, 7], [2, 2, 5])

    specs = (
        tf.RaggedTensorSpec([None] * 3, tf.string, 2, tf.int32),
        tf.SparseTensorSpec([None, 2, 5], tf.int32),
    )
    options = {
        "batch_size": None,
        "num_workers": 0,
        "output_signature": (is_declared and specs) or None,
    }
    dataset = make_dataset(range(1, 4), batch, **options)
    assert dataset.element_spec == specs
    for n, (nested, sparse) in enumerate(dataset, 1):
        assert nested.to_list() == batch(n)[0].to_list()
        assert np.array_equal(*map(tf.sparse.to_dense, (sparse, tf.sparse.reorder(batch(n)[1]))))
    nested, sparse = dataset.loader.get_batch()
    assert nested.values.row_splits.tolist() == [0, 1, 1, 2] and sparse.toarray()[0, 1, 0] == 7


def test_a_ragged_tensor_is_a_source(make_dataset):
    rows = tf.ragged.constant([[1, 2], [], [3]])
    [batch] = make_dataset(rows, batch_size=3, collate=Ragged(), num_workers=0)
    assert batch.to_list() == rows.to_list() and batch.dtype == tf.int32


def test_a_ragged_tensor_is_no_row(make_loader):
    with pytest.raises(tfmpload.SampleError, match=r"collate=tfmpload.Ragged\(\)"):
        make_loader([tf.ragged.constant([[1], []])], batch_size=1, num_workers=0).get_batch()


def test_a_dataclass_is_a_dict_also_in_a_cache(make_loader):
    expected = as_bytes(
        make_loader([1, 5], lambda i: dataclasses.asdict(scene(i)), batch_size=2, num_workers=0)
    )
    for source, load in (([1, 5], scene), (tfmpload.Cached([1, 5], scene), None)):
        [batch] = make_loader(source, load, batch_size=2, num_workers=0)
        assert list(batch) == ["image", "boxes", "name"] and as_bytes([batch]) == expected


def test_fit_on_ragged_and_sparse_inputs_resumes_bit_for_bit(make_dataset, tmp_path):
    def load(item):
        return {
            "boxes": scene(item).boxes * np.float32(np.random.rand()),
            "words": MATRIX[item],
        }, 1.0

    class Model(keras.Model):
        def call(self, inputs):
            return self.boxes(tf.reduce_sum(inputs["boxes"], 1)) + self.words(inputs["words"])

    def fit(folder, *callbacks):
        options = {"batch_size": 4, "shuffle": True, "seed": 0, "num_workers": 0}
        dataset = make_dataset(range(10), load, collate=Ragged(), **options)
        checkpoint = tfmpload.CheckpointCallback(tmp_path / folder, dataset, every_steps=1)
        callbacks = [*callbacks, checkpoint, tfmpload.Monitor(dataset)]
        model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return as_bytes(model.get_weights())

    model = Model()
    model.boxes, model.words = (keras.layers.Dense(1, kernel_initializer="zeros") for _ in "ab")
    model.compile(keras.optimizers.SGD(0.001), "mse")
    expected = fit("unbroken")
    assert all(each.any() for each in model.get_weights())
    model.set_weights(list(map(np.zeros_like, model.get_weights())))
    for crashes in itertools.count():
        try:
            assert fit("broken", At(2)) == expected and crashes == 2
            break
        except Crash:
            assert crashes < 2
