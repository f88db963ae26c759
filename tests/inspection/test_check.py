"""`check` finds every fault in one pass, and its report says what to do."""

import html
import os
import re
import shutil
import signal
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from support import noisy, saved, wait_until, worker_processes

import tfmpload
from tfmpload import Mix, Pack, Pad, Stream, check

FAULTS = ["truncated", "empty", "grey", "cmyk", "size", "crash", "hang"]


def decode(path):
    if path.endswith("crash.jpg"):
        os.kill(os.getpid(), signal.SIGKILL)
    if path.endswith("hang.jpg"):
        time.sleep(3600)
    pixels = np.asarray(Image.open(path), np.float32)
    with np.errstate(invalid="ignore"):
        return (pixels - pixels.mean()) / pixels.std()


def augmented(item):
    return tfmpload.random_flip(decode(item[0])) + np.float32(np.random.rand()), item[1]


def plain(item):
    return decode(item[0]), item[1]


@pytest.fixture
def photos(tmp_path):
    draw = np.random.default_rng(0)

    def save(name, mode="RGB", size=48, scale=255):
        (path := tmp_path / f"{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(draw.random((size, 48, 3)) * scale)).convert(mode).save(path)
        return path

    for number in range(24):
        save(f"{'train' if number < 20 else 'valid'}/{'ab'[number % 2]}/{number}")
    for name in ("crash", "hang", "empty", "truncated"):
        data = (path := save(f"train/a/{name}")).read_bytes()
        path.write_bytes({"empty": b"", "truncated": data[: len(data) // 2]}.get(name, data))
    save("train/a/!grey", "L")  # It is the first of all.
    save("train/b/cmyk", "CMYK")
    save("train/b/size", size=40)
    save("train/b/<b>black$1$", scale=0)
    shutil.copy(tmp_path / "train/a/2.jpg", tmp_path / "train/a/twin.jpg")
    shutil.copy(tmp_path / "train/b/3.jpg", tmp_path / "valid/b/leak.jpg")
    return [tfmpload.class_folders(tmp_path / name)[:2] for name in ("train", "valid")]


@pytest.mark.slow
def test_every_fault_in_a_folder_of_photos_is_found_in_one_pass(make_loader, photos):
    (paths, _), (valid_paths, _) = photos
    train = make_loader(photos[0], augmented, batch_size=2, drop_remainder=True, timeout=3)
    status, before = saved(train), set(worker_processes())
    report = check(train, make_loader(photos[1], plain, batch_size=4, num_workers=0))

    def names(indices, among=paths):
        return [os.path.basename(among[index])[:-4].strip("!") for index in indices]

    errors = dict(zip(names(e.index for e in report.errors), report.errors, strict=True))
    assert sorted(errors) == sorted(FAULTS)
    assert "shape (48, 48); the others have (48, 48, 3)" in str(errors["grey"])
    assert "kills its worker" in str(errors["crash"]) and "truncated" in str(errors["truncated"])
    assert isinstance(errors["hang"], tfmpload.SampleTimeout)
    assert names(report.not_finite) == ["<b>black$1$"]
    assert list(map(names, report.duplicates)) == [["2", "twin"]]
    [(indices, other, theirs)] = report.overlap
    assert (names(indices), other, names(theirs, valid_paths)) == (["3"], 0, ["leak"])
    image, label = report.leaves.values()
    assert image.dtype == "float32" and -5 < image.min < 0 < image.max < 6 and image.counts is None
    assert image.shapes == {(48, 48, 3): 22, (48, 48): 1, (48, 48, 4): 1, (40, 48, 3): 1}
    assert (label.min, label.max, label.counts) == (0, 1, {0: 12, 1: 13})

    headline, remedy, *_ = str(report).splitlines()
    assert headline == (
        "Checked 29 samples: 7 errors, 1 with NaN or infinity, 1 duplicate, "
        "1 also in another loader."
    )
    assert remedy.endswith(f"loader.exclude({report.bad})") and len(report.bad) == 8
    page = report._repr_html_()
    assert html.escape("<b>black$1$.jpg") in page and "<b>black" not in page
    assert saved(train) == status and not train.errors
    wait_until(lambda: set(worker_processes()) <= before)

    train.exclude(report.bad)
    assert all(np.isfinite(images).all() for images, _ in train)
    assert str(check(train)).startswith("Checked 21 samples, leaving out 8 excluded: 1 duplicate.")


def test_the_profile_has_the_users_functions_first_and_none_of_ours(make_loader):
    def fetch(item):
        time.sleep(0.2 if item == 7 else 0.01)
        return item

    def load(item):
        return tfmpload.random_flip(np.full((4, 4), fetch(item))), tfmpload.rng().random()

    report = check(make_loader(range(20), load, batch_size=5))
    names = [re.sub(r" \(test_check.py:\d+\)", "", each.name) for each in report.profile]
    assert names[:3] == ["load", "fetch", "time.sleep"] and "tfmpload" not in " ".join(names)
    assert not [name for name in names if "namedtuple" in name or "_replace" in name]
    assert [each.is_own for each in report.profile[:3]] == [True, True, False]
    assert report.profile[2].share > 0.5 and report.seconds > 0.39
    assert report.slowest[0].index == 7 and report.slowest[0].seconds >= 0.19
    assert str(report).startswith("Checked 20 samples: no fault found.\n\n")


def ragged(item):
    if item == 3:
        raise OSError("no such text")
    return np.zeros((2, 2), np.float32) if item == 9 else np.float32([item % 12] * (1 + item % 12))


@pytest.mark.parametrize("collate", [Pad(), Pack(8), lambda rows: np.concatenate(rows)[None]])
def test_samples_of_many_sizes_are_held_to_what_their_collate_takes(make_loader, collate):
    report = check(make_loader(range(14), ragged, batch_size=4, collate=collate, num_workers=0))
    assert [error.index for error in report.errors] == [3, 9]
    assert report.duplicates == [[0, 12], [1, 13]]
    [leaf] = report.leaves.values()
    assert (leaf.min, leaf.max, sum(leaf.shapes.values())) == (0, 11, 12)


def test_batches_that_are_made_whole(make_loader):
    def load(items):
        if 5 in items:
            raise OSError("bad")
        return np.float32([[np.inf if item == 2 else item % 10] for item in items])

    report = check(make_loader(range(11), load, batch_size=4, load_batches=True, num_workers=0))
    assert (report.bad, report.not_finite, report.duplicates) == ([2, 5], [2], [[0, 10]])
    ready = [np.zeros(3), np.zeros(2, int), np.ones(4), np.zeros(3)]
    report = check(make_loader(ready, batch_size=None, num_workers=0))
    assert (report.bad, report.duplicates) == ([1], [[0, 3]])

    def collate(rows):
        return np.array(rows) if 1 not in rows else 1 / 0

    report = check(make_loader(range(6), batch_size=2, collate=collate, num_workers=0))
    assert [error.index for error in report.errors] == [[0, 1]] and not report.bad
    assert report.samples == 6 and "A whole batch" in str(report)


@pytest.mark.parametrize(
    ("source", "load", "options"),
    [
        (range(9), lambda n: np.full(n + 1, n), {"batch_size": 1}),
        (range(9), lambda n: np.full(1 + n // 3, n), {"batch_size": 3}),
        ([0.5, 1, 2, 3, 4], None, {"batch_size": 2}),
        ([[1.5], [2, 3], [], [4.5]], None, {"batch_size": 1, "collate": Pad()}),
        (range(9), noisy, {"batch_size": 4, "sampler": tfmpload.Weighted([9] + [1] * 8, 40)}),
        (np.arange(9.0), None, {"batch_size": 4, "shard": (1, 2), "num_workers": None}),
    ],
)
def test_what_the_loader_takes_is_no_fault(make_loader, source, load, options):
    report = check(make_loader(source, load, **{"num_workers": 0, **options}))
    assert "no fault found" in str(report) and report.samples >= len(source)


def test_nan_is_found_among_the_entries_of_a_sparse_row(make_loader):
    matrix = scipy.sparse.csr_array(np.diag([1.0, np.nan, 3.0]))
    report = check(make_loader(matrix, batch_size=2, num_workers=0))
    assert report.not_finite == [1] and report.leaves["values"].max == 3


def test_splits_by_index_overlap_only_where_their_samples_do(make_loader):
    def split(rows, **options):
        return make_loader(
            range(len(rows)), rows.__getitem__, batch_size=2, num_workers=0, **options
        )

    assert check(split(np.arange(6.0)), split(np.arange(5.0, 9))).overlap == [([5], 0, [0])]
    rows = np.arange(6.0)
    assert not check(split(rows, sampler=[0, 1, 2]), split(rows, sampler=[3, 4, 5])).overlap


def test_an_endless_mix_needs_a_limit_and_names_its_samples_for_exclude(make_loader, log):
    def read(part):
        yield from range(10 * part, 10 * part + 4)
        raise OSError("cut short")

    def load(item):
        log.add(item)
        return 1 / (item - 11), item % 2

    loader = make_loader(Mix([range(100, 200), Stream([1, 2], read)]), load, batch_size=4)
    with pytest.raises(ValueError, match="Pass limit"):
        check(loader)
    report = check(loader, limit=14)
    assert report.samples == 14 and report.bad == [(1, (0, 1))] and "cut short" in str(report)
    assert sum(report.leaves["part 1"].counts.values()) == 13 and len(set(log.lines())) == 14
    loader.exclude(report.bad)
    assert not check(loader, limit=14).bad
    with pytest.raises(TypeError, match="check takes a Loader"):
        check(range(3))


@pytest.mark.slow
def test_it_keeps_under_100_bytes_for_each_sample(make_loader):
    def peak(samples):
        loader = make_loader(range(samples), batch_size=250, num_workers=1, capacity=2)
        tracemalloc.start()
        try:
            check(loader)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(250)
    assert (peak(40_000) - peak(10_000)) / 30_000 < 100
