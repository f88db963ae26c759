"""Data is read as it is: lists, arrays, HDF5, pandas, torch and Hugging Face datasets."""

import os
import sys
from pathlib import Path

import datasets
import h5py
import numpy as np
import pandas as pd
import pytest
from optional import needs_torch
from support import as_bytes, is_idle, private_megabytes, wait_until, worker_processes

import tfmpload

ROWS = np.arange(24, dtype=np.int16).reshape(8, 3)


def everything(make_loader, source, load=None, **options):
    (batch,) = make_loader(source, load, batch_size=100_000, **{"num_workers": 1, **options})
    return batch


def names(source):
    return tfmpload.Loader(source, batch_size=1).get_status()["names"]


def test_paths_arrays_and_memmaps_are_columns(make_loader, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped, texts = np.load(tmp_path / "rows.npy", mmap_mode="r"), list("abcdefgh")
    batch = everything(make_loader, {"x": (ROWS, mapped), "a": texts, "b": [*map(Path, texts)]})
    assert as_bytes(batch["x"]) == as_bytes([ROWS, ROWS])
    assert batch["a"].tolist() == batch["b"].tolist() == texts


@pytest.mark.parametrize(("mode", "libver"), [("r", None), ("r+", None), ("swmr", "latest")])
def test_an_open_hdf5_file_reaches_the_workers_wherever_it_is_held(
    make_loader, tmp_path, monkeypatch, mode, libver
):
    class Holder:
        def __init__(self, file):
            self.file, self.names = file, file["names"].asstr()

        def __len__(self):
            return len(self.names)

        def __getitem__(self, index):
            return self.file["group/x"][index], self.names[index]

    monkeypatch.chdir(tmp_path)
    file = h5py.File("data.h5", "w", libver=libver)
    file.create_dataset("group/x", data=ROWS, compression="gzip")
    file["names"] = list("abcdefgh")
    if mode == "r":
        file.close()
        file = h5py.File("data.h5")
    elif mode == "swmr":
        file.swmr_mode = True
    monkeypatch.chdir("/")
    with file:
        x = file["group/x"]
        source = (x, file["group"], Holder(file), range(8))
        plain, group, (held, texts), closure = everything(
            make_loader, source, lambda item: (*item[:3], x[item[3]]), num_workers=2
        )
    assert as_bytes([plain, group["x"], held, closure]) == as_bytes([ROWS] * 4)
    assert texts.tolist() == list("abcdefgh")


def test_a_file_that_hdf5_lets_nobody_read_while_it_is_written_is_explained(make_loader, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w", libver="latest") as file:
        loader = make_loader(file.create_dataset("x", data=ROWS), batch_size=8, num_workers=1)
        with pytest.raises(tfmpload.WorkerError, match="open it with the mode 'r'"):
            loader.get_batch()
        file.swmr_mode = True
        assert np.array_equal(loader.get_batch(), ROWS)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("closed", "HDF5 file is closed"), ("replaced", "by its path"), ("in memory", "by its path")],
)
def test_hdf5_data_that_no_path_leads_to_is_explained(make_loader, tmp_path, fault, message):
    options = {"driver": "core", "backing_store": False} if fault == "in memory" else {}
    with h5py.File(tmp_path / "data.h5", "w", **options) as file:
        x = file.create_dataset("x", data=ROWS)
        loader = make_loader(x, batch_size=4)
        if fault == "closed":
            file.close()
        else:
            (tmp_path / "other").touch()
            (tmp_path / "other").replace(tmp_path / "data.h5")
        with pytest.raises(TypeError, match=message):
            loader.get_batch()
    with pytest.raises(ValueError, match="closed HDF5 file"):
        make_loader((range(8), x), batch_size=4)


def test_a_frame_is_read_by_position_and_keeps_each_dtype(make_loader):
    columns = {
        "id": 2**60 + np.arange(8),
        "weight": np.arange(8, dtype=np.float32),
        "flag": np.arange(8) % 2 == 0,
        "name": np.array(list("abcdefgh"), object),
    }
    frame = pd.DataFrame(columns).assign(
        small=pd.array(range(8), "Int8"),
        exact=pd.array(np.arange(8) / 3, "float64[pyarrow]"),
        kind=pd.Categorical(columns["name"]),
    )
    columns |= {"small": np.arange(8, dtype=np.int8), "exact": np.arange(8) / 3}
    columns["kind"] = columns["name"]
    frame = frame[frame.weight > 1].sample(frac=1, random_state=0)
    batch, series, has_pandas = everything(
        make_loader, (frame, frame.id), lambda item: (*item, "pandas" in sys.modules)
    )
    expected = {key: column[frame.index] for key, column in columns.items()}
    assert as_bytes([batch, series]) == as_bytes([expected, expected["id"]])
    assert not has_pandas.any()


def test_gaps_and_dates_arrive_as_pandas_gives_them(make_loader):
    frame = pd.DataFrame(
        {
            "count": pd.array([2**60 + 1, None], "Int64"),
            "kind": pd.Categorical([3, None]),
            "text": ["a", None],
            "day": pd.to_datetime(["2024-02-29", None]),
        },
        index=[1, 0],
    )
    expected = [repr({key: frame[key].iloc[row] for key in frame}) for row in range(2)]
    assert everything(make_loader, frame, repr).tolist() == expected


def test_workers_share_a_large_frame(make_loader):
    frame = pd.DataFrame(np.ones((1_000_000, 8))).assign(path=[*map(str, range(1_000_000))])
    loader = make_loader(frame, batch_size=2, num_workers=1)
    assert loader.get_batch()["path"].tolist() == ["0", "1"]
    assert max(map(private_megabytes, worker_processes())) < 50


