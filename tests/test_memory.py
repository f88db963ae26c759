"""Which slots of shared memory keep their pages between uses."""

import sys

import pytest

from tfmpload.workers.local.arena import Arena

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux frees a slot's pages")


@pytest.fixture
def arena():
    arena = Arena()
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
