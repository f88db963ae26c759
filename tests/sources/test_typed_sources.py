"""Arrays with labels, columns of tensors and of float64 give what their libraries give alone."""

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import xarray
from support import as_bytes

import tfmpload

VALUES = np.arange(144, dtype=np.int16).reshape(6, 2, 3, 4)
TIMES = [1_700_000_000.0 + second for second in range(6)]  # float32 can't tell them apart.

needs_arrow_protocol = pytest.mark.skipif(
    not hasattr(xarray.DataArray, "__arrow_c_stream__"), reason="this xarray shows Arrow no rows"
)


@pytest.fixture
def whole(make_loader):
    def read(source, load=None, num_workers=0, **options):
        loader = make_loader(source, load, batch_size=99, num_workers=num_workers, **options)
        return loader.get_batch()

    return read


def same(found, expected):
    return as_bytes([found]) == as_bytes([expected])


def maps():
    labels = {"time": TIMES, "y": list("abc"), "run": 7}
    return xarray.DataArray(VALUES.copy(), labels, ("time", "z", "y", "x"), "heat")


def tensors(axes=None):
    flat = pa.FixedSizeListArray.from_arrays(VALUES.ravel(), 24)
    kind = pa.fixed_shape_tensor(pa.int16(), VALUES.shape[1:], permutation=axes)
    return pa.ExtensionArray.from_storage(kind, flat)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_xarray_array_gives_its_rows(whole, num_workers):
    source = maps(), maps()[:, 0, 0, 0], maps().time, maps().to_dataset()
    expected = VALUES, VALUES[:, 0, 0, 0], np.float64(TIMES), {"heat": VALUES}
    assert same(whole(source, num_workers=num_workers), expected)


def test_load_gets_an_xarray_row_with_its_labels_and_may_change_it(whole):
    def load(row):
        row += 1
        return row.sel(y="b")

    assert same(whole(source := maps(), load), VALUES[:, :, 1] + 1)
    assert same(source.values, VALUES)


@needs_arrow_protocol
@pytest.mark.parametrize("form", [lambda array: array, xarray.DataArray.to_dataset])
def test_other_rows_of_an_xarray_source_are_refused_beside_an_unchanged_array(make_loader, form):
    scales = np.arange(20)

    def make(first):
        rows = form(maps()[first : first + 4])
        return make_loader(rows, lambda row: scales[0], batch_size=1, num_workers=0)

    make(0).set_status(status := make(0).get_status())
    with pytest.raises(tfmpload.StatusError, match="other rows"):
        make(2).set_status(status)


def test_xarray_variables_whose_rows_dont_belong_together_are_refused(whole):
    square = np.arange(9).reshape(3, 3)
    both = xarray.Dataset({"a": (("time", "x"), square), "b": (("x", "time"), square.T)})
    with pytest.raises(ValueError, match=r"different dimensions.*transpose"):
        whole(both)
    assert same(whole(both.transpose("time", ...)), {"a": square, "b": square})


def test_any_array_that_exports_a_row_for_each_value_gives_its_own_rows(whole):
    class Exporting:
        shape = VALUES.shape

        def __getitem__(self, index):
            return VALUES[index]

        def __arrow_c_stream__(self, requested_schema=None):
            return pa.table({"value": VALUES.ravel()}).__arrow_c_stream__(requested_schema)

    assert same(whole(Exporting()), VALUES)


@pytest.mark.parametrize("axes", [None, [0, 2, 1], [2, 1, 0], [2, 0, 1]])
def test_an_arrow_tensor_keeps_its_shape(whole, axes):
    column = tensors(axes)
    # pyarrow 27 doesn't read a rotation of the axes as Arrow's format defines it.
    is_rotated = axes == [2, 0, 1]
    expected = (VALUES.transpose(0, 3, 1, 2) if is_rotated else column.to_numpy_ndarray())[1:]
    table = pa.table({"x": column, "in": pa.StructArray.from_arrays([column], ["x"])})
    table = pa.concat_tables([table[1:3], table[3:]])
    assert same(whole(column[1:]), expected)
    for load in (None, dict):
        assert same(whole(table, load), {"x": expected, "in": {"x": expected}})


