"""Samplers of the user's own, `set_params`, and assignments that have no effect."""

import itertools
import json
import threading

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Recorder
from optional import needs_torch
from support import FIXTURES, as_bytes, noisy, saved, scaled

import tfmpload
from tfmpload import Loader, Mix, Pack, Stream

FIT = {"verbose": 0, "shuffle": False}


def lists(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def growing(epoch):
    return np.random.permutation(30)[: 5 + 4 * epoch]


def in_batches(epoch):
    return np.split(growing(epoch), [1, 3] if epoch else [4])


def test_the_sampler_is_asked_once_an_epoch_and_no_earlier_than_its_first_batch(make_dataset):
    asked, order = [], [3, 1]

    def sampler(epoch):
        asked.append(epoch)
        return order

    dataset = make_dataset(range(9), batch_size=2, sampler=sampler)
    dataset.loader.start().get_status()
    order.append(4)
    batches = iter(dataset.repeat())
    assert not asked and lists(itertools.islice(batches, 2)) == [[3, 1], [4]]
    order[:] = [8]
    assert asked == [0] and lists([next(batches)]) == [[8]] and asked == [0, 1]
    dataset.loader.skip_epoch()
    assert dataset.loader.data_ids == [8] and asked == [0, 1, 3]
    assert dataset.loader.global_step == 3


def test_a_signature_is_inferred_though_the_sampler_leaves_out_the_first_items(make_dataset):
    dataset = make_dataset(
        range(9), lambda i: 8 // (i // 4), batch_size=2, sampler=[8, 4], num_workers=0
    )
    assert lists(dataset) == [[4, 8]]


def test_the_samplers_draws_depend_on_the_seed_and_the_epoch_alone():
    held = np.random.default_rng()
    before = held.bit_generator.state, np.random.get_state()[1].tolist()

    def epochs(seed):
        def sampler(_):
            return [held.integers(999), np.random.randint(999), tfmpload.rng().integers(999)]

        loader = Loader(range(999), batch_size=3, sampler=sampler, seed=seed, num_workers=0)
        return np.array([*loader, *loader])

    assert (epochs(0) == epochs(0)).all() and (epochs(0) != epochs(1)).all()
    assert (epochs(0)[0] != epochs(0)[1]).all()
    assert (held.bit_generator.state, np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("sampler", [growing, in_batches])
def test_workers_change_no_byte(make_loader, sampler):
    options = {"batch_size": 2, "sampler": sampler, "seed": 0}
    one, other = (make_loader(range(30), noisy, num_workers=n, **options) for n in (0, 2))
    assert [as_bytes(one) for _ in range(7)] == [as_bytes(other) for _ in range(7)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([growing, in_batches]), st.integers(0, 8), st.integers(1, 3), st.integers(1, 3)
)
def test_shards_go_on_from_any_status_under_another_count(sampler, steps, before, after):
    def shards(count):
        options = {"batch_size": 6 // count, "sampler": sampler, "seed": 1, "num_workers": 0}
        return [Loader(range(30), noisy, shard=(n, count), **options) for n in range(count)]

    def step(loaders):
        parts = zip(*[loader.get_batch() for loader in loaders], strict=True)
        return as_bytes([tuple(map(np.concatenate, parts))])

    whole, first, second = shards(1), shards(before), shards(after)
    assert [step(first) for _ in range(steps)] == [step(whole) for _ in range(steps)]
    for loader in second:
        loader.set_status(saved(first[-1]))
    assert [step(second) for _ in range(6)] == [step(whole) for _ in range(6)]
    assert second[0].global_step == whole[0].global_step == steps + 6


def test_a_stored_status_keeps_its_order_params_and_draws():
    fixture = json.loads((FIXTURES / "status-format-2-steered.json").read_text())

    def load(item):
        return scaled(item), int(tfmpload.rng().bit_generator.random_raw() % 1000)

    loader = Loader(range(30), load, batch_size=2, sampler=lambda epoch: [epoch], num_workers=0)
    loader.set_status(fixture["status"])
    assert saved(loader) == fixture["status"]
    assert lists([*loader, *loader]) == fixture["rest"]


def test_a_status_is_cut_anew_for_another_batch_size_and_a_bare_one_is_taken():
    loader = Loader(range(9), batch_size=2, sampler=range(8, -1, -1), num_workers=0)
    loader.get_batch()
    other = Loader(range(9), batch_size=3, sampler=[0] * 3, drop_remainder=True, num_workers=0)
    other.set_status(saved(loader))
    assert lists([*other, *other]) == [[6, 5, 4], [3, 2, 1], [0, 0, 0]]
    loader.set_status({"batch_idx": 1, "data_ids": [1, 2, 3]})
    assert lists(loader) == [[3]]


@pytest.mark.parametrize(
    "damage",
    [{"samples": 99}, {"batch_sizes": [9]}, {"data_ids": [30] * 5}, {"params": 3}, {"forms": [1]}],
)
def test_a_damaged_status_changes_nothing(damage):
    loader = Loader(range(30), batch_size=2, sampler=in_batches, num_workers=0)
    loader.get_batch()
    status = saved(loader)
    with pytest.raises(tfmpload.StatusError, match=next(iter(damage))):
        loader.set_status({**status, "next_params": {"a": 1}, **damage})
    assert saved(loader) == status


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ([0, 9], "epoch 1 has the index 9 at place 1, which is out of range"),
        ([-1], "the index -1"),
        ([], "epoch 1 is empty"),
        ([[1], []], "an empty batch"),
        ([0.0], "must be all integers"),
        ([1, [2]], "must be all integers"),
        (np.ones(9, bool), "flatnonzero"),
        (None, "is None"),
    ],
)
def test_a_bad_order_is_an_error_that_loses_nothing(order, words):
    orders = [[4], order]
    loader = Loader(range(9), batch_size=2, sampler=orders.__getitem__, num_workers=0)
    assert lists(loader) == [[4]]
    with pytest.raises((TypeError, ValueError), match=words):
        list(loader)
    orders[1] = [5]
    assert lists(loader) == [[5]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": iter([1])}, "can't be started again"),
        ({"sampler": lambda: [1]}, "a function of the epoch"),
        ({"sampler": [9]}, "out of range"),
        ({"sampler": [[1]], "batch_size": None}, "batches already"),
        ({"sampler": [1], "collate": Pack(4)}, "Pack can't follow"),
        ({"sampler": growing, "shard": (0, 2)}, "explicit seed"),
    ],
)
def test_a_sampler_that_cant_work_is_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Loader(range(9), **{"batch_size": 2, **options})


