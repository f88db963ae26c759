"""NumPy's global generator inside `load`, whose state is written directly for each sample."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optional import needs_speedups
from support import as_bytes

from tfmpload.samples import twister

seeded = settings(derandomize=True, deadline=None, max_examples=100)


def state(fill, key, number):
    memory = memoryview(bytearray(b"\xff" * twister.STATE_BYTES))
    fill(memory, key, number)
    return memory.tobytes()


@needs_speedups
@seeded
@given(st.integers(0, 2**64 - 1), st.integers(0, 100) | st.integers(0, 2**80))
def test_the_compiled_module_and_numpy_make_the_same_state(key, number):
    assert twister.fill_state is not twister.fill_state_with_numpy
    compiled = state(twister.fill_state, key, number)
    assert compiled == state(twister.fill_state_with_numpy, key, number)


def test_draws_are_the_same_if_numpy_lays_out_its_state_otherwise(make_loader, monkeypatch):
    def stream():
        twister.global_twister.cache_clear()
        options = {"batch_size": 4, "seed": 1, "num_workers": 0}
        return as_bytes(make_loader(range(9), lambda _: np.random.randn(999), **options))

    usual = stream()
    monkeypatch.setattr(twister, "_state_lies_as_expected", lambda: False)
    try:
        assert stream() == usual
    finally:
        twister.global_twister.cache_clear()


@pytest.mark.slow
def test_draws_are_even_and_unrelated_between_samples_also_past_the_first_state(make_loader):
    def load(item):
        return np.random.randint(2**32, size=1500, dtype=np.uint32)

    words = np.concatenate(list(make_loader(range(2000), load, batch_size=100, seed=0)))
    assert len(np.unique(words.view(np.uint64))) == words.size // 2
    for other in (0, np.roll(words, 1, axis=0), np.roll(words, 1, axis=1)):
        bits = np.unpackbits((words ^ other).view(np.uint8), axis=1)
        assert abs(bits.mean(axis=0) - 0.5).max() < 0.06  # 5.4 standard deviations, of 48,000.


@pytest.mark.parametrize("num_workers", [0, 2])
def test_load_can_seed_save_restore_and_copy_the_generator_as_anywhere(make_loader, num_workers):
    def load(item):
        np.random.randn()
        saved, twin = np.random.get_state(), copy.deepcopy(np.random.rand.__self__)
        first = np.random.randn(3)
        np.random.set_state(saved)
        assert first.tolist() == np.random.randn(3).tolist() == twin.randn(3).tolist()
        np.random.seed(item)
        return np.random.rand(1)

    batch = make_loader(range(5), load, batch_size=5, num_workers=num_workers).get_batch()
    assert batch[:, 0].tolist() == [np.random.RandomState(item).rand() for item in range(5)]


def test_a_sample_inherits_no_normal_draw_and_no_bit_generator(make_loader):
    def load(item, meddles):
        value = np.random.randn()  # NumPy draws two, and keeps the second.
        if meddles and item % 2:
            np.random.set_bit_generator(np.random.PCG64(0))
        elif not meddles:
            np.random.randn()
        return value

    def stream(meddles, workers):
        options = {"batch_size": 8, "seed": 0, "num_workers": workers}
        return as_bytes(make_loader(range(40), lambda item: load(item, meddles), **options))

    assert stream(True, 0) == stream(True, 1) == stream(False, 1)


def test_a_caller_keeps_a_bit_generator_of_another_kind(make_loader):
    def stream():
        options = {"batch_size": 4, "seed": 0, "num_workers": 0}
        return as_bytes(make_loader(range(9), lambda _: np.random.rand(), **options))

    usual, before, own = stream(), np.random.get_bit_generator(), np.random.PCG64(3)
    np.random.set_bit_generator(own)
    twister.global_twister.cache_clear()
    try:
        assert stream() == usual
        assert np.random.get_bit_generator() is own
        assert own.state == np.random.PCG64(3).state
    finally:
        np.random.set_bit_generator(before)
        twister.global_twister.cache_clear()
