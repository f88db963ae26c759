"""Frames, Arrow tables and arrays of other libraries as sources."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import as_bytes

import tfmpload

NAN, DAY = float("nan"), 86_400_000_000
OSLO = datetime.timezone(datetime.timedelta(hours=1))

# Arrow's column, and the array that it becomes. The gaps come after the first batch.
COLUMNS = {
    "id": (pa.array([2**53 + 1, 2, 3]), np.int64([2**53 + 1, 2, 3])),
    "small": (pa.array([1, 2, 3], pa.uint8()), np.uint8([1, 2, 3])),
    "rooms": (pa.array([2, 4, None], pa.int32()), np.float64([2, 4, NAN])),
    "height": (pa.array([0.5, 1.5, None], pa.float32()), np.float32([0.5, 1.5, NAN])),
    "flag": (pa.array([True, False, True]), np.array([True, False, True])),
    "maybe": (pa.array([True, False, None]), np.float32([1, 0, NAN])),
    "city": (pa.array(["Oslo", "é", None]), np.array(["Oslo", "é", ""], object)),
    "nothing": (pa.array([None] * 3, pa.string()), np.array([""] * 3, object)),
    "blob": (pa.array([b"a\0", b"b", None]), np.array([b"a\0", b"b", b""], object)),
    "kind": (pa.array(["b", "a", None]).dictionary_encode(), np.array(["b", "a", ""], object)),
    "day": (pa.array([1, 2, 2_932_896], pa.date32()), np.int64([1, 2, 2_932_896]) * DAY),
    "seen": (pa.array([1000, 2000, None], pa.timestamp("ns")), np.float64([1, 2, NAN])),
    "zoned": (pa.array([1, 2, 3], pa.timestamp("ms", "Europe/Oslo")), np.int64([1, 2, 3]) * 1000),
    "took": (pa.array([1, 2, 3], pa.duration("ms")), np.int64([1, 2, 3]) * 1000),
    "price": (pa.array(map(decimal.Decimal, ["0.1", "2.5", "3"])), np.float64([0.1, 2.5, 3])),
}
TABLE = pa.table({name: column for name, (column, _) in COLUMNS.items()})
NULLABLE = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}


class Exported:
    """All that it has is Arrow's protocol."""

    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.__arrow_c_stream__(requested_schema)


