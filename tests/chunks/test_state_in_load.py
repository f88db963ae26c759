"""Code whose samples depend on its own state is refused, and so is a resume on other data."""

import itertools
import random
import time

import numpy as np
import pytest
from support import saved

import tfmpload
from tfmpload import Loader, SampleError, StatusError

INLINE = {"batch_size": 10, "num_workers": 0}


def items_of(batches):
    return [item for batch in batches for item in batch.tolist()]


class Cursor:
    place = 0

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(self.seconds)
        self.place += 1
        return self.place - 1


def with_state(kind):
    numbers, left, count = iter(range(10**4)), list(range(1000)), 0

    def counted(_):
        nonlocal count
        return (count := count + 1)

    return {
        "quick cursor": {"source": Cursor(), "on_error": "replace"},
        "slow cursor": {"source": Cursor(0.01), "num_workers": 1},
        "threads": {"source": Cursor(), "threads_per_worker": 2},
        "iterator": {"load": lambda _: next(numbers)},
        "list": {"load": lambda _: left.pop()},
        "closure": {"load": counted},
        "collate": {"collate": lambda _: np.full(1, next(numbers))},
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["quick cursor", "slow cursor", "threads", "iterator", "list", "closure", "collate"]
)
def test_state_that_changes_the_samples_raises_before_the_first_batch(make_loader, kind):
    loader = make_loader(**{"source": range(40), "batch_size": 10, **with_state(kind)})
    with pytest.raises(SampleError, match=r"depends on what was loaded before it.*had changed"):
        loader.get_batch()


def test_a_cursor_in_the_caller_works_as_alone_and_is_refused_at_a_resume():
    loader, resumed = (Loader(Cursor(), **INLINE) for _ in range(2))
    assert items_of(itertools.islice(loader, 2)) == list(range(20))
    resumed.set_status(saved(loader))
    with pytest.raises(SampleError, match=r"source\.place had changed"):
        resumed.get_batch()


def test_a_counter_a_cache_and_a_seeking_file_are_no_such_state(make_loader, tmp_path, caplog):
    (path := tmp_path / "bytes").write_bytes(bytes(range(200)))

    class Careful:
        calls, file = 0, None

        def __init__(self):
            self.cache = {}

        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.calls += 1
            self.file = self.file or path.open("rb", buffering=0)
            self.file.seek(index)
            return self.cache.setdefault(index, self.file.read(1)[0]) + np.random.rand()

    loader = make_loader(Careful(), batch_size=10)
    assert np.floor(items_of(loader) + items_of(loader)).tolist() == [*range(200)] * 2
    assert not caplog.text


def on_a_split(kind, seed):
    everything, rows = np.arange(1000), np.random.default_rng(seed).permutation(1000)[:800]
    subjects = random.Random(seed).sample("abcdefgh", 4)

    class Private:
        def __init__(self):
            self._splits = {"train": everything[rows].tolist()}

        def __len__(self):
            return 800

        def __getitem__(self, index):
            return self._splits["train"][index]

    source, load = {
        "indices": (range(800), lambda index: everything[rows[index]]),
        "private": (Private(), None),
        "subjects": (range(800), lambda index: subjects[index % 4]),
        "stream": (lambda: iter(rows), None),
        "mix": (tfmpload.Mix([range(5), Private()]), None),
    }[kind]
    return Loader(source, load, **INLINE)


@pytest.mark.parametrize("kind", ["indices", "private", "subjects", "stream", "mix"])
def test_a_resume_on_another_split_is_refused(kind):
    loader = on_a_split(kind, 1)
    loader.get_batch()
    (same := on_a_split(kind, 1)).set_status(status := saved(loader))
    assert same.get_batch().tolist() == loader.get_batch().tolist()
    with pytest.raises(StatusError, match=r"without a seed.*keep the weights"):
        (other := on_a_split(kind, 2)).set_status(status)
    assert other.global_step == 0


def test_the_digests_of_what_the_code_reaches_never_change():
    assert on_a_split("indices", 1).get_status()["reached"] == {
        "d7ef54b4": "e83916fe",
        "a79a1fca": "7c50fa82",
    }


def test_edited_code_a_moved_folder_and_a_filled_cache_are_no_other_data():
    class Photos:
        def __init__(self, folder):
            self.paths = [f"{folder}/{n}.png" for n in range(40)]
            self.cache, self.log = [None] * 40, []

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.cache[index] = index
            self.log.append(index)
            return index

    def make(photos, scales, size):
        return Loader(photos, lambda item: item + 0 * scales[0] * size[0], **INLINE)

    loader = make(photos := Photos("/data"), [0.8, 1.2], (224, 256))
    loader.get_batch()
    for source in (photos, Photos("/scratch/data")):
        (resumed := make(source, [0.5, 1.5], (128, 160))).set_status(saved(loader))
        assert resumed.get_batch().tolist() == list(range(10, 20))


@pytest.mark.parametrize("indices", [list(range(0, 60, 2)), np.arange(60).reshape(20, 3).tolist()])
def test_shuffle_beside_a_list_shuffles_it(indices):
    def make():
        return Loader(range(60), batch_size=3, sampler=indices, shuffle=True, seed=0, num_workers=0)

    loader, resumed, expected = make(), make(), np.ravel(indices).tolist()
    loader.get_batch()
    resumed.set_status(saved(loader))
    first, second = items_of(loader), items_of(loader)
    assert expected != first != second and sorted(first) == sorted(second) == expected
    assert items_of(resumed) + items_of(resumed) == first[3:] + second
    if np.ndim(indices) == 2:
        assert sorted(np.reshape(first, (-1, 3)).tolist()) == indices


def test_shuffle_beside_a_sampler_that_never_shuffles_is_refused():
    shuffling = Loader(
        range(40), sampler=lambda _: np.random.permutation(40), shuffle=True, **INLINE
    )
    assert items_of(shuffling) != items_of(shuffling)
    loader = Loader(range(40), sampler=lambda _: range(40), shuffle=True, **INLINE)
    with pytest.raises(ValueError, match="Shuffle in the sampler"):
        items_of(loader), items_of(loader)
