"""`Mix` keeps its shares, and `Pack` every token."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_bytes, saved

import tfmpload
from tfmpload import Loader, Mix, Pack, Stream


def labelled(item):
    return [tfmpload.sample_info().source, item]


def inline(source, load=None, **options):
    return Loader(source, load, **{"batch_size": 10, "num_workers": 0, "seed": 0, **options})


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([0, 1e-3, 0.1, 1 / 3, 1, 2, 50]), min_size=1, max_size=12).filter(any)
)
def test_every_prefix_keeps_the_shares(weights):
    rows = inline(Mix([range(5)] * len(weights), weights, length=600), labelled, batch_size=600)
    counts = np.cumsum(np.eye(len(weights))[rows.get_batch()[:, 0]], axis=0)
    assert np.abs(counts - np.outer(range(1, 601), weights) / sum(weights)).max() < 2


def test_each_source_goes_through_its_own_order_and_carries_on_through_the_epochs(make_loader):
    mix = Mix([range(7), Stream([0, 10], lambda n: range(n, n + 10))], [1, 2], length=25)
    loader = make_loader(mix, labelled, batch_size=10, shuffle=True, seed=0)
    epochs = [np.concatenate(list(loader)) for _ in range(9)]
    assert len(loader) == 3 and {len(epoch) for epoch in epochs} == {25}
    rows = np.concatenate(epochs)
    for source, size in enumerate([7, 20]):
        passes = rows[rows[:, 0] == source, 1][: 7 * size].reshape(7, size)
        assert (np.sort(passes) == np.arange(size)).all() and len({*map(tuple, passes)}) == 7
    skipping = inline(mix, labelled, shuffle=True)
    skipping.get_batch()
    for _ in range(3):
        skipping.skip_epoch()
    skipping.set_status(skipping.get_status())
    assert np.array_equal(np.concatenate(list(skipping)), epochs[3])


def test_an_epoch_is_the_sum_of_the_lengths_or_has_no_end():
    assert len(inline(Mix([range(25), (range(6), range(6))]))) == 4
    with pytest.raises(TypeError, match="no len"):
        len(inline(Mix([range(25), lambda: [1]])))


def test_same_each_epoch_starts_the_sources_over():
    loader = inline(Mix([range(50), range(9)], length=20), shuffle=True, same_each_epoch=True)
    assert as_bytes(loader) == as_bytes(loader)


def test_a_status_loads_after_the_weights_have_changed():
    sources, rows, status = [range(1000), lambda: range(1000)], [], None
    for weights, count in [([1, 1], 5), ([0, 1], 0), ([4, 1], 8)]:
        loader = inline(Mix(sources, weights), labelled)
        loader.set_status(status or loader.get_status())
        batch, status = loader.get_batch(), loader.get_status()
        assert np.sum(batch[:, 0] == 0) == count
        rows += batch.tolist()
    assert [item for source, item in rows if source == 0] == list(range(13))
    assert [item for source, item in rows if source == 1] == list(range(17))


def test_an_error_names_the_source():
    with pytest.raises(tfmpload.SampleError, match=r"sample 2 of source 1 \(0\) raised Zero"):
        inline(Mix([[1, 1, 1], [1, 1, 0]]), lambda item: 1 / item).get_batch()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix([]), "one or more sources"),
        (lambda: Mix([range(2)], [1, 2]), "1 sources, and 2 weights"),
        (lambda: Mix([range(2)], [float("nan")]), "finite"),
        (lambda: Mix([range(2)], [0]), "not all 0"),
        (lambda: Mix([range(2)], "1"), "list of numbers"),
        (lambda: Mix([range(2), []]), "Source 1 of the Mix: source is empty"),
        (lambda: Mix([Mix([range(2)])]), "List its sources here"),
        (lambda: inline(Mix([range(2)]), drop_remainder=True), "leaves no batch"),
        (lambda: Pack(0), "length must be at least 1"),
        (lambda: Pack(8, value="pad"), "must be a number"),
        (lambda: inline(range(2), len, collate=Pack(8), load_batches=True), "collate has nothing"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_packed_batch_has_tokens_segments_and_positions():
    samples = [[1, 2], [], [3, 4, 5, 6, 7], [8], [9]]
    one, two = inline(samples, collate=Pack(4, value=-1), batch_size=2)
    assert {key: value.tolist() for key, value in one.items()} == {
        "tokens": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "segment_ids": [[1, 1, 2, 2], [1, 1, 1, 2]],
        "positions": [[0, 1, 0, 1], [0, 1, 2, 0]],
    }
    assert [value.tolist() for value in two.values()] == [
        [[9, -1, -1, -1]],
        [[1, 0, 0, 0]],
        [[0] * 4],
    ]
    assert len(list(inline(samples, collate=Pack(4), batch_size=2, drop_remainder=True))) == 1


def test_a_dict_is_packed_key_by_key():
    def load(count):
        return {"labels": np.full(count, count, np.int16), "mask": np.ones(count, np.float32)}

    batch = inline([2, 1], load, collate=Pack(4, value={"labels": -100})).get_batch()
    assert (batch["labels"].dtype, batch["labels"].tolist()) == (np.int16, [[2, 2, 1, -100]])
    assert (batch["mask"].dtype, batch["mask"].tolist()) == (np.float32, [[1, 1, 1, 0]])


@pytest.mark.parametrize(("split", "fill"), [(True, 0.99), (False, 0.95)])
@pytest.mark.parametrize("median", [20, 150, 350])
def test_rows_are_full_and_no_token_is_lost_or_repeated(make_loader, split, fill, median):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, 6000).astype(int)
    lengths = lengths if split else lengths[lengths <= 1024]
    ends = np.cumsum(lengths)
    source, pack = list(zip(ends - lengths, ends, strict=True)), Pack(1024, split=split)
    options = {"batch_size": 8, "shuffle": True, "num_workers": 2 * (median == 150)}
    batches = list(make_loader(source, lambda span: np.arange(*span), collate=pack, **options))
    tokens, segments = (
        np.concatenate([b[key] for b in batches]) for key in ("tokens", "segment_ids")
    )
    assert (segments > 0).mean() > fill
    assert np.array_equal(np.sort(tokens[segments > 0]), np.arange(ends[-1]))
    assert split or segments.max(1).sum() == np.count_nonzero(lengths)


def test_a_packed_resume_loads_no_sample_that_is_used_up():
    loaded = []
    loader = inline(range(500), lambda n: loaded.append(n) or [n] * 3, collate=Pack(10))
    assert loader.get_batch()["tokens"][-1, -1] == 33
    loader.set_status(loader.get_status())
    loaded.clear()
    assert loader.get_batch()["tokens"][0, :3].tolist() == [33, 33, 34] and min(loaded) == 33


@pytest.mark.parametrize("on_error", ["drop", "replace"])
def test_a_sample_that_is_too_long_is_a_bad_one(make_loader, on_error):
    samples, pack = [[1], [2] * 5, [3, 3], [4] * 9], Pack(4, split=False)
    with pytest.raises(tfmpload.SampleError, match=r"sample 1 .* has 5 tokens, and a row only 4"):
        inline(samples, collate=pack).get_batch()
    loader = make_loader(samples, collate=pack, batch_size=2, on_error=on_error, num_workers=1)
    assert [batch["tokens"].tolist() for batch in loader] == [[[1, 3, 3, 0]]]
    assert [error.index for error in loader.errors] == [1, 3]


@pytest.mark.parametrize(
    ("source", "pack", "message"),
    [
        ([[1], np.ones((2, 2))], Pack(4), r"sample 1 .* of shape \(2, 2\)"),
        (["text"], Pack(4), "has tokens as text"),
        ([{"a": [1], "b": [1, 2]}], Pack(4), r"the lengths \[1, 2\]"),
        ([{"positions": [1]}], Pack(4), "has the key 'positions'"),
        ([[1], np.ones(1, np.int32)], Pack(4), "sample 1 has tokens dtype int32; the others have"),
        ([np.ones(1, np.uint16)], Pack(4, value=-1), "value -1 doesn't fit tokens"),
        ([[1]], Pack(4, value={"label": 1}), "has the key 'label'"),
        ([[], []], Pack(4), "0 rows"),
        (Stream([0], lambda _: [[]], endless=True), Pack(4), "no token from a whole epoch"),
    ],
)
def test_what_cant_be_packed_is_named(source, pack, message):
    with pytest.raises(tfmpload.Error, match=message):
        list(itertools.islice(inline(source, collate=pack), 3))


def test_pack_leaves_out_a_misfit_as_any_batch_does():
    for odd in (0, 5):
        samples = [np.full(4, n, "int64" if n == odd else "int32") for n in range(16)]
        loader = Loader(samples, batch_size=4, collate=Pack(4), on_error="drop", num_workers=0)
        rows = [row[0] for batch in loader for row in batch["tokens"].tolist()]
        assert rows == [n for n in range(16) if n != odd]
        assert [error.index for error in loader.errors] == [odd]


def test_whole_numbers_among_floats_become_floats_in_pack_also_after_a_resume():
    samples = [[1, 2], [0.5, 1]] + [[3, 4]] * 200
    loader, resumed = (Loader(samples, batch_size=1, collate=Pack(4), num_workers=0) for _ in "ab")
    batches = [loader.get_batch()["tokens"] for _ in range(70)]
    assert batches[0].tolist() == [[1, 2, 0.5, 1]]
    resumed.set_status(saved(loader))
    assert {each.dtype.name for each in [*batches, resumed.get_batch()["tokens"]]} == {"float32"}


def test_pack_keeps_to_the_capacity(make_loader, log):
    def load(item):
        log.add(item)
        return np.ones(16, "int32")

    loader = make_loader(range(10_000), load, batch_size=1, collate=Pack(16), capacity=2)
    loader.get_batch()
    assert loader.stats()["capacity"] == 2
    loader.close()
    assert len(log.lines()) < 100
    assert len([loader.get_batch() for _ in range(300)]) == 300 and len(log.lines()) < 500


def test_pack_goes_to_the_next_epoch_if_a_resume_leaves_too_few_rows_for_a_larger_batch():
    def make(batch_size):
        options = {"collate": Pack(8), "drop_remainder": True, "num_workers": 0}
        return Loader(range(100), lambda n: np.full(8, n), batch_size=batch_size, **options)

    first, resumed = make(2), make(8)
    for _ in range(48):
        first.get_batch()
    resumed.set_status(saved(first))
    assert resumed.get_batch()["tokens"][:, 0].tolist() == list(range(8))
    assert (resumed.epoch, resumed.batch_idx) == (1, 1)


def test_a_packed_batch_that_cant_fit_in_memory_is_refused():
    stream = Stream([0], lambda _: [[1, 2]], endless=True)
    with pytest.raises(tfmpload.Error, match="not enough memory"):
        Loader(stream, batch_size=4, collate=Pack(10**12), num_workers=0).get_batch()


def test_skip_epoch_steps_over_sized_sources_at_once():
    loader = Loader(Mix([range(10**12), range(10**12)]), batch_size=4, num_workers=0)
    loader.get_batch()
    loader.skip_epoch()
    assert loader.get_batch().tolist() == [0, 0, 1, 1]


def test_a_mix_of_many_sources_packs_and_resumes():
    def make():
        mix = Mix([[np.full(3, n)] * 5 for n in range(1000)])
        return Loader(mix, batch_size=8, collate=Pack(8), num_workers=0)

    loader, resumed = make(), make()
    head = [loader.get_batch() for _ in range(100)]
    resumed.set_status(saved(loader))
    tokens = np.concatenate(
        [batch["tokens"][batch["segment_ids"] > 0] for batch in [*head, *resumed]]
    )
    assert np.bincount(tokens).tolist() == [15] * 1000