def test_a_status_knows_the_paths_of_a_pandas_column():
    paths = ["/data/a.jpg", "/data/b.jpg"]
    frame = pd.DataFrame({"path": paths, "label": [0, 1]})
    assert names(frame) == names(frame.path) == names(paths) == "c52fc0308b433c74"
    assert names(frame[::-1]) != names(frame)
    assert names((paths, pd.Series(["cat", "dog"]))) == names(paths)


def tensor(rows):
    import torch

    return torch.tensor(rows)


def tensor_dataset(rows):
    import torch

    return torch.utils.data.TensorDataset(tensor(rows))


@pytest.mark.slow
@needs_torch
def test_a_torch_dataset_keeps_its_collate_fn_and_its_draws_repeat(make_loader):
    import torch

    class Augmented(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            (row,) = super().__getitem__(index)
            row = row.flip(0) if torch.rand(1) < 0.5 else row
            return row[: 1 + index % 3] + torch.empty(1).uniform_(), index

    def collate_fn(samples):
        rows, indices = zip(*samples, strict=True)
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return [padded, torch.utils.data.default_collate(indices)]

    source = torch.utils.data.Subset(Augmented(torch.ones(2000, 3)), [5, 1, 3, 7, 2, 0])
    options = {"batch_size": 3, "collate": collate_fn, "seed": 0}
    parallel, alone = (make_loader(source, num_workers=count, **options) for count in (2, 0))
    first, second = list(parallel), list(parallel)
    assert as_bytes(first + second) == as_bytes([*alone, *alone])
    assert (first[0][0].shape, first[0][1].tolist()) == ((3, 3), [5, 1, 3])
    assert len({row[0] for rows, _ in first + second for row in rows}) == 12


@pytest.mark.parametrize(
    ("make", "key"),
    [
        pytest.param(tensor, ..., marks=needs_torch),
        pytest.param(tensor_dataset, 0, marks=needs_torch),
        (list, ...),
        (lambda rows: [(row, "label") for row in rows], 0),
        (lambda rows: [{"x": row} for row in rows], "x"),
        (lambda rows: pd.DataFrame({"x": list(rows)}), "x"),
    ],
)
def test_a_load_that_works_in_place_leaves_the_source_alone(make_loader, make, key):
    def load(item):
        row = item[key]
        row *= 2
        return row

    loader = make_loader(make(ROWS.copy()), load, batch_size=8, num_workers=0)
    assert as_bytes([*loader, *loader]) == as_bytes([ROWS * 2] * 2)


def test_hugging_face_datasets_work_from_memory_and_from_disk(make_loader, tmp_path):
    made = datasets.Dataset.from_dict({"ids": [[1], [2, 3], [], [4]], "label": list("abab")})
    made.save_to_disk(tmp_path / "saved")
    saved = datasets.load_from_disk(tmp_path / "saved").select([3, 2, 1, 0]).with_format("numpy")
    options = {"collate": tfmpload.Pad(), "sampler": tfmpload.Balanced(made["label"]), "seed": 0}
    first, second, order = everything(make_loader, (made, saved, range(4)), **options)
    padded = np.array([[1, 0], [2, 3], [0, 0], [4, 0]])
    assert as_bytes([first["ids"], second["ids"]]) == as_bytes([padded[order], padded[3 - order]])
    assert sorted(first["label"][:2]) == ["a", "b"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (pd.DataFrame({"a": []}), "source is empty"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "Pass one of them"),
    ],
)
def test_what_would_be_misread_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfmpload.Loader(source, batch_size=1)


def test_a_script_may_cache_in_load_and_needs_no_optional_library(run_script):
    result = run_script("""
        import functools, sys
        import tfmpload

        @functools.lru_cache(maxsize=2)
        def total(n):
            return n and n + total(n - 1)

        loader = tfmpload.Loader(
            [3, 3], lambda n: (total(n), total.cache_info().maxsize), batch_size=2,
            sampler=tfmpload.Blocks([2]), collate=tfmpload.Pad(), num_workers=1,
        )
        print(*loader.get_batch(), {"datasets", "h5py", "pandas", "torch"} & set(sys.modules))
    """)
    assert result.stdout == "[6 6] [2 2] set()\n"


def test_a_traceback_shows_the_file_and_line_of_a_lambda(make_loader):
    with pytest.raises(tfmpload.SampleError) as caught:
        everything(make_loader, range(2), lambda i: 1 // i)
    assert f'File "{__file__}"' in caught.value.traceback
    assert "lambda i: 1 // i" in caught.value.traceback


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hdf5", "memmap", "read-only memmap", "large memmap"])
def test_a_row_that_is_rewritten_between_passes_reaches_the_next(make_loader, tmp_path, log, kind):
    def load(row):
        log.add(str(tfmpload.sample_info()))
        return row[0]

    shape, path = (8, 1 << (26 if kind == "large memmap" else 4)), tmp_path / "rows"
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        if kind == "hdf5":
            rows = source = file.create_dataset("rows", data=np.zeros(shape, "u1"), chunks=True)
        else:
            rows = np.memmap(path, "u1", "w+", shape=shape)  # It is sparse, and takes no room.
            source = np.memmap(path, "u1", "r", shape=shape) if "only" in kind else rows
        loader = make_loader(source, load, batch_size=4, num_workers=1, capacity=4)
        for value in range(3):
            rows[1, 0] = value
            if "only" in kind:
                os.utime(path, (value, value))  # As writing does, sooner or later.
            assert np.concatenate(list(loader)).tolist() == [0, value, 0, 0, 0, 0, 0, 0]
            wait_until(lambda: is_idle(loader))
        list(loader), list(loader)
        assert log.lines().count("SampleInfo(index=5, epoch=4)") == 1  # The read-ahead was kept.