FORMS = {
    "arrow": lambda: pa.concat_tables([TABLE[:1], TABLE[1:]]),
    "arrow's columns": lambda: {name: TABLE[name] for name in COLUMNS},
    "record batch": lambda: TABLE.to_batches()[0],
    "protocol": Exported,
    "polars": lambda: pl.from_arrow(TABLE),
    "polars in arrow": lambda: pa.table(pl.from_arrow(TABLE)),
    "pandas": TABLE.to_pandas,
    "nullable pandas": lambda: TABLE.to_pandas(types_mapper=NULLABLE.get),
    "pandas on arrow": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_library_gives_the_same_columns(make_loader, form):
    batches = list(make_loader(FORMS[form](), batch_size=2, num_workers=int(form == "polars")))
    assert list(batches[0]) == list(COLUMNS)
    for name, (_, expected) in COLUMNS.items():
        assert as_bytes(batch[name] for batch in batches) == as_bytes(np.split(expected, [2])), name


def test_a_table_reaches_tensorflow_and_a_mix(make_dataset, make_loader):
    [batch] = make_dataset(TABLE, batch_size=3, num_workers=0)
    assert batch["city"].numpy().tolist() == [b"Oslo", "é".encode(), b""]
    mixed = make_loader(tfmpload.Mix([TABLE, pl.from_arrow(TABLE)]), batch_size=6, num_workers=0)
    assert mixed.get_batch()["rooms"].dtype == np.float64


@pytest.mark.parametrize("library", [pa.table, pl.DataFrame])
def test_lists_and_records_keep_their_nesting(make_loader, library):
    table = library({"ids": [[1, 2], None, [3]], "user": [{"id": 2**53 + 1, "age": 0.5}] * 3})
    batch = make_loader(table, batch_size=3, collate=tfmpload.Pad(), num_workers=0).get_batch()
    assert batch["ids"].tolist() == [[1, 2], [0, 0], [3, 0]]
    assert batch["user"]["id"].tolist() == [2**53 + 1] * 3


def text(values):
    return np.array(values, object)


POINT = pa.struct([("x", pa.int16()), ("name", pa.string())])
# Arrow's column, and what its last two rows become.
NESTED = {
    "matrices": (
        pa.array([[[0, 1]], [[2, 3], [4, 5]], None]),
        [np.int64([[2, 3], [4, 5]]), np.empty((0, 2), np.int64)],
    ),
    "matrices of their own widths": (
        pa.array([[[0.0]], [[2, 3]], [[4], [5]]]),
        [np.float64([[2, 3]]), np.float64([[4], [5]])],
    ),
    "a missing row": (
        pa.array([[[0, 1]], [[2, 3]], [None, [4, 5]]]),
        [np.float64([[2, 3]]), np.float64([[NAN, NAN], [4, 5]])],
    ),
    "a missing row of strings": (
        pa.array([[["a"]], [["b"]], [None, ["c"]]]),
        [text([["b"]]), text([[""], ["c"]])],
    ),
    "uneven rows": (
        pa.array([[[0, 1], [2]]] * 3),
        [(np.int64([0, 1]), np.int64([2]))] * 2,
    ),
    "numbers with a gap": (
        pa.array([[0], [1, 2], [3, None]]),
        [np.float64([1, 2]), np.float64([3, NAN])],
    ),
    "strings with a gap": (pa.array([["a"], [], ["b", None]]), [text([]), text(["b", ""])]),
    "dates": (
        pa.array([[0], [1], [2, 3]], pa.list_(pa.date32())),
        [np.int64([DAY]), np.int64([2, 3]) * DAY],
    ),
    "records with gaps": (
        pa.array([{"x": 1, "name": "a"}, {"x": 2, "name": None}, None], POINT),
        [{"x": np.float64(2), "name": text("")}, {"x": np.float64(NAN), "name": text("")}],
    ),
    "lists of records": (
        pa.array([[], None, [{"x": 1, "name": "a"}, None]], pa.list_(POINT)),
        [
            {"x": np.float64([]), "name": text([])},
            {"x": np.float64([1, NAN]), "name": text(["a", ""])},
        ],
    ),
    "maps": (
        pa.array([[("a", 1)], None, [("b", 2), ("c", None)]], pa.map_(pa.string(), pa.int64())),
        [
            {"key": text([]), "value": np.float64([])},
            {"key": text(["b", "c"]), "value": np.float64([2, NAN])},
        ],
    ),
}
LIBRARIES = {
    "arrow": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


def only_row(batch):
    if isinstance(batch, dict):
        return {name: only_row(part) for name, part in batch.items()}
    return tuple(map(only_row, batch)) if isinstance(batch, tuple) else batch[0, ...]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", NESTED)
def test_each_library_gives_the_same_nested_columns(make_loader, library, kind):
    column, expected = NESTED[kind]
    table = LIBRARIES[library](pa.table({"x": column}))
    rows = [only_row(batch["x"]) for batch in make_loader(table, batch_size=1, num_workers=0)]
    assert as_bytes(rows[1:]) == as_bytes(expected)


def test_nested_columns_reach_workers_and_are_padded(make_loader):
    table = pa.table({name: NESTED[name][0] for name in ("matrices", "maps")})
    batch = make_loader(table, batch_size=3, collate=tfmpload.Pad(), num_workers=1).get_batch()
    assert batch["matrices"].tolist() == [[[0, 1], [0, 0]], [[2, 3], [4, 5]], [[0, 0], [0, 0]]]
    assert batch["maps"]["key"].tolist() == [["a", ""], ["", ""], ["b", "c"]]


def test_chunked_arrays_and_masked_arrays_with_nothing_masked_give_their_rows(make_loader):
    import zarr

    values = np.arange(8).reshape(4, 2)
    chunked = pa.chunked_array([values[:1].tolist(), values[1:].tolist()])
    stored = zarr.array(values, chunks=(3, 1))
    columns = chunked, stored, np.ma.masked_array(values, False)
    batch = make_loader(columns, batch_size=4, num_workers=0).get_batch()
    assert as_bytes([batch]) == as_bytes([(values,) * 3])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3.5], np.float32([1, 2, 3.5])),
        ([1, 2**24 + 1, None], np.float64([1, 2**24 + 1, NAN])),
        ([datetime.datetime(1970, 1, 1, 1, tzinfo=OSLO), None], np.float64([0, NAN])),
    ],
)
def test_a_column_of_objects_is_decided_as_a_whole(make_loader, values, expected):
    batches = make_loader(pd.Series(values, dtype=object), batch_size=1, num_workers=0)
    assert as_bytes(batches) == as_bytes(expected[:, None])


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pa.array([2**53 + 1, None]), "integers too large"),
        (pa.array([1, 2], pa.timestamp("ns")), "microseconds"),
        (pa.array([decimal.Decimal("0.12345678901234567891")] * 2), "more digits"),
        (pa.array([[2**53 + 1, None], [1]]), "would be rounded"),
        (pa.array([[[1, 2], [3]], [[4]]]), "differ in length"),
    ],
)
def test_a_column_that_would_change_is_refused_by_name(column, words):
    for table in (pa.table({"odd": column}), pl.DataFrame({"odd": pl.from_arrow(column)})):
        with pytest.raises(ValueError, match=rf"source\['odd'\] has .*{words}"):
            tfmpload.Loader(table, batch_size=1)


