"""Which slots of shared memory keep their pages between uses."""

import mmap
import os
import random
import sys

import pytest

from tfmpload.executor.shared_memory import Arena

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux frees a slot's pages")


@pytest.fixture
def arena():
    arena = Arena()
    arena.keep_spare(256 << 20)
    yield arena
    arena.close()


def use(arena, nbytes, count):
    """Takes that many slots at once, and marks them. Returns how many had the mark already."""
    slots = [arena.allocate(nbytes) for _ in range(count)]
    marked = sum(int(slot.memory[0]) for slot in slots)
    for slot in slots:
        slot.memory[0] = 1
    return marked


def test_the_shorter_runs_at_an_epochs_end_cost_the_usual_slots_nothing(arena):
    assert use(arena, 4 << 20, 8) == 0
    for size in (2 << 20, 1 << 20, 1 << 19):
        use(arena, size, 1)
    assert use(arena, 4 << 20, 8) == 8


def test_slots_of_a_size_that_is_gone_make_room_for_the_new(arena):
    use(arena, 1 << 20, 20)
    assert [use(arena, 40 << 20, 4) for _ in range(8)][-1] == 4


def resident_bytes(arena):
    return os.fstat(arena.descriptor).st_blocks * 512


def fill(arena, nbytes, mark=1):
    slot = arena.allocate(nbytes)
    slot.memory[:: mmap.PAGESIZE] = mark
    return slot


def test_slots_split_and_join_so_that_another_size_needs_no_fresh_pages(arena):
    for batches in (1, 16, 4, 1, 8):
        slots = [fill(arena, batches << 20) for _ in range(32 // batches)]
        assert resident_bytes(arena) == 32 << 20
        slots.clear()


def test_scraps_between_kept_slots_make_room_for_a_larger_size(arena):
    arena.keep_spare(16 << 20)
    kept = [fill(arena, 1 << 20) for _ in range(32)][::2]
    assert [use(arena, 2 << 20, 4) for _ in range(8)][-1] == 4
    assert all(slot.memory[0] == 1 for slot in kept)


@pytest.mark.parametrize("seed", range(5))
def test_slots_of_any_sizes_never_overlap_and_leave_little_behind(arena, monkeypatch, seed):
    arena.keep_spare(1 << 20)
    monkeypatch.setattr("tfmpload.executor.shared_memory._FIRST_SEGMENT", 1 << 20)
    draw, held = random.Random(seed), {}
    for _ in range(3000):
        mark = draw.randrange(1, 60)
        if mark in held:
            assert (held.pop(mark).memory[:: mmap.PAGESIZE] == mark).all()
        else:
            held[mark] = fill(arena, draw.randrange(1 << draw.randrange(1, 18)), mark)
    held.clear()
    assert resident_bytes(arena) <= (1 << 20) + (1 << 17)
    assert os.fstat(arena.descriptor).st_size <= 4 << 20
