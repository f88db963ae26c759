"""Sources and samples as users have them, and the errors for those that don't fit."""

from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import as_bytes

import tfmpload

both_ways = pytest.mark.parametrize("num_workers", [0, 2])


@both_ways
def test_every_kind_of_value_becomes_the_right_array(make_loader, num_workers):
    pair = namedtuple("Pair", "left right")

    def load(i):
        return {
            "uint8": np.full((2, 3), i, np.uint8),
            "float": i / 2,
            "int": i,
            "bool": i > 2,
            "float64": np.float64(i),
            "str": f"é{i}",
            "bytes": b"\0" * i,
            "path": Path("a") / str(i),
            "numbers": [i, 0.5],
            "words": ["a" * i, "b"],
            "inputs": [np.zeros(2), np.ones(3, ">i2")],
            "named": pair(i, "x"),
            "image": Image.new("L", (3, 2), i),
            "strided": np.arange(6)[::-2] + i,
        }

    batch = list(make_loader(range(6), load, batch_size=2, num_workers=num_workers))[-1]
    assert list(batch) == list(load(0))
    assert type(batch["inputs"]) is tuple
    assert type(batch["named"]) is pair
    expected = (
        np.array([[[4] * 3] * 2, [[5] * 3] * 2], np.uint8),
        np.array([2, 2.5], np.float32),
        np.array([4, 5], np.int64),
        np.array([True, True]),
        np.array([4, 5], np.float64),
        np.array(["é4", "é5"], object),
        np.array([b"\0" * 4, b"\0" * 5], object),
        np.array(["a/4", "a/5"], object),
        np.array([[4, 0.5], [5, 0.5]], np.float32),
        np.array([["aaaa", "b"], ["aaaaa", "b"]], object),
        (np.zeros((2, 2)), np.ones((2, 3), np.int16)),
        (np.array([4, 5]), np.array(["x", "x"], object)),
        np.array([[[4] * 3] * 2, [[5] * 3] * 2], np.uint8),
        np.array([[9, 7, 5], [10, 8, 6]]),
    )
    assert as_bytes([batch]) == as_bytes([expected])


def test_dict_keys_may_come_in_any_order(make_loader):
    items = [{"a": 1, "b": 2}, {"b": 20, "a": 10}] * 4
    batches = list(make_loader([*items, *items[::-1]], batch_size=2))
    assert len({tuple(batch) for batch in batches}) == 1
    for batch in batches[:4]:
        assert (batch["a"].tolist(), batch["b"].tolist()) == ([1, 10], [2, 20])


@both_ways
def test_columns_give_tuples_and_dicts(make_loader, num_workers):
    source = ({"x": np.arange(8, dtype=np.uint8).reshape(4, 2), "name": list("abcd")}, range(4))
    inputs, labels = list(make_loader(source, batch_size=2, num_workers=num_workers))[1]
    assert inputs["x"].tolist() == [[4, 5], [6, 7]]
    assert inputs["x"].dtype == np.uint8
    assert (inputs["name"].tolist(), labels.tolist()) == (["c", "d"], [2, 3])


def test_a_tuple_of_strings_is_a_list_of_items(make_loader):
    assert make_loader(("ab", "cd"), batch_size=2).get_batch().tolist() == ["ab", "cd"]


@both_ways
def test_load_may_change_its_row_in_place(make_loader, num_workers):
    def load(row):
        row += 1
        return row

    source = np.zeros((4, 2000))
    loader = make_loader(source, load, batch_size=4, num_workers=num_workers)
    assert [loader.get_batch().max() for _ in range(5)] == [1] * 5
    assert not source.any()


@both_ways
def test_a_ready_batch_is_not_the_sources_memory(make_loader, num_workers):
    source = [np.zeros(5000)]
    loader = make_loader(source, batch_size=None, num_workers=num_workers)
    loader.get_batch()[:] = 1
    assert not loader.get_batch().any()


