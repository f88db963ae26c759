"""Another library's stream gives what it gives when iterated plainly, also across a resume."""

import itertools
import json
import queue
import random
import threading
import time

import datasets
import numpy as np
import pytest
import webdataset
from optional import needs_torch
from support import FIXTURES, saved

import tfmpload
from tfmpload import Loader, StatusError, Stream

FIXTURE = FIXTURES / "statuses-of-iterables.json"
INLINE = {"batch_size": 4, "num_workers": 0}


def items_of(batches):
    return [item for batch in batches for item in batch.tolist()]


def id_of(row):
    return int(row["id"])


def rows_in(shards):
    for shard in shards:
        yield from ({"id": number} for number in range(*shard))


def hub_stream(count=120, shards=3):
    edges = np.linspace(0, count, shards + 1).astype(int).tolist()
    parts = {"shards": list(itertools.pairwise(edges))}
    return datasets.IterableDataset.from_generator(rows_in, gen_kwargs=parts)


def with_a_random_step(draw, stream):
    n, flag = draw.randint(2, 9), draw.random() < 0.5
    other = hub_stream(30, 2).map(lambda row: {"id": -1 - row["id"]})
    return draw.choice(
        [
            lambda s: s.shuffle(seed=n, buffer_size=n * n),
            lambda s: s.shuffle(seed=n, buffer_size=2),
            lambda s: s.map(lambda row: {"id": row["id"] + 1000}),
            lambda s: s.map(lambda row, place: {"id": row["id"] + place}, with_indices=True),
            lambda s: s.map(
                lambda rows: {"id": rows["id"][::-1]},
                batched=True,
                batch_size=n,
                drop_last_batch=flag,
            ),
            lambda s: s.filter(lambda row: row["id"] % (n + 1)),
            lambda s: s.take(60 + n),
            lambda s: s.skip(n),
            lambda s: s.with_format("numpy"),
            lambda s: s.select_columns(["id"]),
            lambda s: datasets.concatenate_datasets([s, other]),
            lambda s: datasets.interleave_datasets([s, other], [0.7, 0.3], seed=n),
        ]
    )(stream)


def random_hub_stream(draw, _):
    stream = hub_stream(draw.randint(90, 160), draw.randint(1, 4))
    if draw.random() < 0.4:
        table = datasets.Dataset.from_dict({"id": range(draw.randint(90, 160))})
        stream = table.to_iterable_dataset(num_shards=draw.randint(1, 4))
    for _ in range(draw.randint(1, 3)):
        stream = with_a_random_step(draw, stream)
    if draw.random() < 0.3:
        stream.set_epoch(draw.randint(1, 3))
    return stream


def write_tars(folder):
    urls = [str(folder / f"{shard}.tar") for shard in range(3)]
    for shard, url in enumerate(urls):
        with webdataset.TarWriter(url) as tar:
            for n in range(25 * shard, 25 * shard + 25):
                tar.write({"__key__": str(n), "id": str(n)})
    return urls


def random_webdataset(draw, folder):
    n = draw.randint(2, 9)
    shards = [webdataset.SimpleShardList(write_tars(folder), seed=draw.choice([None, n]))]
    shards += draw.sample([webdataset.split_by_worker, webdataset.detshuffle(3, 3, seed=n)], n % 3)
    steps = [
        webdataset.detshuffle(n * n, n, seed=n),
        webdataset.shuffle(20, initial=10, seed=n),
        webdataset.shuffle(20, initial=10, rng=random.Random(n)),
        webdataset.select(lambda row: id_of(row) % n),
        webdataset.slice(60),
    ]
    chosen = draw.sample(steps, draw.randint(1, 3))
    return webdataset.DataPipeline(*shards, webdataset.tarfile_to_samples(), *chosen)


