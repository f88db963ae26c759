"""The quick ways of a sample into its row give the bytes that NumPy's assignment gives."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optional import needs_speedups

from tfmpload.samples.arrays import set_row
from tfmpload.samples.spec import flatten
from tfmpload.samples.writer import quick_writer, write_leaves

BYTES = np.random.default_rng(0).integers(256, size=1 << 18, dtype=np.uint8)


@needs_speedups
@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    size=st.integers(0, 300) | st.integers(60_000, 70_000),
    target_start=st.integers(0, 64),
    value_start=st.integers(0, 64),
    row=st.integers(-3, 2),
)
def test_set_row_writes_only_its_row_at_any_alignment(size, target_start, value_start, row):
    assert set_row.__module__ == "tfmpload.samples._speedups"
    actual, expected = np.zeros((2, 3 * size + 128), np.uint8)
    value = BYTES[value_start:][:size]
    set_row(actual[target_start:][: 3 * size].reshape(3, size), row, value)
    expected[target_start:][: 3 * size].reshape(3, size)[row] = value
    assert actual.tobytes() == expected.tobytes()


def test_set_row_refuses_what_numpy_refuses():
    target = np.zeros((2, 8), np.uint8)
    with pytest.raises(IndexError):
        set_row(target, 2, BYTES[:8])
    with pytest.raises(ValueError, match="broadcast"):
        set_row(target, 0, BYTES[:9])
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        set_row(target, 0, BYTES[:8])
    assert not target.any()


SQUARE = BYTES[: 8 * 32 * 32].view(np.int64).reshape(32, 32)
VALUES = {
    "plain": SQUARE,
    "flipped": SQUARE[:, ::-1],
    "transposed": SQUARE.T,
    "broadcast": np.broadcast_to(SQUARE[0], (32, 32)),
    "misaligned": BYTES[1:][:4096].view(np.int32),
    "dates": SQUARE.view("datetime64[ns]"),
    "records": SQUARE.view([("a", np.int32), ("b", np.uint32)]),
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_an_array_is_written_whatever_its_strides_and_dtype(kind, is_shared):
    spec, values = flatten(VALUES[kind])
    [array] = spec.empty(2)
    assert quick_writer(spec, [array], is_shared=is_shared)(VALUES[kind], 0)
    write_leaves([array], values, 1, is_shared=is_shared)
    assert array.tobytes() == 2 * VALUES[kind].tobytes()


def test_objects_in_records_are_not_copied_as_bytes():
    member = object()
    value = np.array([(member,)] * 500, [("member", object)])
    spec, values = flatten(value)
    [array], before = spec.empty(2), sys.getrefcount(member)
    assert quick_writer(spec, [array], is_shared=True)(value, 0)
    write_leaves([array], values, 1, is_shared=True)
    assert sys.getrefcount(member) == before + 1000


def test_keys_are_never_taken_for_code():
    sample = {"']; 1/0 #\n": 1, "{body}": (np.ones(3), 2.5), "row": True}
    spec, _ = flatten(sample)
    arrays = spec.empty(1)
    write = quick_writer(spec, arrays, is_shared=True)
    assert write(sample, 0)
    assert [array.tolist() for array in arrays] == [[1], [True], [[1, 1, 1]], [2.5]]
    assert not write({"other": 1, "{body}": (np.ones(3), 2.5), "row": True}, 0)


def test_writers_for_other_shapes_share_their_code_but_not_their_checks():
    specs = [flatten(np.ones(size))[0] for size in (2, 3)]
    short, long = (quick_writer(each, each.empty(1), is_shared=False) for each in specs)
    assert short.__code__ is long.__code__
    assert [write(np.ones(3), 0) for write in (short, long, short)] == [False, True, False]
