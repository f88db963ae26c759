"""What `Cached` and `preload` keep on disk follows each change, and is reused without one."""

import dataclasses
import functools
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, wait_until

import tfmpload
from tfmpload import Cached, Loader

COUNT, CHANGED = 40, 13  # Neither of the two checks this item by loading it again.
NAMES = [f"{number}.pgm" for number in range(COUNT)]
PATHS = [f"data/{name}" for name in NAMES]


def write(path, value):
    """An image of one pixel. The file's size stays, and its time changes on any file system."""
    Path(path).write_bytes(b"P5 1 1 255\n" + bytes([value]))
    os.utime(path, (1e9 + value, 1e9 + value))


def read(path):
    return Path(path).read_bytes()[-1]


def read_natively(path):
    import cv2

    return int(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[0, 0])


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for number, path in enumerate(PATHS):
        write(path, number)


def cached_run(source, load, directory="cache", **options):
    """The items, and how many of them were not in the cache."""
    cached, options = Cached(source, load, directory=directory), {"num_workers": 0, **options}
    with Loader(cached, batch_size=len(cached), capacity=1, **options) as loader:
        items = loader.get_batch().tolist()
        rate = loader.stats()["cache_hit_rate"] if not options["num_workers"] else None
    return items, None if rate is None else round((1 - rate) * len(items))


def preload_run(source, load):
    """The same, where a rebuild loads all."""
    before = os.path.exists("kept.h5") and os.stat("kept.h5").st_ino
    items = list(tfmpload.preload(source, load, path="kept.h5", num_workers=0))
    return items, 0 if os.stat("kept.h5").st_ino == before else len(items)


both = pytest.mark.parametrize("run", [cached_run, preload_run])


@dataclasses.dataclass(slots=True)
class Photo:
    path: Path


class Photos:
    def __init__(self, read):
        self.paths, self.read = list(PATHS), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def table(library):
    module = pytest.importorskip(library)
    if library == "datasets":
        return module.Dataset.from_dict({"path": PATHS})
    return (module.table if library == "pyarrow" else module.DataFrame)({"path": PATHS})


def in_thread(number):
    with ThreadPoolExecutor() as threads:
        return threads.submit(read, f"data/{number}.pgm").result()


async def awaited(number):
    return read(f"data/{number}.pgm")


ONE_FILE = {
    "path": lambda: (PATHS, read_natively),
    "array": lambda: (np.array(PATHS), read_natively),
    "bytes": lambda: (np.array(PATHS, "S"), lambda path: read_natively(path.decode())),
    "record": lambda: ([{"files": [p]} for p in PATHS], lambda r: read_natively(r["files"][0])),
    "dataclass": lambda: ([Photo(Path(p)) for p in PATHS], lambda photo: read_natively(photo.path)),
    "structured": lambda: (np.array(PATHS, [("path", "U20")]), lambda r: read_natively(r["path"])),
    "pandas": lambda: (table("pandas"), lambda row: read_natively(row["path"])),
    "polars": lambda: (table("polars"), lambda row: read_natively(row["path"][0])),
    "arrow": lambda: (table("pyarrow"), lambda row: read_natively(row["path"])),
    "hugging face": lambda: (table("datasets"), lambda row: read_natively(row["path"])),
    "name in a folder": lambda: (NAMES, lambda name: read_natively(os.path.join("data", name))),
    "opened": lambda: (range(COUNT), lambda number: read(f"data/{number}.pgm")),
    "index into paths": lambda: (range(COUNT), lambda number: read(PATHS[number])),
    "opened by the source": lambda: (Photos(read), int),
    "in a thread": lambda: (range(COUNT), in_thread),
    "async": lambda: (range(COUNT), awaited),
    "inner cache": lambda: (Cached(PATHS, read_natively, directory="inner"), int),
}


@pytest.mark.slow
@both
@pytest.mark.parametrize("kind", ONE_FILE)
def test_a_change_to_one_file_is_followed_and_cached_loads_only_that_item(run, kind):
    items = list(range(COUNT))
    assert run(*ONE_FILE[kind]())[0] == items
    assert run(*ONE_FILE[kind]()) == (items, 0)
    for items[CHANGED] in (200, 201):
        write(PATHS[CHANGED], items[CHANGED])
        found, loaded = run(*ONE_FILE[kind]())
        assert found == items
        assert loaded == 1 + (kind == "inner cache") or run is preload_run
        assert run(*ONE_FILE[kind]()) == (items, 0)
    assert run is preload_run or len(os.listdir("cache")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 4])
