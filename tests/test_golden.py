"""The orders, draws and statuses that are the same on every system, and with NumPy 1 and 2."""

import json
import random
from pathlib import PureWindowsPath

import numpy as np
import pytest
from stored import LENGTH, NAMES, SAMPLERS, after, first, fixture_loader, inline, items
from stream_cases import has_all_of
from support import FIXTURES

import tfmpload
from tfmpload.sources.digest import names_digest

GOLDEN = json.loads((FIXTURES / "golden.json").read_text())
ORDERS = {
    "balanced": ("balanced 8cf2bee6e623dc4c", [37, 32, 55, 26, 18, 35, 40, 43], 83515),
    "weighted": ("weighted 70 8a4ffb384f16d8a1", [19, 47, 10, 34, 13, 42, 43, 22], 76780),
    "buckets": ("buckets b57490f2bfc744dc", [39, 29, 2, 33, 25, 6, 37, 56], 54236),
    "blocks": ("blocks 2 e9a5a6bb57fd24ee", [40, 39, 24, 11, 21, 26, 35, 38], 54841),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_orders_and_fingerprints_never_change(name):
    sampler = SAMPLERS[name]
    loader = inline(range(LENGTH), batch_size=8, sampler=sampler, seed=5)
    for _ in range(3):
        loader.skip_epoch()
    ids = items(loader)
    checksum = sum(place * index for place, index in enumerate(ids))
    assert (sampler.fingerprint(), ids[:8], checksum) == ORDERS[name]


@pytest.mark.parametrize("number", [1, 2])
def test_each_format_is_still_read_and_the_latest_is_written(number):
    saved = json.loads((FIXTURES / f"status-format-{number}.json").read_text())
    assert (after(inline(NAMES, seed=7), 6) == saved["status"]) == (number == 2)
    loader = inline(NAMES, seed=None)
    loader.set_status(saved["status"])
    assert items(loader) == saved["rest"]


@pytest.mark.parametrize("spell", [str, PureWindowsPath])
def test_a_status_fits_paths_with_either_separator(spell):
    saved = json.loads((FIXTURES / "status-format-2.json").read_text())
    loader = inline([spell(f"D:\\moved\\{PureWindowsPath(name)}") for name in NAMES], seed=7)
    assert (
        after(inline([spell(name) for name in NAMES], str, seed=7), 6)["names"]
        == saved["status"]["names"]
    )
    loader.set_status(saved["status"])
    assert loader.global_step == 6


def test_a_released_status_still_fits_names_with_backslashes():
    saved = json.loads((FIXTURES / "status-format-1-backslashes.json").read_text())
    loader = inline([name.replace("/", "\\") for name in NAMES], seed=7)
    loader.set_status(saved)
    assert loader.global_step == 1


def test_a_status_of_format_3_gives_the_batches_that_it_always_did():
    stored = json.loads((FIXTURES / "status-format-3.json").read_text())
    resumed, fresh = fixture_loader(), fixture_loader()
    resumed.set_status(stored["status"])
    first(fresh, stored["status"]["step"])
    assert has_all_of(after(fresh, 0), stored["status"])
    for loader in (resumed, fresh):
        assert [batch["tokens"].tolist() for batch in first(loader, 4)] == stored["tokens"]


def order_heads(length):
    loader = inline(range(length), batch_size=10, seed=7)
    head = loader.get_batch().tolist()
    loader.skip_epoch()
    return [head, loader.get_batch().tolist()]


def draws(item):
    """NumPy promises the raw bits of a bit generator, but not its distributions."""
    raw = int(tfmpload.rng().bit_generator.random_raw()) >> 1
    return {"rng": raw, "numpy": int(np.random.randint(2**31)), "random": random.getrandbits(32)}


def drawn(loader):
    return [{key: value.tolist() for key, value in loader.get_batch().items()} for _ in range(2)]


@pytest.mark.parametrize("length", GOLDEN["orders"])
def test_shuffles_never_change(length):
    assert order_heads(int(length)) == GOLDEN["orders"][length]


@pytest.mark.parametrize("workers", [0, 1])
def test_draws_never_change(make_loader, workers):
    loader = make_loader(range(3), draws, batch_size=3, seed=7, num_workers=workers)
    assert drawn(loader) == GOLDEN["draws"]


def test_the_digest_of_names_never_changes():
    sources = {"paths": NAMES, "pairs": [(name, 0) for name in NAMES[::-1]], "text": ["é", "猫"]}
    assert {kind: names_digest(source) for kind, source in sources.items()} == GOLDEN["names"]
