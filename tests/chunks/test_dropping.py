"""`on_error="drop"` leaves out a batch that has no good sample, wherever that comes."""

import json
import logging
import os
import random

import numpy as np
import pytest
from support import as_bytes, is_idle, wait_until

import tfmpload

WAYS = ["rows", "misfit", "collate", "pad", "load_batches", "ready", "stream", "mix", "steered"]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "tfmpload")


def arguments(way, length, bad, batch_size):
    def load(item):
        if item in bad and way != "misfit":
            raise OSError(f"file {item} is damaged")
        return np.array([item], "f4" if item in bad else "i4")

    options = {"source": range(length), "load": load, "batch_size": batch_size, "seed": 0}
    options |= {
        "collate": {"collate": np.stack},
        "pad": {"collate": tfmpload.Pad()},
        "load_batches": {"load": lambda all: np.stack([*map(load, all)]), "load_batches": True},
        "ready": {"load": lambda item: load(item)[None], "batch_size": None},
        "stream": {"source": lambda: range(length)},
        "mix": {"source": tfmpload.Mix([range(length)], length=length)},
        "steered": {"sampler": lambda epoch: range(length)},
    }.get(way, {})
    return options | {"on_error": "drop"}


def case(way, seed):
    """The arguments, the bad samples, and the batches that are left of an epoch."""
    draw = random.Random(f"{way} {seed}")
    size = 1 if way == "ready" else draw.choice([1, 2, 8])
    length = size * draw.randint(7, 12) + 1
    batches = [range(start, min(start + size, length)) for start in range(0, length, size)]
    lost = [[0], [-1], [0, 1, 4, -2, -1]][seed % 3]
    lost = [4, -1] if way == "misfit" else lost  # The first samples say what fits.
    bad = {item for place in lost for item in batches[place]} | {draw.choice(batches[5])}
    left = [kept for batch in batches if (kept := [item for item in batch if item not in bad])]
    return arguments(way, length, bad, size), sorted(bad), left


def items(batches):
    return [np.ravel(batch).tolist() for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(6))
def test_the_other_batches_come_in_each_epoch_and_after_any_resume(make_loader, way, seed):
    options, bad, left = case(way, seed)
    loader, statuses = make_loader(**options, num_workers=0), []
    for _ in loader:
        statuses.append(json.dumps(loader.get_status()))
    assert (loader.epoch, [error.item for error in loader.errors]) == (1, bad)
    assert items(loader) == items(loader) == left
    assert items(loader.get_batch() for _ in range(2 * len(left))) == 2 * left
    for done, status in enumerate(statuses, 1) if way != "misfit" else ():
        (resumed := make_loader(**options, num_workers=0)).set_status(json.loads(status))
        assert resumed.epoch == (done == len(left))  # The last good batch ends the epoch.
        rest = [] if resumed.epoch else items(resumed)
        assert (rest, items(resumed), resumed.epoch) == (left[done:], left, 2)


@pytest.mark.parametrize("way", WAYS)
def test_workers_and_a_dataset_give_the_same(make_loader, make_dataset, way):
    options, bad, left = case(way, 2)
    assert items(make_loader(**options, num_workers=1)) == left
    dataset = make_dataset(**options)
    assert items(dataset) + items(dataset.repeat(2).prefetch(2)) == 3 * left
    assert (dataset.loader.epoch, len(dataset.loader.errors)) == (3, 3 * len(bad))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["rows", "stream", "steered"])
def test_a_dataset_is_made_where_only_bad_samples_are_left_of_the_epoch(make_loader, way):
    options = arguments(way, 3, bad := set(), 1) | {"num_workers": 0}
    (stopped := make_loader(**options)).get_batch()
    (resumed := make_loader(**options)).set_status(stopped.get_status())
    bad |= {1, 2}
    dataset = tfmpload.make_dataset(resumed)
    assert (items(dataset), items(dataset)) == ([], [[0]])


def test_max_errors_counts_dropped_batches_for_each_epoch_and_raises_in_their_turn(make_loader):
    options = arguments("rows", 4, {2, 3}, 1) | {"max_errors": 1, "num_workers": 0}
    loader = make_loader(**options)
    assert items([loader.get_batch(), loader.get_batch()]) == [[0], [1]]
    with pytest.raises(tfmpload.SampleError, match=r"(?s)sample 3.*max_errors=1"):
        loader.get_batch()
    loader = make_loader(**options, sampler=lambda epoch: [[0, 3], [3, 1]][epoch % 2])
    assert items(loader.get_batch() for _ in range(4)) == [[0], [1], [0], [1]]


@pytest.mark.parametrize("bad", [24, 31])
def test_a_dataset_reports_a_dropped_batch_no_sooner_than_a_loader(make_dataset, bad):
    """Batches that are ready reach TensorFlow in groups."""
    dataset = make_dataset(**arguments("rows", 40, {bad}, 1), num_workers=1, capacity=48)
    for count, batch in enumerate(dataset, 1):
        wait_until(lambda: is_idle(dataset.loader))
        assert items([batch]) == [[count - (count <= bad)]]
        assert len(dataset.loader.errors) == (count >= bad)
    assert count == 39


def test_the_samples_behind_a_dropped_batch_keep_their_draws(make_loader):
    def read(bad):
        def load(item):
            return np.random.rand() / (item not in bad)

        options = {"batch_size": 2, "seed": 0, "on_error": "drop", "num_workers": 0}
        return as_bytes(make_loader(range(8), load, **options))

    assert read({0, 1, 4, 5}) == read(())[1::2]


@pytest.mark.parametrize("way", ["rows", "load_batches", "stream"])
@pytest.mark.parametrize(("length", "words"), [(9, "leaves no batch"), (999, "max_errors=100")])
def test_it_raises_where_everything_fails(make_loader, make_dataset, way, length, words):
    options = arguments(way, length, range(length), 4) | {"num_workers": 0}
    for read in (make_loader(**options).get_batch, lambda: make_dataset(**options)):
        with pytest.raises(tfmpload.SampleError, match=f"(?s)is damaged.*{words}"):
            read()


def test_an_endless_stream_of_bad_samples_raises(make_loader, make_dataset):
    options = arguments("rows", 5, range(5), 2) | {"num_workers": 0}
    options["source"] = tfmpload.Stream([5], range, endless=True)
    for read in (make_loader(**options).get_batch, lambda: make_dataset(**options)):
        with pytest.raises(tfmpload.SampleError, match="is damaged"):
            read()


def test_a_shard_raises_rather_than_fall_out_of_step(make_loader):
    options = arguments("rows", 12, {2, 4, 5}, 2) | {"num_workers": 0}
    assert items(make_loader(**options, shard=(1, 2))) == [[3], [6, 7], [10, 11]]
    with pytest.raises(tfmpload.SampleError, match=r"ahead of the other shards.*'replace'"):
        list(make_loader(**options, shard=(0, 2)))


def test_a_batch_whose_samples_kill_their_workers_is_dropped(make_loader):
    def load(item):
        return item if item % 2 else os._exit(1)

    loader = make_loader(range(3), load, batch_size=1, on_error="drop", num_workers=1)
    assert items(loader) == [[1]]
