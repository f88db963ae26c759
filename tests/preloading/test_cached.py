"""`Cached` loads each item once, shares it, and never gives a wrong one."""

import collections
import gc
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from optional import needs_posix
from support import FIXTURES, ROOT, TESTS, as_bytes, environment, wait_until

import tfmpload
from tfmpload import Cached, Loader, Mix

SHUFFLED = {"batch_size": 8, "shuffle": True, "seed": 0}
STORED = {
    1: "b381ec404b57a65cff0563a4f90400ee.1.tfmpload-cache",
    2: "b381ec404b57a65cff0563a4f90400ee-0.2.tfmpload-cache",
}


def decoder(log):
    path, held = log.path, np.random.default_rng()

    def decode(item):
        with open(path, "a") as file:
            print(item, file=file)
        noise = np.random.rand() + random.random() + tfmpload.rng().random() + held.random()
        return {"image": np.full((32, 32), item + noise), "name": f"n{item}"}

    return decode


def plain(log):
    path = str(log.path)

    def decode(item):
        with open(path, "a") as file:
            print(item, file=file)
        return np.full(1000, item)

    return decode


def augment(sample):
    sample["image"] += np.random.rand() + random.random() + tfmpload.rng().random()
    return sample


def is_whole(cached):
    return all((cached[index] == index).all() for index in range(len(cached)))


@pytest.mark.slow
def test_a_hit_or_a_miss_changes_no_byte_and_the_augmentation_stays_fresh(make_loader, log):
    def epochs(num_workers, **options):
        cached = Cached(range(40), decoder(log), **options)
        loader = make_loader(cached, augment, num_workers=num_workers, **SHUFFLED)
        return [list(loader) for _ in range(3)]

    uncached = epochs(0, max_bytes=0)
    assert len({batch["image"][0, 0, 0] for epoch in uncached for batch in epoch}) == 15
    for cached in (epochs(0), epochs(2), epochs(2, max_bytes=100_000)):
        assert list(map(as_bytes, cached)) == list(map(as_bytes, uncached))


def test_nothing_runs_up_front_and_new_workers_find_what_others_have_loaded(make_loader, log):
    cached = Cached(range(40), plain(log))
    assert len(cached) == 40 and not log.lines()
    with make_loader(cached, **SHUFFLED) as loader:
        list(loader)
    assert set(log.numbers()) == set(range(40))
    log.path.write_text("")
    loader = make_loader(cached, **SHUFFLED)
    assert len(list(loader)) == 5 and is_whole(cached) and not log.lines()
    assert wait_until(lambda: loader.stats()["cache_hit_rate"]) == 1
    assert loader.stats()["cache_bytes"] >= 40 * 8000


def test_a_full_cache_keeps_what_it_has_and_loads_the_rest_each_time(make_loader, log):
    loader = make_loader(Cached(range(40), plain(log), max_bytes=85e3), batch_size=8, num_workers=0)
    assert loader.stats()["cache_hit_rate"] is None
    assert as_bytes(loader) == as_bytes(loader)
    assert log.numbers() == [*range(40), *range(10, 40)]
    assert loader.stats()["cache_hit_rate"] == 10 / 80
    assert 80_000 < loader.stats()["cache_bytes"] <= 85_000


def test_threads_share_it_and_keep_rng_exact(make_loader, caplog):
    def batches(**options):
        cached = Cached(range(200), lambda item: tfmpload.rng().random())
        loader = make_loader(cached, lambda x: x + tfmpload.rng().random(), **SHUFFLED, **options)
        return as_bytes([*loader, *loader])

    assert batches(num_workers=1, threads_per_worker=8) == batches(num_workers=0)
    assert not caplog.records


def test_it_works_under_a_sampler_a_shard_and_a_mix():
    cached = Cached(range(12), float)
    for make, options in [
        (lambda source: source, {"sampler": tfmpload.Balanced([0] * 9 + [1] * 3), "shard": (1, 2)}),
        (lambda source: Mix([source, source], [2, 1]), {"shuffle": True}),
    ]:
        options |= {"batch_size": 4, "seed": 0, "num_workers": 0}
        assert as_bytes(Loader(make(cached), **options)) == as_bytes(
            Loader(make(range(12)), float, **options)
        )


def test_errors_and_statuses_go_by_the_source_behind_it():
    names = ["a/1.jpg", "a/0.jpg"]
    loader = Loader(Cached(names, lambda name: 1 / int(name[2])), batch_size=2, num_workers=0)
    with pytest.raises(tfmpload.SampleError, match=r"sample 1 \('a/0.jpg'\) raised ZeroDiv"):
        loader.get_batch()
    with pytest.raises(tfmpload.StatusError, match="another order"):
        loader.set_status(Loader(sorted(names), batch_size=2).get_status())


def test_a_named_tuple_from_a_closure_keeps_its_class(make_loader):
    Pair = collections.namedtuple("Pair", "left right")
    loader = make_loader(Cached(range(4), lambda n: Pair(n, -n)), batch_size=4, num_workers=1)
    assert type(loader.get_batch()) is type(loader.get_batch()) is Pair