class Epochs:
    """Each habit keeps something from one pass to the next."""

    def __init__(self, habits, seed):
        self.habits, self.rows, self.early, self.late = habits, list(range(50)), 0, [0]
        self.numpy, self.python = np.random.default_rng(seed), random.Random(seed)
        self.array, self.lock, self.log = np.arange(50), threading.Lock(), []

    def __getstate__(self):
        return vars(self) | {"lock": self.lock if "has a lock" in self.habits else None}

    def __iter__(self):
        self.early += "counts first" in self.habits
        if "shuffles in place" in self.habits:
            self.python.shuffle(self.rows)
            self.numpy.shuffle(self.array)
        if "rotates" in self.habits:
            self.rows = self.rows[7:] + self.rows[:7]
        for row in self.rows:
            self.log.append(row)
            if "draws for each" not in self.habits or self.numpy.random() < 0.8:
                yield {"id": self.array[row] + 100 * self.early + 1000 * self.late[0]}
        self.late[0] += "counts last" in self.habits


HABITS = ["counts first", "shuffles in place", "rotates", "counts last", "draws for each"]


def random_iterable(draw, _):
    return Epochs(draw.sample(HABITS, draw.randint(1, 3)), draw.randint(0, 99))


def random_torch_dataset(draw, _):
    import torch

    class Drawn(torch.utils.data.IterableDataset):
        def __init__(self, count):
            self.count, self.generator = count, torch.Generator().manual_seed(count)

        def __iter__(self):
            return ({"id": n} for n in torch.randperm(self.count, generator=self.generator))

    return torch.utils.data.ChainDataset([Drawn(draw.randint(9, 40)) for _ in range(2)])