@pytest.mark.parametrize("collate", [None, np.stack])
def test_shapes_may_change_between_the_batches_of_a_bare_loader(make_loader, collate):
    def load(i):
        return np.full((i // 3 + 1, 3000), i)

    batches = list(make_loader(range(60), load, batch_size=3, collate=collate))
    assert [batch.shape for batch in batches] == [(3, n + 1, 3000) for n in range(20)]
    assert np.concatenate([batch[:, -1, -1] for batch in batches]).tolist() == list(range(60))


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("odd", [0, 9])
@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"image": np.zeros((2, 4))}, r"image shape \(2, 4\); the others have \(2, 3\)"),
        ({"image": np.zeros(3)}, r"image shape \(3,\); the others have \(2, 3\)"),
        ({"image": np.zeros((2, 3), np.uint8)}, "image dtype uint8; the others have float64"),
        ({"picture": np.zeros((2, 3))}, r"structure \{'picture': array\}; the others have"),
        ({"image": None}, "None as image"),
        (None, "None as its value"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(make_loader, num_workers, odd, value, words):
    def load(name):
        return value if name == f"{odd}.jpg" else {"image": np.zeros((2, 3))}

    loader = make_loader(
        [f"{i}.jpg" for i in range(16)], load, batch_size=4, num_workers=num_workers
    )
    with pytest.raises(tfmpload.SampleError, match=rf"sample {odd} \('{odd}.jpg'\) has {words}"):
        list(loader)


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (np.int64(1), 0.5, "dtype float32; the others have int64"),
        (0.5, np.int64(1), "dtype int64; the others have float32"),
        (1, 2**63, "int64 can't hold"),
        (1, 2**70, "int64 can't hold"),
        ([1, 1], [-1, 2**63], "int64 can't hold"),
        (0.5, 1e300, "float32 can't hold"),
        (True, 2, "dtype int64; the others have bool"),
        ("a", 2, "dtype int64; the others have string"),
        (np.zeros(2), np.ma.masked_array([0.0, 0.0], [0, 1]), "masked array"),
        (1, {1}, "a set"),
    ],
)
def test_nothing_is_cast_with_loss(make_loader, usual, odd, words):
    with pytest.raises(tfmpload.SampleError, match=f"sample 3 .*{words}"):
        list(make_loader([usual] * 3 + [odd], batch_size=4, num_workers=0))


def test_infinity_and_nan_are_floats_like_any_other(make_loader):
    batch = make_loader([1.0, float("inf"), float("nan")], batch_size=3, num_workers=0).get_batch()
    assert np.array_equal(batch, np.float32([1, np.inf, np.nan]), equal_nan=True)


@pytest.mark.parametrize(
    "lists", [[[1], []], [[], [1]], [[1], [2], [], []], [[], [], [1], [2]], [["a"], []]]
)
def test_the_error_for_an_empty_list_among_others_names_the_way_out(make_loader, lists):
    with pytest.raises(tfmpload.SampleError, match=r"An empty list counts as float32.*Pad"):
        list(make_loader(lists, batch_size=2, num_workers=0))


def test_a_dtype_may_not_change_between_batches(make_loader):
    def load(items):
        return np.array(items, np.int32 if items[0] == 4 else np.int64)

    with pytest.raises(tfmpload.SampleError, match=r"samples \[4, 5\] has dtype int32"):
        list(make_loader(range(8), load, batch_size=2, load_batches=True))


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize(
    ("item", "part"),
    [
        ({"n": 5}, lambda item: (item, "n")),
        ([np.array([5]), 0], lambda item: (item[0], 0)),
        (({"a": [5]}, 0), lambda item: (item[0]["a"], 0)),
        (namedtuple("Row", "a")(np.array([5])), lambda item: (item.a, 0)),
    ],
)
def test_load_may_change_any_part_of_its_item(make_loader, num_workers, item, part):
    def load(item):
        container, key = part(item)
        container[key] -= 1
        return container[key]

    loader = make_loader([item], load, batch_size=1, num_workers=num_workers)
    assert [loader.get_batch()[0] for _ in range(6)] == [4] * 6


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([np.float32(1), 0.5], np.float32([1, 0.5])),
        ([np.float64(0.1), 1], np.float64([0.1, 1])),
        ([np.uint8(1), 2], np.uint8([1, 2])),
        ([np.int64(3), 0.5], np.float32([3, 0.5])),
        ([2**24 + 1, 0.5], None),
        ([np.int64(2**53 + 1), np.float32(1)], None),
        ([np.uint64(2**63 + 1), -1], None),
    ],
)
def test_a_mixed_list_keeps_its_values_or_is_refused(make_loader, values, expected):
    loader = make_loader([values], batch_size=1, num_workers=0)
    if expected is None:
        with pytest.raises(tfmpload.SampleError, match="can't hold"):
            loader.get_batch()
    else:
        assert as_bytes(loader) == as_bytes([expected[None]])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_good_samples_are_never_replaced_by_an_odd_first_one(make_loader, batch_size):
    loader = make_loader([True, *[0.5] * 7], batch_size=batch_size, on_error="replace")
    with pytest.raises(tfmpload.SampleError, match="can't tell which are the bad ones"):
        list(loader)


@both_ways
def test_rows_after_an_exception_have_no_say_in_which_sample_is_blamed(make_loader, num_workers):
    def load(item):
        return np.zeros(4 if item in (9, 10, 11) else 3) + 1 / (item - 12)

    with pytest.raises(tfmpload.SampleError, match="sample 9"):
        list(make_loader(range(16), load, batch_size=8, num_workers=num_workers))
