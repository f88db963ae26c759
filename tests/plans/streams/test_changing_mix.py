"""A `Mix` gains or loses a source at a resume, and the others go on where they were."""

import itertools

import numpy as np
import pytest
from support import saved

from tfmpload import Loader, Mix, Pack, StatusError, Stream


def hundred(part):
    return range(part, part + 100)


def generator(first):
    return lambda: range(first, first + 400)


# An item's thousands name its source.
SOURCES = [
    generator(0),
    Stream([1000, 1100, 1200], hundred, window=16),
    generator(2000),
    np.arange(3000, 3300),
    generator(4000),
]


def with_draw(item):
    return [int(item), int(np.random.randint(1 << 30))]


def mixed(numbers, load=with_draw, length=None, **options):
    options = {"batch_size": 10, "num_workers": 0, "seed": 0, "shuffle": True, **options}
    return Loader(Mix([SOURCES[number] for number in numbers], length=length), load, **options)


def rows(loader, batches=6):
    return [row for _ in range(batches) for row in loader.get_batch().tolist()]


def of_source(found, number):
    return [row for row in found if row[0] // 1000 == number]


@pytest.mark.parametrize("length", [None, 1000])
@pytest.mark.parametrize(
    "runs",
    [
        [(0, 1, 2, 3), (0, 1, 2, 3, 4), (0, 1, 2, 3, 4)],
        [(0, 1, 2, 3), (4, 0, 1, 2, 3), (4, 2, 3)],
        [(0, 1, 2, 3), (1, 2, 3), (1, 2, 3), (2, 3), (2, 3, 4)],
    ],
)
def test_each_source_keeps_its_order_and_its_draws(runs, length):
    unbroken, found, status = rows(mixed(runs[0], length=length), 80), [], None
    for numbers in runs:
        loader = mixed(numbers, length=length)
        if status:
            loader.set_status(status)
        found += (own := rows(loader))
        assert {row[0] // 1000 for row in own} == set(numbers)
        status = saved(loader)
    for number in runs[0]:
        assert (own := of_source(found, number)) == of_source(unbroken, number)[: len(own)]
    assert len({row[0] for row in found}) == len({row[1] for row in found}) == len(found)


def test_exclusions_follow_their_source():
    loader = mixed([0, 2, 3], shuffle=False)
    loader.exclude([(0, (0, 30)), (1, (0, 21)), (2, 22)])
    before = rows(loader)
    (other := mixed([2, 3], shuffle=False)).set_status(saved(loader))
    items = {row[0] for row in before + rows(other)}
    assert items & {*range(2000, 2050), *range(3000, 3050)} == (
        {*range(2000, 2050), *range(3000, 3050)} - {2021, 3022}
    )


def test_pack_goes_on_within_a_sample():
    def tokens(item):
        return item * 10 + np.arange(7)

    options = {"collate": Pack(5), "batch_size": 3, "shuffle": False}
    loader, other = mixed([0, 2, 4], tokens, **options), mixed([2, 4], tokens, **options)
    batches = list(itertools.islice(loader, 3))
    other.set_status(saved(loader))
    found = np.concatenate([each["tokens"] for each in [*batches, *itertools.islice(other, 9)]])
    for first in (2000, 4000):
        own = found[found // 10_000 == first // 1000]
        assert (
            own.tolist()
            == np.concatenate(list(map(tokens, range(first, first + 20))))[: len(own)].tolist()
        )


def test_every_host_of_an_endless_mix_starts_its_own_parts_of_a_new_stream():
    def hosts(*firsts):
        mix = Mix([Stream(range(first, first + 400, 100), hundred) for first in firsts])
        return [Loader(mix, batch_size=6, shard=(n, 2), seed=0, num_workers=0) for n in range(2)]

    old = hosts(0)
    found = [item for loader in old for item in rows(loader)]
    for loader in hosts(0, 1000):
        loader.set_status([saved(each) for each in old])
        found += rows(loader)
    assert len(set(found)) == len(found) and {1000, 1100, 36, 136} <= set(found)


def test_what_cannot_be_told_is_refused():
    def resume(sources, status):
        (other := Loader(Mix(sources), batch_size=9, seed=0, num_workers=0)).set_status(status)
        return other.get_batch()

    def status_of(sources):
        (loader := Loader(Mix(sources), batch_size=9, seed=0, num_workers=0)).get_batch()
        return saved(loader)

    status, grown = status_of(SOURCES[:4]), Stream([1000, 1100, 1200, 1300], hundred)
    with pytest.raises(StatusError, match="another number of parts"):
        resume([SOURCES[0], grown, *SOURCES[2:4]], status)
    with pytest.raises(StatusError, match="only 3 of those"):
        resume([SOURCES[0], grown, *SOURCES[2:]], status)
    with pytest.raises(StatusError, match="other rows"):
        resume([*SOURCES[:3], SOURCES[3][::-1], SOURCES[4]], status)
    with pytest.raises(StatusError, match="same interleave"):
        resume([*SOURCES[:4], Stream([0], hundred, interleave=4)], status)
    with pytest.raises(StatusError, match=r"any of the sources \[0, 2\]"):
        resume([lambda: range(2000, 2400), SOURCES[1], SOURCES[3]], status)
    for entry in status["sources"]:
        del entry["reader"]  # As in a status that has none.
    assert len(resume(SOURCES, status)) == 9
    with pytest.raises(StatusError, match="other items than before"):
        resume([SOURCES[4], *SOURCES[:4]], status)