@needs_posix
def test_on_a_machine_without_its_maker_the_processes_agree_on_one_cache(log):
    data = pickle.dumps(Cached(range(3), log.add))
    gc.collect()
    program = (
        "import pickle, sys; c = pickle.loads(bytes.fromhex(input())); list(c); print(); input()"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parent}
    options["env"] = environment(PYTHONPATH=os.pathsep.join(map(str, [ROOT, TESTS])))
    children = [subprocess.Popen([sys.executable, "-uc", program], **options) for _ in range(2)]
    for child in children:
        child.stdin.write(data.hex().encode() + b"\n")
        child.stdin.flush()
        child.stdout.readline()
    assert [child.communicate(b"\n") and child.returncode for child in children] == [0, 0]
    assert log.numbers() == [0, 1, 2]


def test_a_directory_is_completed_by_two_jobs_at_once_and_then_reused(make_loader, log, tmp_path):
    def cached():
        return Cached(range(200), plain(log), directory=tmp_path / "new" / "cache")

    half = cached()
    assert [half[index][0] for index in range(100)] == list(range(100))
    log.path.write_text("")
    jobs = [make_loader(cached(), **{**SHUFFLED, "seed": seed}).start() for seed in range(2)]
    for job in jobs:
        assert sorted(np.concatenate(list(job))[:, -1]) == list(range(200))
        job.close()
    assert set(range(100, 200)) <= set(log.numbers()) and len(set(log.numbers())) < 120
    log.path.write_text("")
    assert is_whole(cached()) and len(log.lines()) < 10  # Only those that are checked.


def test_a_changed_file_or_function_is_loaded_again_and_other_files_stay(tmp_path):
    (photo := tmp_path / "photo.txt").write_text("old")
    assert Cached([photo], Path.read_text, directory=tmp_path)[0] == "old"
    photo.write_text("newer")
    assert Cached([photo], Path.read_text, directory=tmp_path)[0] == "newer"
    assert Cached([photo], Path.read_bytes, directory=tmp_path)[0] == b"newer"
    assert len(list(tmp_path.iterdir())) == 3


def test_damage_anywhere_in_the_file_gives_no_wrong_item(log, tmp_path):
    def cached():
        return Cached(range(6), plain(log), directory=tmp_path / "cache")

    assert is_whole(cached())
    (file,) = (tmp_path / "cache").iterdir()
    good, chance = file.read_bytes(), random.Random(0)
    places = [*range(0, 250, 7), *chance.sample(range(len(good)), 10)]
    damaged = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in places]
    for data in [*damaged, *(good[:at] for at in places[::3]), chance.randbytes(len(good))]:
        file.write_bytes(data)
        assert is_whole(cached())
        loader = Loader(cached(), batch_size=6, num_workers=0)
        assert loader.get_batch()[:, -1].tolist() == list(range(6))
        assert loader.stats()["cache_hit_rate"] == 1


def test_a_worker_that_dies_in_the_middle_of_a_write_leaves_no_wrong_entry(make_loader, tmp_path):
    folder, flag = str(tmp_path / "cache"), str(tmp_path / "flag")

    def decode(item):
        if item == 5 and not os.path.exists(flag):
            Path(flag).touch()
            write = os.write

            def half(file, data):
                write(file, data[: len(data) // 2])
                os.kill(os.getpid(), 9)

            os.write = lambda file, data: (half if len(data) > 8000 else write)(file, data)
        return np.full(1000, item)

    loader = make_loader(cached := Cached(range(16), decode, directory=folder), batch_size=4)
    assert np.concatenate(list(loader))[:, -1].tolist() == list(range(16))
    assert loader.stats()["restarts"] == 1 and is_whole(cached)


@needs_posix
def test_a_full_disk_ends_the_caching_and_not_the_run(make_loader, log, tmp_path, caplog):
    def fill_the_disk():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    cached = Cached(range(20), plain(log), directory=tmp_path / "cache")
    loader = make_loader(cached, setup=fill_the_disk, batch_size=20, num_workers=1)
    for _ in range(2):
        assert loader.get_batch()[:, -1].tolist() == list(range(20))
    assert wait_until(lambda: caplog.text.count("The cache takes no more items")) == 1
    assert log.numbers().count(0) == 1 < log.numbers().count(19)


@pytest.mark.parametrize("number", STORED)
def test_a_file_of_each_format_is_reused(tmp_path, number, caplog):
    shutil.copy(FIXTURES / f"cache-format-{number}.bin", tmp_path / STORED[number])
    loader = Loader(Cached([1, 2, 3], str, directory=tmp_path), batch_size=3, num_workers=0)
    assert loader.get_batch().tolist() == ["1", "2", "3"]
    assert loader.stats()["cache_hit_rate"] == 1
    assert os.listdir(tmp_path) == [STORED[number]] and not caplog.text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda: [1], str), {}, "must have len"),
        (([1], None), {}, "load must be a function"),
        (([1], str), {"max_bytes": "1 GB"}, "max_bytes must be an integer"),
        (([1], str), {"directory": "s3://bucket/cache"}, "a local folder"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        Cached(*arguments, **options)