def test_workers_note_each_items_own_files(threads):
    load, items = ONE_FILE["opened"]()[1], list(range(COUNT))
    assert cached_run(range(COUNT), load, num_workers=2, threads_per_worker=threads)[0] == items
    assert tfmpload.preload(range(COUNT), load, path="kept.h5", num_workers=2)[:] == items
    assert tfmpload.preload(range(COUNT), load, path="kept.h5", num_workers=2)[:] == items
    write(PATHS[CHANGED], 200)
    items[CHANGED] = 200
    assert cached_run(range(COUNT), load) == (items, 1)
    assert preload_run(range(COUNT), load) == (items, COUNT)


@both
@pytest.mark.parametrize(
    "make",
    [
        lambda: (range(COUNT), lambda number: read_natively(PATHS[number])),
        lambda: (range(COUNT), lambda number: read_natively(f"data/{NAMES[number]}".strip())),
        lambda: (Photos(read_natively), int),
        lambda: (Cached(PATHS, read_natively), int),
    ],
    ids=["paths", "names", "source", "cache in memory"],
)
def test_a_file_in_a_list_of_the_codes_is_followed_whatever_reads_it(run, make):
    assert run(*make())[0][CHANGED] == CHANGED
    assert run(*make())[1] == 0 or isinstance(make()[0], Cached)
    write(PATHS[CHANGED], 200)
    assert run(*make())[0][CHANGED] == 200


LIBRARIES = ["pandas", "polars", "pyarrow", "datasets"]


class Listed:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return read_natively(self.rows["path"][index])


@pytest.mark.slow
@both
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("holder", ["source", "load"])
def test_so_is_one_in_a_table_of_the_codes(run, library, holder):
    def make():
        listed = Listed(table(library))
        return (listed, int) if holder == "source" else (range(COUNT), listed.__getitem__)

    assert run(*make())[0][CHANGED] == CHANGED
    assert run(*make())[1] == 0
    write(PATHS[CHANGED], 200)
    assert run(*make())[0][CHANGED] == 200


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "hugging face"])
def test_the_file_of_a_row_that_is_not_stored_makes_no_other_stale(kind):
    assert Cached(*ONE_FILE[kind](), directory="cache")[0] == 0
    write(PATHS[CHANGED], 200)
    assert cached_run(*ONE_FILE[kind]())[1] == COUNT - 1


