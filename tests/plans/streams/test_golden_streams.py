"""Streams, mixes and packs keep the orders, draws and statuses that the release gave them."""

import gzip
import json
import logging
import os

import pytest
from stream_cases import FIXTURE, KINDS, agrees, golden_case, has_all_of, read, resumed

STORED = json.loads(gzip.decompress(FIXTURE.read_bytes()))
GOLDEN = {kind: STORED[kind][: int(os.environ.get("TFMPLOAD_SEEDS", 30))] for kind in KINDS}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "tfmpload")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_statuses_never_change(kind):
    """A status may gain keys."""
    other_batches, other_statuses = [], []
    for seed, stored in enumerate(GOLDEN[kind]):
        make, count = golden_case(kind, seed)
        seen, statuses = read(make(), count)
        if not agrees(seen, stored["digest"]):
            other_batches.append(seed)
        elif len(seen) > stored["digest"][0]:
            continue  # The status before the batch at which the release raised now lies behind it.
        elif not all(has_all_of(statuses[at], status) for at, status, *_ in stored["resumes"]):
            other_statuses.append(seed)
    assert (other_batches, other_statuses) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_status_gives_the_batches_that_it_always_did(kind):
    others = [
        (seed, place)
        for seed, stored in enumerate(GOLDEN[kind])
        for place, status, batch_size, expected in stored["resumes"]
        if not agrees(resumed(golden_case(kind, seed)[0], status, batch_size), expected)
    ]
    assert others == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_workers_give_the_same_batches(kind):
    for seed, stored in enumerate(GOLDEN[kind][:2]):
        make, count = golden_case(kind, seed)
        with make(num_workers=2) as loader:
            assert agrees(read(loader, count)[0], stored["digest"])
