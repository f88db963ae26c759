"""`batch_at` gives the bytes that were delivered, and disturbs no pass."""

import itertools
import json
import random

import numpy as np
import pytest
import stream_cases
from support import as_bytes, noisy, saved, scaled, wait_until, worker_processes

import tfmpload
from tfmpload import Loader, Mix, Pack, Stream

pytestmark = pytest.mark.filterwarnings("error")


def values(item):
    if item % 23 == 5:
        raise ValueError(f"item {item} is bad")
    return np.array([item, tfmpload.rng().integers(2**62), np.random.randint(2**31)])


def sized_scenario(draw):
    length, shards = draw.randint(30, 90), draw.choice([1, 1, 2, 3])
    labels = np.arange(length) % 3
    samplers = [
        None,
        tfmpload.Balanced(labels),
        tfmpload.Weighted(labels + 1.0),
        tfmpload.Blocks([10, length - 10]),
        lambda epoch: np.random.permutation(length)[: 24 + 3 * epoch],
    ]
    sampler, on_error = draw.choice(samplers), draw.choice(["drop", "replace"])
    return {
        "source": range(length),
        "load": values,
        "batch_size": draw.choice([1, 2, 5, 8] if shards == 1 else [4, 5]),
        "sampler": sampler,
        "shuffle": sampler is None and draw.random() < 0.8,
        "seed": draw.randrange(1000),
        "shard": (draw.randrange(shards), shards),
        "drop_remainder": on_error == "replace" and draw.random() < 0.4,
        "on_error": on_error,
        "collate": draw.choice([None, None, lambda rows: np.stack(rows) + np.random.randint(9)]),
    }


def with_params(load):
    def scaled(item):
        sample, shift = load(item), tfmpload.sample_info().params.get("shift", 0)
        return {**sample, "ids": sample["ids"] + shift} if type(sample) is dict else sample + shift

    return scaled


