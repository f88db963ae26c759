"""`exclude` leaves samples out, and all others where they were."""

import numpy as np
import pytest
from support import as_bytes, noisy, saved

import tfmpload
from tfmpload import Mix, Pack, Stream
from tfmpload.loader import port_of


def rows_of(loader):
    """For each batch, the draws by the item."""
    return [dict(zip(items.tolist(), draws.tolist(), strict=True)) for items, draws in loader]


def stacked(samples):
    return tuple(map(np.stack, zip(*samples, strict=True)))


@pytest.mark.parametrize(("workers", "collate"), [(0, None), (3, None), (2, stacked)])
def test_the_others_keep_their_places_and_draws(make_loader, log, workers, collate):
    def load(item):
        log.add(item)
        return noisy(item)

    options = {"batch_size": 4, "shuffle": True, "seed": 0, "collate": collate}
    whole = make_loader(range(400), noisy, **options, num_workers=0)
    loader, gone = make_loader(range(400), load, **options, num_workers=workers), range(0, 400, 7)
    loader.exclude(gone)
    for _ in range(2):
        expected = [{k: v for k, v in rows.items() if k not in gone} for rows in rows_of(whole)]
        assert rows_of(loader) == list(filter(None, expected))
    assert not set(gone) & set(log.numbers()) and not loader.errors


@pytest.mark.parametrize("options", [{"drop_remainder": True}, {"on_error": "replace"}])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_stand_in_keeps_a_batch_full(make_loader, options, is_stream):
    options = {"batch_size": 4, "seed": 0, "num_workers": 0, **options}
    source, gone = Stream([40], range) if is_stream else range(40), [1, 2, 3, 17, 39]
    loader = make_loader(source, noisy, **options)
    loader.exclude([(0, each) for each in gone] if is_stream else gone)
    items, draws = map(np.concatenate, zip(*loader, strict=True))
    _, expected = map(np.concatenate, zip(*make_loader(source, noisy, **options), strict=True))
    assert np.flatnonzero(items != np.arange(40)).tolist() == gone
    assert not set(items) & set(gone) and np.array_equal(draws, expected)


@pytest.mark.slow
def test_no_excluded_sample_stands_in_for_a_bad_one(make_loader):
    loader = make_loader(range(60), lambda n: 1 // bool(n) * n, batch_size=6, on_error="replace")
    loader.exclude(range(2, 60))
    assert set(np.concatenate(list(loader))) == {1}


def test_shards_stay_in_step(make_loader):
    def shard(index):
        loader = make_loader(range(24), batch_size=2, shard=(index, 2), num_workers=0)
        loader.exclude([0, 1, 6])
        return [batch.tolist() for batch in loader]

    first, second = shard(0), shard(1)
    assert len(first) == len(second) == 6 and len(first[0]) == 1 and second[1] == [7]
    assert {n for batch in first + second for n in batch} == set(range(24)) - {0, 1, 6}


def test_a_consumer_that_takes_empty_batches_gets_no_stand_in(make_loader):
    loader = make_loader(range(12), batch_size=2, shard=(0, 2), num_workers=0)
    assert loader.batch_at(0).indices == [0, 1]
    port_of(loader).pipeline.prefetcher.keep_empty_batches()  # As under a Keras distribution.
    loader.exclude([0, 1, 8, 9])
    assert [batch.tolist() for batch in loader] == [[], [4, 5], []]
    assert [loader.batch_at(step).indices for step in range(3)] == [[], [4, 5], []]


def test_a_batch_without_a_sample_is_left_out_and_the_epoch_ends_with_the_last(make_loader):
    loader = make_loader(np.arange(300), batch_size=1, num_workers=None, max_errors=0)
    loader.exclude([0, *range(3, 300)])
    assert [(batch.item(), loader.epoch) for batch in loader] == [(1, 0), (2, 1)]
    loader.exclude([1, 2])
    with pytest.raises(tfmpload.Error, match="Every sample of the epoch is excluded"):
        loader.get_batch()


def test_it_holds_from_the_next_batch_though_that_was_loaded_ahead(make_loader):
    loader = make_loader(range(12), noisy, batch_size=3)
    batches = iter(loader)
    next(batches)
    loader.exclude(np.array([1, 4]))
    assert [items.tolist() for items, _ in batches] == [[3, 5], [6, 7, 8], [9, 10, 11]]
    assert (loader.batch_at(0).indices, loader.batch_at(4).indices) == ([0, 1, 2], [0, 2])


def test_a_mix_and_pack_leave_out_the_named_source_only(make_loader):
    mix = Mix([range(1, 4), Stream([0], lambda _: range(11, 14))], length=6)
    loader = make_loader(mix, lambda n: [n, n], collate=Pack(4), batch_size=1, num_workers=0)
    loader.exclude([(0, 1), (1, (0, 2))])
    tokens = np.concatenate([batch["tokens"].ravel() for batch in loader])
    assert sorted(tokens) == [1, 1, 3, 3, 11, 11, 12, 12]


def test_a_status_keeps_them_and_adds_to_those_of_the_script(make_loader):
    def make(*excluded):
        loader = make_loader(range(12), noisy, batch_size=3, seed=0, num_workers=0)
        loader.exclude(excluded)
        return loader

    assert "excluded" not in saved(make())
    first = make(7)
    first.get_batch()
    second = make(1, 10)
    second.set_status(saved(first))
    assert second.batch_at(0).indices == [0, 1, 2]  # The first run has had sample 1.
    second.get_batch()
    third = make()
    third.set_status(status := saved(second))
    assert status["excluded"] == [[0, [7]], [1, [1, 10]]]
    assert as_bytes(third) == as_bytes([second.get_batch(), second.get_batch()])
    assert [items.tolist() for items, _ in third] == [[0, 2], [3, 4, 5], [6, 8], [9, 11]]
    with pytest.raises(tfmpload.StatusError, match="its excluded is"):
        third.set_status({**status, "excluded": [[0, [12]]]})


@pytest.mark.parametrize(
    ("source", "indices", "words"),
    [
        (range(4), [0, 4], "out of range: there are 4 items"),
        (range(4), [0, -1], "out of range"),
        (range(4), ["a.jpg"], r"paths\.index"),
        (range(4), "a.jpg", "a list of indices"),
        (range(4), np.ones(4, bool), "flatnonzero"),
        (Stream([4], range), (0, 1), r"the pair \(part, number"),
        (Mix([range(4)]), [1], r"the pair \(source, index"),
    ],
)
def test_a_wrong_index_is_refused_and_changes_nothing(make_loader, source, indices, words):
    loader = make_loader(source, batch_size=4, num_workers=0)
    with pytest.raises((TypeError, ValueError), match=words):
        loader.exclude(indices)
    assert loader.get_batch().tolist() == [0, 1, 2, 3]
