"""The batches of a bare loader: order, randomness, position and memory."""

import gc
import os
import random
import warnings
from random import gauss

import numpy as np
import pytest
from numpy.random import rand
from optional import needs_posix, needs_torch
from support import as_bytes, noisy, wait_until, worker_processes

import tfmpload


def every_generator(item):
    return item, np.random.rand(), np.random.randn(), random.random(), tfmpload.rng().random()


def epochs(loader, count):
    return [batch for _ in range(count) for batch in loader]


def test_batches_come_in_order_with_a_short_last_one(make_loader):
    loader = make_loader(range(10), batch_size=4)
    assert len(loader) == 3
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_drop_remainder_leaves_out_the_short_batch(make_loader):
    loader = make_loader(range(10), batch_size=4, drop_remainder=True)
    assert [len(batch) for batch in epochs(loader, 2)] == [4] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        {"load": every_generator},
        {"load": every_generator, "collate": lambda s: np.array(s) + np.random.rand()},
        {"load": lambda items: np.array(list(map(every_generator, items))), "load_batches": True},
        {"load": lambda item: np.array([every_generator(item)]), "batch_size": None},
    ],
    ids=["stacked", "collate", "load_batches", "ready batches"],
)
def test_stream_is_the_same_for_any_workers_and_capacity(make_loader, way):
    options = {"batch_size": 7, "shuffle": True, "seed": 3, **way}
    streams = [
        as_bytes(epochs(make_loader(range(90), num_workers=n, capacity=capacity, **options), 2))
        for n, capacity in [(0, None), (1, 1), (2, None), (3, 2), (None, None)]
    ]
    assert all(stream == streams[0] for stream in streams)


@pytest.mark.slow
def test_no_two_samples_share_their_draws_and_epochs_differ(make_loader):
    def load(item):
        return item, np.array(every_generator(item)[1:])

    loader = make_loader(range(50_000), load, batch_size=1000, shuffle=True, seed=0)
    items, draws = map(np.concatenate, zip(*epochs(loader, 3), strict=True))
    assert len(np.unique(draws)) == draws.size
    first, second, _ = items.reshape(3, -1)
    assert sorted(first) == sorted(second) == list(range(50_000))
    assert first.tolist() != second.tolist()
    uniform = draws[:, 0]
    assert abs(uniform.mean() - 0.5) < 0.005
    assert abs(np.corrcoef(uniform[:-1], uniform[1:])[0, 1]) < 0.01


def test_functions_imported_from_a_generator_by_name_are_seeded_too(make_loader):
    def load(item):
        return gauss(0, 1), rand()

    inline, workers = (
        make_loader(range(9), load, batch_size=2, seed=1, num_workers=n) for n in (0, 2)
    )
    assert as_bytes(inline) == as_bytes(workers)


def test_random_is_seeded_when_only_a_later_sample_uses_it(make_loader):
    def load(item):
        return random.randrange(10**9) if item % 7 == 5 else 0

    inline, workers = (
        make_loader(range(30), load, batch_size=4, seed=1, num_workers=n) for n in (0, 2)
    )
    assert as_bytes(inline) == as_bytes(workers)


@needs_torch
def test_torch_is_seeded_even_if_load_is_the_first_to_import_it(make_loader):
    def load(item):
        import torch

        return torch.rand(2)

    import torch

    state = torch.get_rng_state()
    inline, workers = (
        make_loader(range(8), load, batch_size=4, seed=1, num_workers=n) for n in (0, 1)
    )
    batches = list(inline)
    assert as_bytes(batches) == as_bytes(workers)
    assert len(np.unique(batches)) == 16
    assert torch.equal(torch.get_rng_state(), state)


def test_same_each_epoch_repeats_order_and_draws(make_loader):
    loader = make_loader(range(20), noisy, batch_size=6, shuffle=True, same_each_epoch=True)
    assert as_bytes(loader) == as_bytes(loader)
    assert loader.epoch == 2


def test_seed_none_follows_numpys_global_seed(make_loader):
    streams = []
    for seed in (5, 5, 6):
        np.random.seed(seed)
        streams.append(as_bytes(make_loader(range(20), noisy, batch_size=5, num_workers=0)))
    assert streams[0] == streams[1] != streams[2]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_callers_generators_are_left_as_they_were(make_loader, num_workers):
    def draws(between):
        random.seed(1), np.random.seed(1), np.random.randn()
        between()
        return random.random(), np.random.randn(), np.random.rand()

    options = {"batch_size": 3, "seed": 0, "num_workers": num_workers}
    assert draws(lambda: list(make_loader(range(9), every_generator, **options))) == draws(tuple)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_sample_info_and_rng_work_below_getitem(make_loader, num_workers):
    class Source:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert tfmpload.rng().random() != tfmpload.rng().random()
            return tuple(tfmpload.sample_info())

    loader = make_loader(Source(), batch_size=4, num_workers=num_workers)
    assert np.array(epochs(loader, 2)).tolist() == [[[0, 1, 2, 3], [e] * 4] for e in (0, 1)]
    assert tfmpload.sample_info() is None
    assert tfmpload.rng().random() != tfmpload.rng().random()


