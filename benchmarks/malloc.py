"""Gives a peer the settings of glibc's malloc that tfmpload's workers have, or better ones."""

import ctypes
import os

# For each variable: its number for `mallopt`, and its value.
_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 1 << 30),
    "MALLOC_MMAP_THRESHOLD_": (-3, 1 << 30),
    # Without it, a thread's arena gives memory back in blocks of 64 MB, whatever the thresholds.
    "MALLOC_TOP_PAD_": (-2, 128 << 20),
    "MALLOC_ARENA_MAX": (-8, 1),
}


def keep_freed_memory(*, one_arena: bool) -> None:
    """For this process and for those that it starts. With one arena, threads share one lock."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    for variable, (number, value) in _SETTINGS.items():
        if one_arena or variable != "MALLOC_ARENA_MAX":
            os.environ[variable] = str(value)
            mallopt(number, value)