KINDS = [random_hub_stream, random_webdataset, random_iterable]
CASES = [(kind, seed) for kind in KINDS for seed in range(24 if kind is random_hub_stream else 10)]
CASES += [pytest.param(random_torch_dataset, seed, marks=needs_torch) for seed in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("kind, seed", CASES)
def test_a_random_pipeline_gives_its_own_epochs_from_any_batch_on(tmp_path, caplog, kind, seed):
    def source():
        return kind(random.Random(seed), tmp_path)

    plain, loader = source(), Loader(source(), id_of, **INLINE)
    batches, statuses = [], []
    for _ in range(3):
        own = []
        for batch in loader:
            own.append(batch.tolist())
            statuses.append(saved(loader))
        assert [*itertools.chain(*own)] == list(map(id_of, plain))
        batches += own
    resumed = Loader(source(), id_of, **INLINE)
    for step in random.Random(seed).sample(range(len(batches) - 3), 6):
        resumed.set_status(statuses[step])
        assert [resumed.get_batch().tolist() for _ in range(3)] == batches[step + 1 : step + 4]
        assert saved(resumed) == statuses[step + 3]
    assert not [each for each in caplog.records if each.name == "tfmpload"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_workers_give_those_epochs_too(make_loader, tmp_path, kind):
    plain, own, other = (kind(random.Random(1), tmp_path) for _ in range(3))
    expected = [id_of(row) for _ in range(3) for row in plain]
    loader = make_loader(own, id_of, batch_size=1, num_workers=2)
    head = items_of(loader.get_batch() for _ in range(len(expected) // 2))
    resumed = make_loader(other, id_of, batch_size=1, num_workers=1)
    resumed.set_status(saved(loader))
    assert head + items_of(resumed.get_batch() for _ in expected[len(head) :]) == expected


WAYS = {
    "as it is": lambda split: split,
    "endless": lambda split: Stream([0], lambda _: split, endless=True),
    "in a function": lambda split: lambda: (row for row in split),
    "in a mix": lambda split: tfmpload.Mix([lambda: iter(split)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shuffle_seed", [42, None])
def test_no_row_of_a_hugging_face_split_crosses_over(make_loader, way, shuffle_seed):
    mixed = hub_stream(400, 4).shuffle(seed=shuffle_seed, buffer_size=200)
    for split in (mixed.take(80), mixed.skip(80)):
        own = sorted(map(id_of, split))

        def load(row, split=split):  # It reaches the generator too.
            return id_of(row) + (split.info is None)

        def make(num_workers, split=split, load=load):
            options = {"batch_size": 8, "shuffle": True, "num_workers": num_workers}
            return make_loader(WAYS[way](split), load, **options)

        loader, resumed = make(0), make(1 if way == "as it is" else 0)
        rows = items_of(loader.get_batch() for _ in range(len(own) // 8 + 3))
        resumed.set_status(saved(loader))
        rows += items_of(resumed.get_batch() for _ in range(len(own) // 4 - 3))
        assert [sorted(epoch) for epoch in np.reshape(rows, (3, -1)).tolist()] == [own] * 3


def test_a_resume_on_a_split_without_a_seed_is_refused_between_epochs_too():
    one, other = (Loader(hub_stream().shuffle().skip(20), id_of, **INLINE) for _ in range(2))
    list(one)
    with pytest.raises(StatusError, match="without a seed"):
        other.set_status(saved(one))


def test_a_resume_notices_other_items_that_come_after_the_same_first_ones():
    def make(order):
        text = "".join(order)  # No list, which the status would compare by itself.
        return Loader(lambda: (f"{name}{n}" for name in text for n in range(50)), **INLINE)

    loader, other = make("abcde"), make("adcbe")
    list(itertools.islice(loader, 35))
    other.set_status(saved(loader))
    with pytest.raises(StatusError, match="now gives other items"):
        other.get_batch()


@pytest.mark.parametrize("habits", [HABITS[:1], HABITS[:3], [*HABITS[:3], "has a lock"]])
def test_passes_that_were_left_count_as_they_do_alone(habits):
    plain, loader = Epochs(habits, 0), Loader(Epochs(habits, 0), id_of, **INLINE)
    for _ in range(6):
        expected = list(map(id_of, itertools.islice(plain, 8)))
        assert items_of(itertools.islice(loader, 2)) == expected


def test_a_generator_gives_new_draws_after_a_pass_that_was_left():
    loader = Loader(Epochs(["draws for each"], 0), id_of, **INLINE)
    assert len({tuple(items_of(itertools.islice(loader, 8))) for _ in range(4)}) == 4


def test_same_each_epoch_stops_an_iterables_count():
    loader = Loader(Epochs(HABITS, 0), id_of, same_each_epoch=True, **INLINE)
    assert items_of(loader) == items_of(loader) == list(map(id_of, Epochs(HABITS, 0)))


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_the_loaders_seed_fixes_a_generator_that_has_none(make):
    class Shuffled:
        def __init__(self):
            self.own = make()

        def __iter__(self):
            self.own.shuffle(rows := list(range(40)))
            return iter(rows)

    one, other = (Loader(Shuffled(), seed=1, **INLINE) for _ in range(2))
    assert (first := items_of(one)) == items_of(other) and items_of(one) == items_of(other) != first


def test_a_seeded_generator_that_read_draws_from_is_fresh_in_each_part_and_epoch(make_loader):
    noise = np.random.default_rng(0)

    def epochs(num_workers):
        stream = Stream(
            range(3), lambda _: (n if n < 9 else noise.random() for n in map(float, range(12)))
        )
        loader = make_loader(stream, batch_size=12, seed=0, num_workers=num_workers)
        return items_of(loader) + items_of(loader)

    assert (alone := epochs(0)) == epochs(2) and len(set(alone)) == 9 + 18
    assert noise.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("batches", [2, None])
@pytest.mark.parametrize("flag", [False, 0])
def test_an_iterable_that_loads_its_rows_on_first_use_does_so_in_each_copy(batches, flag):
    class Lazy:
        def __init__(self):
            self.loaded, self.rows, self.epoch = flag, [], 0

        def __iter__(self):
            if not self.loaded:
                self.loaded, self.rows = type(flag)(20), list(range(20))
            self.epoch += flag is False
            return (row + self.epoch for row in self.rows)

    plain, loader = Lazy(), Loader(Lazy(), **INLINE)
    for _ in range(4):
        assert items_of(itertools.islice(loader, batches)) == list(plain)[: batches and 4 * batches]


def test_a_count_that_cannot_be_carried_on_is_refused():
    class Counted:
        def __init__(self):
            self.passes = []

        def __iter__(self):
            self.passes.append(None)
            return iter(range(len(self.passes), 20))

    with pytest.raises(StatusError, match="Count the epochs in a plain attribute"):
        list(Loader(Counted(), **INLINE))


@pytest.mark.slow
@needs_torch
def test_a_torch_dataset_is_told_that_it_is_the_only_worker(make_loader):
    import torch

    class Strided(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            yield from range(worker.id, 12, worker.num_workers)

    for num_workers in (0, 1):
        loader = make_loader(Strided(), batch_size=4, num_workers=num_workers)
        assert items_of(loader) == list(range(12))
    assert torch.utils.data.get_worker_info() is None


class Buffered:
    """Its state leaves out its buffer, and every other item is blank."""

    place = 0

    def __iter__(self):
        held = []
        while self.place < 400:
            self.place += 1
            held.append(self.place * (self.place % 2))
            if len(held) > 4:
                yield held.pop(0)
        yield from held

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.slow
def test_a_seek_is_not_trusted_for_one_item_that_matches():
    loader, resumed = (Loader(Buffered(), batch_size=7, num_workers=0) for _ in range(2))
    whole = list(Buffered())
    for step, _ in enumerate(itertools.islice(loader, 50), 1):
        resumed.set_status(saved(loader))
        assert items_of(resumed) == whole[7 * step :]


def test_a_state_that_holds_a_secret_stays_out_of_the_status(caplog):
    class Signed(Buffered):
        def state_dict(self):
            return {"url": "https://example.com/rows?signature=hunter2"}

    loader = Loader(Signed(), batch_size=100, num_workers=0)
    loader.get_batch()
    assert not saved(loader)["states"] and "hunter2" not in caplog.text


def unrepeatable(kind, folder):
    rows = [{"id": n} for n in range(75)]
    if kind == "in place":
        return lambda: random.shuffle(rows) or iter(rows)
    if kind == "tf.data":
        import tensorflow as tf

        return tf.data.Dataset.range(75).shuffle(75).map(lambda n: {"id": n})
    return webdataset.WebDataset(write_tars(folder), shardshuffle=False).shuffle(75)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["in place", "tf.data", "webdataset"])
def test_a_stream_that_is_not_repeatable_trains_but_gives_no_status_midway(
    make_loader, tmp_path, kind
):
    source = unrepeatable(kind, tmp_path)
    loader = make_loader(source, id_of, batch_size=5, num_workers=int(kind == "in place"))
    assert sorted(items_of(loader)) == list(range(75))
    assert loader.get_status()["epoch"] == 1
    loader.get_batch()
    with pytest.raises(StatusError, match=r"twice gave other items.*shuffle=True"):
        loader.get_status()


def test_items_with_a_fresh_time_resume_and_are_told_of(caplog):
    def stamped():
        return ({"id": n, "time": time.perf_counter()} for n in range(40))

    loader = Loader(stamped, id_of, **INLINE)
    loader.get_batch()
    loader.set_status(saved(loader))
    assert items_of(loader) == list(range(4, 40))
    assert "not the same bits" in caplog.text


def test_a_status_leaves_a_reader_of_a_shared_file_in_its_place(tmp_path):
    (path := tmp_path / "rows").write_text("".join(f"{n}\n" for n in range(9000)))
    with path.open() as file:
        loader = Loader(lambda: file.seek(0) or map(int, file), batch_size=90, num_workers=0)
        batches = iter(loader)
        first = next(batches).tolist()
        assert loader.get_status()["samples"] == 90
        assert first + items_of(batches) == list(range(9000))


def test_a_queue_loses_no_item():
    waiting = queue.SimpleQueue()
    for item in [*range(40), None]:
        waiting.put(item)
    loader = Loader(lambda: iter(waiting.get, None), **INLINE)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3] and items_of(loader) == list(range(40))


def stored_sources():
    batched = hub_stream().map(lambda rows: rows, batched=True, batch_size=7)
    return {
        "by shard": hub_stream(),
        "batched": batched,
        "shuffled": hub_stream().shuffle(seed=3, buffer_size=20),
        "taken": hub_stream().take(70),
        "generators": Epochs(["shuffles in place", "draws for each"], 5),
    }


def stored_loader(name):
    source = stored_sources()[name]
    return Loader(source, id_of, batch_size=10, num_workers=0, shuffle=True, seed=0)


@pytest.mark.parametrize("name, status, expected", json.loads(FIXTURE.read_text()))
def test_a_stored_status_gives_the_rows_that_it_always_did(name, status, expected):
    """Those without `carried` are from commit 5a0bdae."""
    loader = stored_loader(name)
    loader.set_status(status)
    rows = items_of(loader.get_batch() for _ in range(3))
    again = stored_loader(name)
    again.set_status(saved(loader))
    assert rows + items_of(again) + items_of(again) == expected
