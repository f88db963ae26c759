"""A status gives exactly the rest of the batches, and one that doesn't fit is refused."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored import NAMES, after, inline, items, through_json
from support import FIXTURES, as_bytes, noisy

import tfmpload
from tfmpload import SampleError, StatusError


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.integers(1, 30), st.integers(1, 7), st.integers(1, 3))
def test_a_status_gives_exactly_the_rest_of_the_stream(data, length, batch_size, shards):
    options = {
        "batch_size": batch_size,
        "shard": (data.draw(st.integers(0, shards - 1)), shards),
        "shuffle": data.draw(st.booleans()),
        "same_each_epoch": data.draw(st.booleans()),
        "drop_remainder": length >= batch_size * shards and data.draw(st.booleans()),
    }
    first, second = (inline(range(length), noisy, **options) for _ in range(2))
    ids = data.draw(st.booleans())
    pairs = [(batch, through_json(first, ids=ids)) for _ in range(3) for batch in first]
    stream, steps = as_bytes(batch for batch, _ in pairs), len(first)
    taken = data.draw(st.integers(1, 2 * steps))
    after(second, data.draw(st.integers(0, steps + 1)))  # It may be running already.
    second.set_status(pairs[taken - 1][1])
    assert (second.epoch, second.batch_idx, second.global_step) == (*divmod(taken, steps), taken)
    if data.draw(st.booleans()) and taken % steps != steps - 1:
        assert as_bytes([next(iter(second))]) == [stream[taken]]
    boundary = (taken // steps + 1) * steps
    assert as_bytes(second) == stream[taken:boundary]
    assert as_bytes(second.get_batch() for _ in stream[boundary:]) == stream[boundary:]


def test_a_status_counts_what_was_handed_over_and_moves_workers_that_have_loaded_ahead(make_loader):
    options = {"batch_size": 4, "shuffle": True, "seed": 1, "capacity": 6}
    first = make_loader(range(22), noisy, **options)
    second = make_loader(range(22), noisy, **options, num_workers=3)
    pairs = [(batch, first.state_dict()) for _ in range(2) for batch in first]
    stream = as_bytes(batch for batch, _ in pairs)
    for taken in (8, 1, 6, 11, 5):
        second.load_state_dict(pairs[taken - 1][1])
        assert as_bytes(second.get_batch() for _ in stream[taken:]) == stream[taken:]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data(), st.integers(1, 60), st.lists(st.integers(1, 5), min_size=3, max_size=3))
def test_each_sample_is_seen_once_however_the_shards_change(data, length, batch_sizes):
    whole = inline(range(length), noisy, batch_size=length).get_batch()
    seen, status = [], None
    for count, batch_size in zip((2, 3, 1), batch_sizes, strict=True):
        shards = [
            inline(range(length), noisy, batch_size=batch_size, shard=(index, count))
            for index in range(count)
        ]
        for shard in shards if status else ():
            shard.set_status(status)
        left = len(shards[0]) - shards[0].batch_idx
        steps = left if count == 1 else data.draw(st.integers(0, left - 1))
        seen += [shard.get_batch() for _ in range(steps) for shard in shards]
        status = through_json(shards[0])
        assert all(shard.get_status() == status for shard in shards)
    assert status["epoch"] == 1
    assert as_bytes([tuple(map(np.concatenate, zip(*seen, strict=True)))]) == as_bytes([whole])


def near_the_end(loader, length):
    samples = length - 128
    return {**loader.get_status(), "samples": samples, "batch_idx": samples // 64}


def test_a_restore_near_the_end_of_a_billion_loads_no_skipped_sample(make_loader, log):
    def load(item):
        if tfmpload.sample_info().epoch == 0:
            log.add(item)
        return item

    loader = make_loader(range(10**9), load, batch_size=64, shuffle=True, seed=0)
    loader.set_status(near_the_end(loader, 10**9))
    rest = items(loader)
    assert len(set(rest)) == 128
    assert set(log.numbers()) == set(rest)


def test_the_memory_of_a_restore_does_not_grow_with_the_length():
    def peak(length):
        tracemalloc.start()
        try:
            loader = inline(range(length), batch_size=64)
            loader.set_status(near_the_end(loader, length))
            loader.get_batch()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10**9) < peak(10**6) + 500_000


def test_a_status_is_under_a_kilobyte():
    paths = [f"some/long/folder/{number}.jpg" for number in range(50_000)]
    assert len(json.dumps(inline(paths, seed=2**200).get_status())) < 1024


def test_a_loader_without_a_seed_adopts_that_of_the_status():
    first, second = (inline(load=noisy, seed=None) for _ in range(2))
    second.get_batch()
    second.set_status(after(first, 2))
    assert as_bytes(second.get_batch() for _ in range(9)) == as_bytes(
        first.get_batch() for _ in range(9)
    )


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"source": NAMES[:9]}, "length"),
        ({"seed": 77}, "seed"),
        ({"shuffle": False}, "order"),
        ({"sampler": tfmpload.Weighted(np.ones(10)), "shuffle": False}, "order"),
        ({"same_each_epoch": True}, "same_each_epoch"),
        ({"source": NAMES[::-1]}, "names"),
        ({"source": range(10)}, "names"),
        ({"load": np.array, "load_batches": True, "batch_size": 4}, "global_batch_size"),
        ({"load": np.array, "load_batches": True, "shard": (0, 2)}, "global_batch_size"),
    ],
)
def test_a_status_of_another_stream_is_refused_with_both_values(change, key):
    status = after(inline(NAMES), 2)
    loader = inline(**{"source": NAMES, **change})
    own = after(loader, 1)
    with pytest.raises(StatusError) as caught:
        loader.set_status(status)
    assert f"its {key} is {status[key]!r}, and this loader's is {own[key]!r}" in str(caught.value)
    assert loader.get_status() == own


def test_the_files_may_move_to_another_folder():
    moved = inline([Path("/mnt/elsewhere", name) for name in NAMES], str)
    moved.set_status(after(inline(NAMES), 2))
    assert moved.batch_idx == 2


def test_a_newer_format_is_refused():
    with pytest.raises(StatusError, match=r"format 4, .* up to 3\. Upgrade"):
        inline().set_status({"format": 4})


@pytest.mark.parametrize("key", sorted(inline().get_status(ids=True)))
def test_damage_to_any_field_is_refused_and_changes_nothing(key):
    loader = inline(NAMES)
    good = after(loader, 1)
    damaged = [{**good, key: bad} for bad in (-1, 1.5, "x", [[1], 2], {}, np.ones(2))]
    if key != "data_ids":
        damaged.append({name: value for name, value in good.items() if name != key})
    for status in damaged:
        with pytest.raises(StatusError, match=key):
            loader.set_status(status)
    assert loader.get_status() == good


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (None, "is a dict"),
        ('{"epoch": 0}', "json.loads"),
        ({}, "lacks 'format'"),
        ({**inline().get_status(), "samples": 11, "batch_idx": 4}, "at most the epoch's 10"),
        ({**inline().get_status(), "batch_idx": 2}, "batch_idx is 2, but must be 0"),
        ({"batch_idx": 0, "data_ids": [0, 10]}, "10 in its data_ids"),
        ({"batch_idx": 0, "data_ids": [0] * 11}, "11 data_ids"),
        ({"batch_idx": 2, "data_ids": [0, 1]}, "at most the 1 batches"),
    ],
)
def test_a_status_that_makes_no_sense_is_refused(status, message):
    with pytest.raises(StatusError, match=message):
        inline().set_status(status)


def test_bare_ids_finish_the_epoch_and_travel_with_its_statuses():
    ids = [9, 8, 7, 6, 5, 4, 3, 2]
    loader, second, plain = inline(), inline(), inline()
    loader.set_status({"batch_idx": 1, "data_ids": ids})
    assert loader.get_batch().tolist() == [6, 5, 4]
    second.set_status(through_json(loader))
    assert (second.data_ids, items(second)) == (ids, [3, 2])
    plain.skip_epoch()
    assert second.get_status() == plain.get_status()
    assert items(second) == items(plain)


def test_bad_samples_count_on_across_a_restore_until_the_epoch_ends():
    def make():
        def load(item):
            return 1 // (item % 3 != 1)

        return inline(range(9), load, shuffle=False, on_error="drop", max_errors=2)

    status = after(make(), 2)
    assert status["bad_samples"] == 2
    loader = make()
    loader.set_status(status)
    with pytest.raises(SampleError, match="max_errors=2"):
        loader.get_batch()
    loader.skip_epoch()
    assert after(loader, 1)["bad_samples"] == 1


def sources_of(rows):
    import datasets
    import pandas as pd

    class Holder:
        def __init__(self):
            self.rows, self.name = [f"/data/{row}.jpg" for row in rows], "train"

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            raise AssertionError("A status must load nothing.")

    table = {"x": np.arange(1000.0), "y": np.arange(1000) % 2}
    return {
        "arrays": (np.arange(4000.0).reshape(-1, 2, 2)[rows], np.zeros(len(rows))),
        "records": [{"id": row, "box": [0.5, row]} for row in rows],
        "frame": pd.DataFrame(table).iloc[rows],
        "hugging face": datasets.Dataset.from_dict(table).select(rows),
        "object": Holder(),
    }


def test_a_status_from_other_rows_is_refused():
    first, second = (np.random.default_rng(n).permutation(1000)[:800].tolist() for n in (1, 2))
    saved, same, other = map(sources_of, (first, first, second))
    for kind, source in saved.items():
        status = inline(source).get_status()
        inline(same[kind]).set_status(status)
        with pytest.raises(tfmpload.StatusError, match=r"other rows(.|\n)*keep the weights"):
            inline(other[kind]).set_status(status)


def test_the_digest_of_the_content_never_changes():
    saved = json.loads((FIXTURES / "status-format-2.json").read_text())
    sources = sources_of(list(range(0, 1000, 3)))
    digests = {kind: inline(each).get_status()["content"] for kind, each in sources.items()}
    assert digests == saved["contents"]
