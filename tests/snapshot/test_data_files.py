"""A data file that is rewritten between passes is read anew, although workers read ahead."""

import ctypes
import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import is_idle, wait_until

import tfmpload

COUNT = 6


def values(batches):
    return np.concatenate(list(batches)).tolist()


@pytest.fixture
def paths(tmp_path):
    for number in range(COUNT):
        (tmp_path / f"{number}.txt").write_text("1")
    return [str(tmp_path / f"{number}.txt") for number in range(COUNT)]


def loading(kind, paths):
    """A source and its load."""
    folder, names = os.path.dirname(paths[0]), list(map(os.path.basename, paths))

    def read_in_c(path):
        descriptor = ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY)
        with open(descriptor) as file:
            return int(file.read())

    class Photos:
        def __init__(self):
            self.folder, self.frame = Path(folder), pd.DataFrame({"name": names})

        def __len__(self):
            return len(self.frame)

        def __getitem__(self, index):
            return read_in_c(self.folder / self.frame.name[index])

    records = [{"name": name} for name in names]
    return {
        "opened": (range(COUNT), lambda n: int(Path(folder, f"{n}.txt").read_text())),
        "item": (paths, read_in_c),
        "record": (
            records,
            lambda r: read_in_c(f"{folder}/{r['name']}"),
        ),
        "list": (range(COUNT), lambda index: read_in_c(paths[index])),
        "frame": (Photos(), None),
        "stream's parts": (tfmpload.Stream(paths, lambda path: [read_in_c(path)]), None),
        "stream's items": (tfmpload.Stream([0], lambda _: paths), read_in_c),
    }[kind]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="calls libc")
@pytest.mark.parametrize(
    "kind", ["opened", "item", "record", "list", "frame", "stream's parts", "stream's items"]
)
def test_a_rewritten_file_reaches_the_next_pass(make_loader, paths, kind):
    loader = make_loader(*loading(kind, paths), batch_size=2, num_workers=1, capacity=6)
    for number, read in [(22, values), (333, next)]:  # After a whole pass, and after a look.
        read(iter(loader))
        if read is next or "stream" not in kind:  # A stream is not read beyond its end.
            wait_until(lambda: is_idle(loader))
        Path(paths[0]).write_text(str(number))
        assert values(loader) == [number] + [1] * (COUNT - 1)


def test_an_hdf5_file_that_load_opens_for_each_item(make_loader, tmp_path):
    import h5py

    def load(item):
        with h5py.File(tmp_path / "data.h5") as file:
            return file["values"][item]

    loader = make_loader(range(2), load, batch_size=2, num_workers=1)
    for count in (2, 3):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["values"] = np.full(count, count)
        assert values(loader) == [count] * 2
        wait_until(lambda: is_idle(loader))


def test_a_file_that_is_rewritten_while_a_worker_still_holds_its_old_text(
    make_loader, paths, tmp_path
):
    has_read, may_end = tmp_path / "has-read", tmp_path / "may-end"
    path = Path(paths[3])

    def load(item):
        if (tfmpload.sample_info().epoch, item) != (1, 3):
            return 1
        value = int(path.read_text())  # No earlier sample has read this file.
        os.makedirs(has_read, exist_ok=True)
        wait_until(may_end.exists)
        return value

    loader = make_loader(range(4), load, batch_size=1, num_workers=1, capacity=4)
    list(loader)
    wait_until(has_read.exists)
    path.write_text("22")
    first = values(itertools.islice(batches := iter(loader), 1))
    may_end.touch()
    assert first + values(batches) == [1, 1, 1, 22]


def test_unchanged_files_and_those_that_load_writes_keep_the_read_ahead(make_loader, paths, log):
    def load(path):
        log.add(f"{tfmpload.sample_info().epoch} {path}")
        (scratch := Path(f"{path}.scratch")).write_text(Path(path).read_text())
        value = int(scratch.read_text())
        scratch.unlink()
        return value

    loader = make_loader(paths, load, batch_size=2, num_workers=1, capacity=3)
    for _ in range(3):
        list(loader)
        wait_until(lambda: is_idle(loader))
    assert f"3 {paths[0]}" in log.lines() and len(set(log.lines())) == len(log.lines())