def run(loader, draw, steps, *, sets_params):
    """Reads on while it changes params and excludes samples. Gives the batches by their steps."""
    delivered = {}
    for _ in range(steps):
        try:
            if draw.random() < 0.15:
                coming = loader.batch_at(loader.global_step).indices
                loader.exclude(draw.sample(coming, min(len(coming), 2)))
            if sets_params and draw.random() < 0.15:
                loader.set_params({"shift": draw.randrange(1000)})
            step, foreseen = loader.global_step, None
            if draw.random() < 0.2:
                foreseen = as_bytes([loader.batch_at(step).batch])
            delivered[step] = as_bytes([loader.get_batch()])
        except tfmpload.Error as error:
            assert isinstance(error, tfmpload.SampleError) or "excluded" in str(error)
            break
        assert foreseen in (None, delivered[step])
    return delivered


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sized", *stream_cases.KINDS])
@pytest.mark.parametrize("seed", range(7))
def test_any_step_comes_again_here_and_from_a_status(make_loader, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    options = sized_scenario(draw) if kind == "sized" else stream_cases.scenario(draw, kind)[0]
    options |= {"load": with_params(options["load"]), "num_workers": 0 if seed else 2}
    options |= {"max_errors": 100, "capacity": 4}
    loader, sets_params = make_loader(**options), seed % 3 == 0
    delivered = run(loader, draw, 45, sets_params=sets_params)
    status = saved(loader)
    steps = draw.sample(sorted(delivered), min(len(delivered), 8))
    for step in steps:
        assert as_bytes([loader.batch_at(step).batch]) == delivered[step]
    assert saved(loader) == status

    restored = make_loader(**options | {"num_workers": 0})
    restored.set_status(status)
    epoch_start = restored.global_step - restored.batch_idx
    for step in steps:
        try:
            assert as_bytes([restored.batch_at(step).batch]) == delivered[step]
        except tfmpload.Error as error:
            # A status doesn't keep a sampler's orders of earlier epochs.
            assert "Restore a status" in str(error) and step < epoch_start
            assert status["order"] == "own"


def test_params_that_a_status_cannot_tell_are_refused_and_never_left_out(make_loader):
    def loader_of(size):
        return make_loader(range(1, 9), scaled, batch_size=size, num_workers=0)

    loader, delivered = loader_of(4), []
    for params in ({"scale": 2, "note": "x" * 5000}, {"scale": 3}, {}, {}):
        loader.set_params(params)
        delivered += [batch.tolist() for batch in loader]
    status = saved(loader)
    assert len(json.dumps(status)) < 1000
    (restored := loader_of(4)).set_status(status)
    assert saved(restored) == status
    assert [restored.batch_at(step).batch.tolist() for step in range(2, 8)] == delivered[2:]
    (other_size := loader_of(2)).set_status(status)
    for unknowing, step in ((restored, 1), (other_size, 5)):
        with pytest.raises(tfmpload.Error, match="Restore a status"):
            unknowing.batch_at(step)
    with pytest.raises(tfmpload.StatusError, match="earlier_params"):
        restored.set_status(status | {"earlier_params": {"step": 8, "since": [[0, 1]]}})


def test_a_new_process_rebuilds_a_batch_from_a_status(make_loader, run_script):
    loader = make_loader(range(40), noisy, batch_size=4, shuffle=True)
    batches = [loader.get_batch() for _ in range(13)]
    loader.exclude([int(batches[12][0][0])])
    loader.get_batch()
    script = f"""
        import numpy as np, tfmpload
        loader = tfmpload.Loader(
            range(40), lambda item: (item, np.random.rand(3)), batch_size=4, shuffle=True
        )
        loader.set_status({saved(loader)!r})
        print(loader.batch_at(12).batch[1].tobytes().hex())
    """
    assert run_script(script).stdout.strip() == batches[12][1].tobytes().hex()


def test_a_far_step_of_a_sized_source_loads_no_more_than_a_near_one(make_loader, log):
    def load(item):
        log.add(item)
        return item

    loader = make_loader(range(10**9), load, batch_size=4, shuffle=True, num_workers=1)
    loader.batch_at(0)
    before = len(log.lines())
    found = loader.batch_at(10**12)
    assert log.numbers()[before:] == found.indices == found.items == found.batch.tolist()
    assert (found.step, found.epoch, loader.global_step) == (10**12, 4000, 0)


def test_a_stream_is_read_up_to_the_step_without_load(make_loader, log):
    def load(item):
        log.add(item["id"])
        return item["id"]

    def read(part):
        return ({"id": 100 * part + n, "large": bytes(100_000)} for n in range(30))

    loader = make_loader(Stream([0, 1, 2], read), load, batch_size=4)
    found = loader.batch_at(33)
    assert (found.epoch, found.indices) == (1, [(1, 10), (1, 11), (1, 12), (1, 13)])
    assert [item["id"] for item in found.items] == found.batch.tolist() == [110, 111, 112, 113]
    assert set(log.numbers()) == {0, 1, 2, 3, 110, 111, 112, 113}  # And the first batch.


def test_a_mix_names_the_source_and_pack_the_items_in_its_rows(make_loader):
    mix = Mix([["a", "bb"], Stream(["ccc"], lambda word: [word] * 2)], length=4)
    found = make_loader(mix, len, batch_size=4, num_workers=0).batch_at(0)
    expected = {(0, 0): "a", (0, 1): "bb", (1, (0, 0)): "ccc", (1, (0, 1)): "ccc"}
    assert dict(zip(found.indices, found.items, strict=True)) == expected

    packed = make_loader(range(9), lambda n: [n] * n, collate=Pack(4), batch_size=2, num_workers=0)
    found = packed.batch_at(1)
    assert found.batch["tokens"].tolist() == [[4, 4, 5, 5], [5, 5, 5, 6]]
    assert found.indices == found.items == [4, 5, 6]


def test_the_running_pass_loads_nothing_again(make_loader, log):
    def read(part):
        for number in range(200):
            log.add(f"{part} {number}")
            yield number

    loader = make_loader(Stream([0], read), batch_size=10, num_workers=1)
    batches = iter(loader)
    first, pids = next(batches), [each["pid"] for each in loader.stats()["workers"]]
    wait_until(lambda: len(log.lines()) >= 200)
    assert loader.batch_at(0).batch.tolist() == first.tolist()
    loader._pipeline.replay.close()
    read_so_far = len(log.lines())
    assert np.concatenate([first, *itertools.islice(batches, 18)]).tolist() == list(range(190))
    assert len(log.lines()) == read_so_far and loader.errors == []
    assert [each["pid"] for each in loader.stats()["workers"]] == pids


def test_its_worker_stops_with_the_loader():
    before = set(worker_processes())
    for end in (Loader.close, lambda _: None):
        loader = Loader(range(8), noisy, batch_size=2, num_workers=2)
        loader.batch_at(1)
        assert len(set(worker_processes()) - before) == 1
        end(loader)
        del loader
        wait_until(lambda: not set(worker_processes()) - before)


def test_steps_after_passes_that_were_left_early_are_found_or_refused(make_loader):
    options = {"source": Stream([30], range), "load": noisy, "batch_size": 3, "seed": 1}
    loader, delivered = make_loader(**options, num_workers=0), []
    for _ in range(6):
        delivered += itertools.islice(loader, 4)
    assert as_bytes(loader.batch_at(step).batch for step in range(24)) == as_bytes(delivered)
    restored = make_loader(**options, num_workers=0)
    restored.set_status(saved(loader))
    assert as_bytes([restored.batch_at(21).batch]) == as_bytes([delivered[21]])
    with pytest.raises(tfmpload.Error, match="has left an epoch early"):
        restored.batch_at(6)


def test_what_cannot_be_rebuilt_is_an_error(make_loader):
    steered = make_loader(range(8), batch_size=4, sampler=lambda epoch: range(8), num_workers=0)
    with pytest.raises(tfmpload.Error, match="has not given yet"):
        steered.batch_at(2)
    counter = itertools.count()
    drifting = make_loader(lambda: (next(counter) for _ in range(9)), batch_size=2, num_workers=0)
    with pytest.raises(tfmpload.Error, match=r"other items|repeat"):
        drifting.batch_at(1)
    with pytest.raises(ValueError, match="step must be at least 0"):
        steered.batch_at(-1)


class PyDataset:
    """tfmpload knows Keras's class by its name and its module."""

    __module__ = "keras.utils"


def test_a_pydataset_is_replayed_apart_from_the_users_object(make_loader):
    class Shuffling(PyDataset):
        def __init__(self):
            self.order, self.note = np.arange(8), "first"

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.order[2 * index : 2 * index + 2].copy()

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    loader = make_loader(source := Shuffling(), batch_size=None, num_workers=0)
    delivered = [loader.get_batch().tolist() for _ in range(9)]
    order, source.note = source.order, "changed by a callback"
    coming = [loader.batch_at(step).batch.tolist() for step in range(14)]
    assert source.order is order and source.note == "changed by a callback"
    assert coming == delivered + [loader.get_batch().tolist() for _ in range(5)]