def test_position_counts_batches_handed_over(make_loader):
    loader = make_loader(range(10), batch_size=4, shuffle=True).start()
    order = loader.data_ids
    seen = [(loader.epoch, loader.batch_idx, loader.global_step)]
    batches = []
    for _ in range(4):
        batches.append(loader.get_batch())
        seen.append((loader.epoch, loader.batch_idx, loader.global_step))
    assert seen == [(0, 0, 0), (0, 1, 1), (0, 2, 2), (1, 0, 3), (1, 1, 4)]
    assert np.concatenate(batches).tolist() == order + loader.data_ids[:4]


def test_a_look_at_the_first_batch_moves_nothing(make_loader):
    loader, twin = (make_loader(range(20), noisy, batch_size=4, shuffle=True, seed=0) for _ in "ab")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            next(iter(loader))
        assert loader.batch_idx == 1
        passing = iter(loader)
    assert loader.batch_idx == 0
    assert as_bytes(passing) == as_bytes(twin)


def test_after_a_break_the_status_makes_the_next_pass_go_on(make_loader):
    loader = make_loader(range(8), batch_size=2)
    for batch in loader:
        if batch[0] == 2:
            break
    loader.set_status(loader.get_status())
    assert np.concatenate(list(loader)).tolist() == [4, 5, 6, 7]
    assert np.concatenate(list(loader)).tolist() == list(range(8))


def test_skip_epoch_ends_the_pass_and_goes_to_the_next_epoch(make_loader):
    loader, twin = (make_loader(range(20), noisy, batch_size=4, shuffle=True, seed=0) for _ in "ab")
    assert len([loader.skip_epoch() for _ in loader]) == 1
    assert (loader.epoch, loader.batch_idx) == (1, 0)
    assert as_bytes(loader) == as_bytes(epochs(twin, 2)[5:])


def test_iterators_and_get_batch_have_cursors_of_their_own(make_loader):
    loader = make_loader(range(6), batch_size=2)
    assert loader.get_batch().tolist() == [0, 1]
    pairs = [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == [([0, 1], [0, 1]), ([2, 3], [2, 3]), ([4, 5], [4, 5])]
    assert loader.epoch == 1
    assert loader.get_batch().tolist() == [2, 3]


def test_one_pool_serves_all_epochs_and_loads_across_their_boundary(make_loader, log):
    def load(item):
        log.add(tfmpload.sample_info().epoch)
        return os.getpid()

    loader = make_loader(range(8), load, batch_size=4, capacity=2)
    pids = set(np.concatenate(list(loader)))
    wait_until(lambda: log.numbers().count(1) == 8)
    pids |= set(np.concatenate(epochs(loader, 3)))
    assert pids <= {process.pid for process in worker_processes()}


def test_no_more_than_capacity_is_loaded_ahead(make_loader, log):
    loader = make_loader(range(1000), lambda i: log.add(i) or i, batch_size=5, capacity=3)
    loader.get_batch()
    wait_until(lambda: len(set(log.lines())) >= 20)
    loader.close()
    assert set(log.numbers()) == set(range(20))


def test_workers_share_the_rows_of_the_first_batch(make_loader, log):
    def load(item):
        log.add(os.getpid())
        wait_until(lambda: len(set(log.lines())) == 2)
        return os.getpid()

    assert len(set(make_loader(range(8), load, batch_size=8, capacity=1).get_batch())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("collate", [None, np.stack])
def test_kept_batches_are_never_overwritten(make_loader, collate):
    def load(item):
        return np.full((64, 64), item, np.int32)

    kept = list(make_loader(range(1200), load, batch_size=4, capacity=2, collate=collate))
    gc.collect()
    assert np.array_equal(np.concatenate(kept)[:, -1, -1], np.arange(1200))


def mapping_of(array):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return line


@pytest.mark.parametrize(
    "collate", [None, lambda samples: tuple(map(np.stack, zip(*samples, strict=True)))]
)
@needs_posix
def test_large_arrays_are_aligned_views_of_shared_memory_that_labels_dont_pin(make_loader, collate):
    def load(item):
        return np.ones((101, 101), np.uint8), np.ones((99, 99), np.uint8), item

    loader = make_loader(range(400), load, batch_size=5, collate=collate, capacity=2)
    addresses = set()
    labels = []
    for image, mask, label in loader:
        assert image.ctypes.data % 64 == mask.ctypes.data % 64 == 0
        assert "tfmpload-slots" in mapping_of(image)
        addresses.add(image.ctypes.data)
        labels.append(label)
    assert len(addresses) < 12


def test_batches_outlive_their_loader_which_can_start_again(make_loader):
    with make_loader(range(8), lambda i: np.full(5000, i), batch_size=4) as loader:
        passing = iter(loader)
        kept = next(passing)
    assert not worker_processes()
    assert kept[:, -1].tolist() == [0, 1, 2, 3]
    with pytest.raises(tfmpload.Error, match="closed"):
        next(passing)
    assert len(list(loader)) == 2
