"""Keeps the garbage collector from destroying a tf.data iterator on a thread that it waits for.

An abandoned iterator in a reference cycle, as after an exception in `fit`, may still be
prefetching. Its destructor waits for that to end. If the collector happens to run it on the
thread that is fetching the batch, or on a dispatcher's, it waits for ever.
"""

from __future__ import annotations

import _thread
import gc
import threading
from typing import Any

from tfmpload import effects
from tfmpload.executor.dispatcher import is_dispatcher_thread

_MAIN = threading.main_thread().ident
_ITERATORS = ("OwnedIterator", "OwnedMultiDeviceIterator")

fetching_threads: set[int] = set()
_spared: list[Any] = []


def _spare_iterators(phase: str, info: dict[str, int]) -> None:
    """They stay garbage, for a collection on another thread."""
    if phase == "start":
        ident = _thread.get_ident()
        if ident != _MAIN and (ident in fetching_threads or is_dispatcher_thread()):
            for generation in range(info["generation"] + 1):
                found = gc.get_objects(generation)
                _spared.extend(each for each in found if type(each).__name__ in _ITERATORS)
    elif _spared:  # One of these may have become the last reference meanwhile.
        held = _spared.copy()
        _spared.clear()
        _thread.start_new_thread(held.clear, ())


def watch() -> None:
    effects.around_garbage_collection(_spare_iterators)
