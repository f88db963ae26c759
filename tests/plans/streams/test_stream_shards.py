"""The shards of a stream share every item once, or say that they can't."""

import random

import numpy as np
import pytest
from support import saved

import tfmpload
from tfmpload import Loader, Stream


def hosts_of(source, count, load=None, **options):
    options = {"batch_size": 2, "seed": 0, "num_workers": 0, **options}
    return [Loader(source, load, shard=(index, count), **options) for index in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_an_endless_stream_resumes_on_any_number_of_hosts(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([1, 2, 5, 30]) for _ in range(draw.choice([16, 21, 48]))]
    stream = Stream(
        range(len(lengths)),
        lambda part: range(100 * part, 100 * part + lengths[part]),
        window=draw.choice([1, 40, 4096]),
        endless=True,
    )
    counts = [(8, 16), (2, 3)][seed] if seed < 2 else draw.choices(range(1, 12), k=3)
    options = {"load": lambda item: (tfmpload.sample_info().epoch, item), "shuffle": seed % 4 < 3}
    seen, statuses = [], None
    for count in counts:
        hosts, steps = hosts_of(stream, count, **options), draw.randint(1, 9)
        for host in hosts:
            if statuses:
                host.set_status(statuses)
            seen += [pair for _ in range(steps) for pair in zip(*host.get_batch(), strict=True)]
        statuses = [saved(host) for host in hosts]
    for host, twin, status in zip(hosts, hosts_of(stream, count, **options), statuses, strict=True):
        twin.set_status(status)
        while host.epoch < 2:
            batch = host.get_batch()
            assert np.array_equal(batch, twin.get_batch())
            seen += zip(*batch, strict=True)
    assert len(set(seen)) == len(seen)
    items = [item for part in stream.parts for item in stream.read(part)]
    assert {(epoch, item) for epoch in (0, 1) for item in items} <= set(seen)


def test_three_hosts_read_equal_numbers_of_parts():
    stream = Stream(range(48), lambda part: [part] * 2, endless=True)
    parts = [{host.get_batch()[0] for _ in range(40)} for host in hosts_of(stream, 3)]
    assert parts == [set(range(index, 48, 3)) for index in range(3)]


@pytest.mark.parametrize("on_error", ["drop", "replace"])
def test_a_shard_of_a_finite_stream_does_not_go_on_after_an_unread_part(on_error):
    def read(part):
        yield from range(10 * part, 10 * part + 4)
        if part == 1:
            raise ConnectionError("Only this host has lost it.")

    with pytest.raises(tfmpload.SampleError, match="batches would no longer match"):
        list(hosts_of(Stream(range(3), read), 2, on_error=on_error)[0])
    endless = hosts_of(Stream(range(3), read, endless=True), 2, on_error=on_error)[1]
    assert [endless.get_batch().tolist() for _ in "abc"] == [[10, 11], [12, 13], [10, 11]]


def test_a_hugging_face_stream_is_not_split_twice():
    import datasets
    from datasets.distributed import split_dataset_by_node

    whole = datasets.Dataset.from_dict({"id": range(8)}).to_iterable_dataset(num_shards=4)
    half = split_dataset_by_node(whole, 0, 2)
    for source in (
        half,
        Stream([0, 1], lambda _: half, endless=True),
        tfmpload.Mix([half], length=8),
    ):
        with pytest.raises(ValueError, match="Pass the whole stream"):
            hosts_of(source, 2)
    assert len(list(hosts_of(half, 1)[0])) == 2
    assert len(list(hosts_of(split_dataset_by_node(whole, 0, 1), 2)[0])) == 2