def test_code_of_the_users_gets_the_items_as_they_are(make_loader):
    def told(source, **options):
        return make_loader(source, batch_size=3, num_workers=0, **options).get_batch()[-1]

    frame = TABLE.to_pandas(types_mapper=NULLABLE.get)
    assert told(frame, load=lambda row: f"{row['rooms']} {row['seen']}") == "<NA> NaT"
    assert told(frame, collate=lambda rows: [str(row["rooms"]) for row in rows]) == "<NA>"
    assert told(TABLE, load=lambda row: f"{row['rooms']} {row['id']}") == "None 3"
    assert told(pl.from_arrow(TABLE), load=lambda row: row["id"].item()) == 3
    with pytest.raises(tfmpload.SampleError, match="would round"):
        told(pl.from_arrow(TABLE.select(["id", "height"])), load=lambda row: row)


def test_an_array_needs_only_a_shape(make_loader):
    class Chunked:
        shape = (5, 2)

        def __getitem__(self, index):
            return np.full(2, index)

    [(rows, labels)] = make_loader((Chunked(), range(5)), batch_size=5, num_workers=1)
    assert rows[:, 0].tolist() == labels.tolist() == list(range(5))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (pl.LazyFrame({"a": [1]}), r"collect\(\)"),
        (pa.table([[1], [2]], ["a", "a"]), "several columns named 'a'"),
        (TABLE[:0], "empty"),
    ],
)
def test_a_table_without_rows_to_read_is_refused(source, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tfmpload.Loader(source, batch_size=1)


def test_polars_needs_no_arrow(run_script):
    result = run_script("""
        import sys
        sys.modules["pyarrow"] = None
        import polars, tfmpload
        frame = polars.DataFrame({"city": ["Oslo", None], "rooms": [None, 2]})
        print({k: v.tolist() for k, v in tfmpload.Loader(frame, batch_size=2).get_batch().items()})
    """)
    assert result.stdout.strip() == "{'city': ['Oslo', ''], 'rooms': [nan, 2.0]}"


def test_a_status_notices_other_rows(make_loader):
    for table in (TABLE, pl.from_arrow(TABLE)):
        status = json.dumps(make_loader(table[:2], batch_size=1).get_status())
        with pytest.raises(tfmpload.StatusError, match="other rows"):
            make_loader(table[1:], batch_size=1).set_status(json.loads(status))


def test_other_rows_of_an_arrow_table_are_noticed_beside_an_array_that_is_the_same(make_loader):
    scales = np.arange(20)

    def make(first):
        table = pa.table({"id": range(first, first + 8)})
        return make_loader(table, lambda row: scales[row["id"]], batch_size=1, num_workers=0)

    with pytest.raises(tfmpload.StatusError, match="other rows"):
        make(1).set_status(make(0).get_status())