def test_a_bad_sample_is_replaced_by_one_that_the_sampler_chose():
    options = {"sampler": [5, 0, 5, 5], "on_error": "replace", "num_workers": 0}
    assert lists(Loader(range(99), lambda i: i + 0 // i, batch_size=4, **options)) == [[5] * 4]


@needs_torch
def test_torchs_samplers_give_their_orders_and_lengths():
    from torch.utils import data

    own = data.DistributedSampler(range(10), 1, 0)
    options = {"batch_size": 4, "seed": 0, "num_workers": 0}
    for wrap in (lambda each: each, lambda each: data.BatchSampler(each, 4, drop_last=False)):
        loader = Loader(
            range(10), sampler=wrap(data.DistributedSampler(range(10), 1, 0)), **options
        )
        for epoch in range(2):
            own.set_epoch(epoch)
            assert len(loader) == 3 and np.concatenate(list(loader)).tolist() == list(own)
    weighted = data.WeightedRandomSampler([0, 1, 1], 40)
    one, other = (Loader(range(3), sampler=weighted, **options) for _ in range(2))
    assert lists(one) == lists(other) != lists(other)
    with pytest.raises(TypeError, match="its sampler decides"):
        len(Loader(range(30), sampler=growing, **options))


@pytest.mark.parametrize("source", [range(1, 7), Stream([7], lambda n: range(1, n))])
def test_params_hold_from_the_next_pass_and_a_status_keeps_them(make_loader, source):
    loader = make_loader(source, scaled, batch_size=2)
    loader.set_params({"scale": np.int64(10)})
    batches = iter(loader)
    assert next(batches).tolist() == [10, 20]
    loader.set_params({"scale": 100})
    resumed = make_loader(source, scaled, batch_size=2, num_workers=0)
    resumed.set_status(saved(loader))
    expected = [[30, 40], [50, 60], [100, 200], [300, 400], [500, 600]]
    assert lists([*batches, *loader]) == lists(resumed.get_batch() for _ in expected) == expected


def test_params_reach_pack_and_collate():
    packed = Loader(
        Mix([[2]], length=2), lambda n: [scaled(n)], batch_size=1, collate=Pack(2), num_workers=0
    )
    collated = Loader([2], batch_size=1, collate=lambda items: scaled(items[0]), num_workers=0)
    for scale in (3, 5):
        packed.set_params({"scale": scale})
        collated.set_params({"scale": scale})
        assert (
            packed.get_batch()["tokens"].tolist()
            == [[collated.get_batch()] * 2]
            == [[2 * scale] * 2]
        )


@pytest.mark.parametrize("params", [[1], {1: 2}, {"a": {1}}, {"a": np.nan}, {"a": "x" * 2**20}])
def test_params_that_json_would_change_are_refused(params):
    with pytest.raises((TypeError, ValueError), match="params"):
        Loader(range(3), batch_size=1).set_params(params)


def test_params_set_between_two_fits_hold(make_dataset, tmp_path):
    dataset, model = make_dataset([1], scaled, batch_size=1, num_workers=0), Recorder()
    checkpoint = tfmpload.CheckpointCallback(tmp_path, dataset)
    for epochs in (1, 2):
        dataset.loader.set_params({"scale": 7 * epochs})
        model.fit(dataset, epochs=epochs, callbacks=[checkpoint], **FIT)
    assert model.seen == [7, 14]


def test_a_sampler_may_predict_on_another_loader(make_dataset):
    model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
    scores = make_dataset(range(4), lambda item: item * 3 % 4, batch_size=4, num_workers=0)

    def hardest(_):
        return np.argsort(model.predict(scores, verbose=0))

    assert lists(make_dataset(range(4), batch_size=4, sampler=hardest, num_workers=0)) == [
        [0, 3, 2, 1]
    ]


def test_an_assignment_that_comes_too_late_names_what_to_use(recwarn):
    weighted, mix, pad = tfmpload.Weighted([1, 2]), Mix([[1], [2]]), tfmpload.Pad()
    mix.weights, pad.value = (1.0, 3.0), 1
    loader = Loader(mix, batch_size=1, collate=pad)
    loader.note = "the user's own"
    assert not recwarn
    for owner, name, remedy in [
        (loader, "sampler", "sampler=function"),
        (loader, "params", "set_params"),
        (loader, "batch_size", "a new loader"),
        (weighted, "weights", "sampler=function"),
        (mix, "weights", "a new loader"),
        (pad, "value", "a new loader"),
    ]:
        with pytest.raises(AttributeError, match=f"{name} can't be changed.*{remedy}"):
            setattr(owner, name, None)


def test_buckets_work_out_the_next_epoch_on_another_thread():
    threads = []

    class Watched(tfmpload.Buckets):
        def epoch_order(self, *arguments):
            threads.append(threading.current_thread())
            return super().epoch_order(*arguments)

    lengths = np.arange(200_000) % 97
    loader, fresh = (
        Loader(lengths, batch_size=8, sampler=kind(lengths), seed=0)
        for kind in (Watched, tfmpload.Buckets)
    )
    loader.get_batch()
    for each in (loader, fresh):
        each.skip_epoch()
    assert loader.data_ids == fresh.data_ids
    assert [thread is threading.current_thread() for thread in threads[:2]] == [True, False]


@pytest.mark.parametrize("kind", ["sized", "stream", "mix", "pack"])
@pytest.mark.parametrize(("batches", "scale"), [(1, 1), (15, 2)])
def test_params_hold_for_their_own_epoch_after_a_resume_with_larger_batches(kind, batches, scale):
    def make(batch_size):
        source = {"stream": lambda: range(16), "mix": Mix([range(16)])}.get(kind, range(16))
        collate = tfmpload.Pack(1) if kind == "pack" else None
        options = {"batch_size": batch_size, "drop_remainder": True, "num_workers": 0}
        return Loader(source, lambda _: [sample_info().params["scale"]], collate=collate, **options)

    def scales(batches):
        return {int(np.max(each["tokens"] if kind == "pack" else each)) for each in batches}

    sample_info, loader, resumed = tfmpload.sample_info, make(1), make(4)
    loader.set_params({"scale": 1})
    list(itertools.islice(loader, batches))
    loader.set_params({"scale": 2})
    resumed.set_status(json.loads(json.dumps(loader.get_status())))
    assert scales(resumed) == {scale} and scales(resumed) == {2}