def test_workers_and_lists_keep_a_tensors_shape(whole):
    table = pa.table({"pair": pa.ListArray.from_arrays([0, 2, 4, 6], tensors())})
    pairs = whole(table, lambda row: np.stack(row["pair"]), num_workers=1)
    assert same(pairs, VALUES.reshape(3, 2, 2, 3, 4))


def test_a_missing_tensor_is_a_gap(whole):
    expected = VALUES[:3].astype(np.float64)
    expected[1] = np.nan
    for column in (tensors(), pl.Series(VALUES).to_arrow()):
        assert same(whole(column.take([0, None, 2])), expected)
    table = pa.table({"x": tensors().take([0, None])})
    assert whole(table, lambda row: row["x"] is None).tolist() == [False, True]


def hugging_face():
    columns = {"time": TIMES, "pair": [[t, t] for t in TIMES], "at": [{"t": t} for t in TIMES]}
    rows = datasets.Dataset.from_dict(columns | {"small": [0.5] * 6, "map": VALUES[:, 0]})
    rows = rows.cast_column("small", datasets.Value("float32"))
    return rows.cast_column("map", datasets.Array2D((3, 4), "int16"))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_hugging_face_columns_keep_their_floats_and_shapes(whole, num_workers):
    rows, times = hugging_face().select([5, 0, 2]), np.float64(TIMES)[[5, 0, 2]]
    expected = {"time": times, "pair": np.stack([times, times], 1), "at": {"t": times}}
    expected |= {"small": np.float32([0.5] * 3), "map": VALUES[[5, 0, 2], 0]}
    found = whole((rows, rows["time"], rows["at"]["t"]), num_workers=num_workers)
    assert same(found, (expected, times, times))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_so_do_those_of_a_stream_that_knows_its_features(whole, num_workers):
    stream = hugging_face().to_iterable_dataset(num_shards=2)
    assert same(whole(stream, num_workers=num_workers), whole(hugging_face()))
    assert same(whole(stream.skip(1))["time"], np.float64(TIMES[1:]))
    assert whole(stream, lambda row: type(row["time"]) is float).all()


def test_hugging_face_arrays_of_any_length_are_padded_and_mixed(whole):
    features = datasets.Features(boxes=datasets.Array2D((None, 2), "float64"))
    rows = datasets.Dataset.from_dict({"boxes": [[TIMES[:2]], []]}, features)
    batch = whole(tfmpload.Mix([rows], length=2), collate=tfmpload.Pad())
    assert same(batch, {"boxes": np.float64([[TIMES[:2]], [[0, 0]]])})


def test_a_hugging_face_format_or_the_users_code_decides_for_itself(whole):
    rows = hugging_face().select_columns(["time", "small"])
    arrays = rows.with_format("numpy")
    assert whole(arrays)["time"].dtype == arrays[0]["time"].dtype
    assert whole(rows.with_transform(lambda batch: {"time": [1.0]}))["time"].dtype == np.float32
    assert list(whole(rows.with_format(None, ["small"]))) == ["small"]
    assert whole(rows, lambda row: type(row["time"]) is float).all()


@pytest.mark.parametrize(
    ("source", "digest"),
    [
        pytest.param(maps, "61fd0a6abe535629", marks=needs_arrow_protocol),
        pytest.param(lambda: maps()[:, 0, 0, 0], "ea848d0fad664daf", marks=needs_arrow_protocol),
        (lambda: pa.table({"x": tensors([2, 0, 1])}), "e660c03a11d935ce"),
        (hugging_face, "2c5faa8662596579"),
    ],
)
def test_a_status_has_the_digest_that_the_release_gave_it(make_loader, source, digest):
    assert digest in make_loader(source(), batch_size=2).get_status().values()