def from_hdf5(number):
    import h5py

    with h5py.File(f"data/{number}.h5") as file:
        return file.attrs["value"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_hdf5_file_that_load_opens_is_followed(num_workers):
    """A worker imports h5py only as it loads its first item."""
    import h5py

    def store(number, value):
        with h5py.File(f"data/{number}.h5", "w") as file:
            file.attrs["value"] = value
        os.utime(f"data/{number}.h5", (value, value))

    for number in range(8):
        store(number, number)
    assert cached_run(range(8), from_hdf5, num_workers=num_workers)[0] == list(range(8))
    store(0, 200), store(6, 201)
    assert cached_run(range(8), from_hdf5) == ([200, 1, 2, 3, 4, 5, 201, 7], 2)


@both
def test_a_rewritten_array_is_followed(run):
    zarr = pytest.importorskip("zarr")
    array, items = zarr.zeros(COUNT, store="z", chunks=(4,), dtype="i8"), np.arange(COUNT)
    for changed in (slice(None), slice(None), CHANGED):
        items[changed] += 1
        array[changed] = items[changed]
        assert run(zarr.open_array("z"), int)[0] == items.tolist()
        assert run(zarr.open_array("z"), int)[1] == 0


@both
def test_a_file_that_load_reads_once_and_keeps_is_followed_for_all_items(run):
    def items():
        labels = functools.cache(lambda: Path("labels.txt").read_text())
        return run(range(COUNT), lambda number: read(PATHS[number]) + int(labels()[number]))[0]

    Path("labels.txt").write_text("0" * COUNT)
    assert items() == list(range(COUNT))
    Path("labels.txt").write_text("0" * CHANGED + "5" + "0" * COUNT)
    assert items()[CHANGED] == CHANGED + 5


@both
def test_a_file_that_appears_or_goes_is_followed(run):
    def load(number):
        try:
            return read(f"data/{number}.mask")
        except FileNotFoundError:
            return -1

    assert set(run(range(COUNT), load)[0]) == {-1}
    write(f"data/{CHANGED}.mask", 9)
    assert run(range(COUNT), load)[0][CHANGED] == 9
    os.remove(f"data/{CHANGED}.mask")
    assert set(run(range(COUNT), load)[0]) == {-1}


@both
def test_a_folder_that_load_lists_is_followed(run):
    clips = [f"clips/{number}" for number in range(COUNT)]
    for clip in clips:
        os.makedirs(clip)

    def load(clip):
        return len(list(Path(clip).glob("*.pgm")))

    assert run(clips, load)[0] == run(clips, load)[0] == [0] * COUNT
    write(f"{clips[CHANGED]}/0.pgm", 0)
    assert run(clips, load)[0][CHANGED] == 1


@both
def test_a_change_to_one_row_of_a_database_or_an_open_hdf5_file_is_followed(run):
    h5py = pytest.importorskip("h5py")

    def query(number):
        with closing(sqlite3.connect("rows.db")) as database:
            return database.execute("select count(*) from t where n = ?", [number]).fetchone()[0]

    for value in (0, 1):
        with closing(sqlite3.connect("rows.db")) as database, database:
            database.execute(f"insert into t values ({CHANGED})" if value else "create table t (n)")
        os.utime("rows.db", (value, value))
        assert run(range(COUNT), query)[0][CHANGED] == value
    for value in (0, 1):
        with h5py.File("rows.h5", "w") as file:
            file["x"] = value * (np.arange(COUNT) == CHANGED)
        os.utime("rows.h5", (value, value))
        with h5py.File("rows.h5") as file:
            assert run(file["x"], int)[0][CHANGED] == value


def sized(number):
    return number + int(os.environ["TEST_SIZE"])


@both
def test_a_change_that_every_item_shows_is_followed_whatever_caused_it(run, monkeypatch):
    for size in (1, 2, 1):
        monkeypatch.setenv("TEST_SIZE", str(size))
        assert run(range(COUNT), sized) == (list(range(size, COUNT + size)), COUNT)
        assert run(range(COUNT), sized)[1] == 0


@both
def test_a_new_version_of_a_library_is_followed(run, monkeypatch):
    def load(number):
        return np.cbrt(number**3)

    assert run(range(COUNT), load)[0] == pytest.approx(range(COUNT))
    monkeypatch.setattr(np, "cbrt", np.negative)  # A library counts only by its name.
    assert run(range(COUNT), load)[0] == [-(number**3) for number in range(COUNT)]


def test_it_is_followed_beside_a_value_that_differs_each_time(monkeypatch):
    def load(number):
        return {"size": sized(number), "nonce": os.urandom(8)}

    def items(size):
        monkeypatch.setenv("TEST_SIZE", size)
        return list(Cached(range(COUNT), load, directory="cache"))

    assert items("1") == items("1")
    assert [item["size"] for item in items("2")] == list(range(2, COUNT + 2))


@pytest.mark.slow
def test_workers_find_such_a_change_and_go_on_in_one_file(monkeypatch, caplog):
    for size in (1, 2):
        monkeypatch.setenv("TEST_SIZE", str(size))
        items, _ = cached_run(range(COUNT), sized, num_workers=2, shuffle=True)
        assert sorted(items) == list(range(size, COUNT + size))
    assert wait_until(lambda: "now load differently" in caplog.text)
    assert cached_run(range(COUNT), sized)[1] == 0 and len(os.listdir("cache")) == 2


def test_the_items_that_each_run_has_added_are_checked(monkeypatch):
    for size, numbers in [("1", range(30, COUNT)), ("2", range(30))]:
        monkeypatch.setenv("TEST_SIZE", size)
        list(map(Cached(range(COUNT), sized, directory="cache").__getitem__, numbers))
    assert cached_run(range(COUNT), sized)[0] == list(range(2, COUNT + 2))


def test_two_jobs_that_disagree_each_keep_their_own_items(monkeypatch):
    jobs = {size: Cached(range(COUNT), sized, directory="cache") for size in (1, 2, 3)}
    for number in [*range(COUNT)] * 2:
        for size, job in jobs.items():
            monkeypatch.setenv("TEST_SIZE", str(size))
            assert job[number] == number + size
    assert len(os.listdir("cache")) < 8


@both
def test_a_load_that_fails_for_now_leaves_what_is_stored_in_use(run, monkeypatch):
    monkeypatch.setenv("TEST_SIZE", "0")
    run(range(COUNT), sized)
    monkeypatch.delenv("TEST_SIZE")  # As if its server were down.
    assert run(range(COUNT), sized) == (list(range(COUNT)), 0)


@both
def test_what_is_no_input_makes_nothing_stale(run, tmp_path):
    settings = {
        "log": "data/log.txt",
        "arguments": ["data/log.txt"],
        "rng": np.random.default_rng(),
    }

    def load(item):
        number, label = item
        with open(settings["log"], "a") as log:
            print(label, settings["rng"].random(), file=log)
        shutil.copy(PATHS[number], scratch := f"{number}.tmp")
        value = read(scratch)
        os.remove(scratch)
        return value

    source = [(number, "cat") for number in range(COUNT)]
    run(source, load)
    Path("cat").touch()
    settings["rng"] = np.random.default_rng()
    assert run(source, load) == (list(range(COUNT)), 0)


def test_what_the_main_thread_reads_meanwhile_is_no_input():
    began, has_read = threading.Event(), threading.Event()

    def load(number, events=(began.set, has_read.wait)):
        return [event() for event in events] and number

    cached = Cached(range(COUNT), load, directory="cache")
    with ThreadPoolExecutor() as threads:
        item = threads.submit(cached.__getitem__, 0)
        began.wait()
        read(PATHS[0])
        has_read.set()
        assert item.result() == 0
    assert PATHS[0].encode() not in next(Path("cache").iterdir()).read_bytes()


def test_a_layers_configuration_counts_and_its_name_does_not(run_forked):
    script = """
        import os, keras, numpy as np, tfmpload

        def last(most):
            layer = keras.Sequential([keras.layers.ReLU(max_value=most)])
            layer.build((1,))
            load = lambda number: np.asarray(layer(np.float32([number])))
            items = list(tfmpload.Cached(range(9), load, directory="cache"))
            return int(items[-1][0]), len(os.listdir("cache"))

        print([last(most) for most in (7.0, 7.0, 6.0)])
    """
    assert run_forked(script).stdout == "[(7, 1), (7, 1), (6, 2)]\n"


@pytest.mark.slow
def test_a_fixed_compose_is_reused_in_each_run(run_script, monkeypatch):
    pytest.importorskip("albumentations")
    script = """
        import os, sys
        sys.modules["torch"] = None  # It is slow to import.
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as A, numpy as np, tfmpload

        fixed = A.Compose([A.Resize(4, 4), A.Normalize()], bbox_params=A.BboxParams("coco"))
        load = lambda n: fixed(image=np.full((8, 8, 3), n, "u1"), bboxes=[])["image"]
        list(tfmpload.Cached(range(8), load, directory="cache"))
        tfmpload.preload(range(8), load, path="kept.h5", num_workers=0)
    """
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        assert "rebuilt" not in run_script(script).stderr
    assert len(os.listdir("cache")) == 1


def test_cached_says_how_much_room_the_superseded_files_take(caplog):
    def fill(size):
        return list(Cached(range(10), lambda _: np.zeros(size, "u1"), directory="cache"))

    fill(200_000), fill(200_000)
    assert not caplog.text
    fill(100_000), fill(100_000)
    assert len(caplog.records) == 1 and "Superseded" in caplog.text and "take 2 MB" in caplog.text
    fill(1)
    assert "take 3 MB" in caplog.text


@pytest.fixture
def in_format_1(monkeypatch):
    """A source and a `load` whose files of format 1 are in place, but for the fingerprint."""
    os.mkdir("cache")
    shutil.copy(FIXTURES / "cache-format-1-range.bin", "cache/fixture.1.tfmpload-cache")
    shutil.copy(FIXTURES / "preload-format-1-range.h5", "kept.h5")
    for module in ("directory", "preload"):
        name = f"tfmpload.preloading.{module}.released_fingerprint"
        monkeypatch.setattr(name, lambda *_: "fixture")
    return NAMES, lambda name: read(os.path.join("data", name))


@both
def test_a_file_of_format_1_is_reused_until_one_file_is_newer(run, in_format_1):
    assert run(*in_format_1) == (list(range(COUNT)), 0)
    write(PATHS[CHANGED], 200)
    os.utime(PATHS[CHANGED], (4e9, 4e9))
    assert run(*in_format_1)[0][CHANGED] == 200
    assert run(*in_format_1)[1] == 0


@both
def test_a_newer_file_is_also_found_in_a_table(run, in_format_1):
    write(PATHS[CHANGED], 200)
    os.utime(PATHS[CHANGED], (4e9, 4e9))
    assert run(*ONE_FILE["polars"]())[0][CHANGED] == 200


@both
def test_a_file_of_format_1_is_left_after_a_change_that_every_item_shows(run, in_format_1):
    for number, path in enumerate(PATHS):
        write(path, number + 1)
    assert run(*in_format_1) == (list(range(1, COUNT + 1)), COUNT)
    assert run(*in_format_1)[1] == 0


def test_a_partly_filled_file_of_format_1_is_completed_in_a_new_one(in_format_1):
    os.truncate(path := "cache/fixture.1.tfmpload-cache", os.path.getsize(path) - 16 * 10)
    before = Path(path).read_bytes()
    assert cached_run(*in_format_1) == (list(range(COUNT)), 10)
    assert cached_run(*in_format_1) == (list(range(COUNT)), 0)
    assert Path(path).read_bytes() == before
