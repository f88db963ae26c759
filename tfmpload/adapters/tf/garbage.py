"""Keeps the garbage collector from destroying a tf.data iterator on a thread that it waits for.

An abandoned iterator in a reference cycle, as after an exception in `fit`, may still be
prefetching. Its destructor waits for that to end. If the collector happens to run it on the
thread that is fetching the batch, or on a dispatcher's, it waits for ever.
"""

from __future__ import annotations

import _thread
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tfmpload.executor.dispatcher import is_dispatcher_thread
from tfmpload.system import effects

_MAIN = threading.main_thread().ident
_ITERATORS = {
    "iterator_ops": "OwnedIterator",
    "multi_device_iterator_ops": "OwnedMultiDeviceIterator",
}

fetching_threads: set[int] = set()
_iterators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_spared: list[Any] = []


def _spare_iterators(phase: str, info: dict[str, int]) -> None:
    """They stay garbage, for a collection on another thread."""
    if phase == "start":
        ident = _thread.get_ident()
        if ident != _MAIN and (ident in fetching_threads or is_dispatcher_thread()):
            _spared.extend([reference() for reference in _iterators.valuerefs()])
    elif _spared:  # One of these may have become the last reference meanwhile.
        held = _spared.copy()
        _spared.clear()
        _thread.start_new_thread(held.clear, ())


def _noted(original: Callable[..., None], iterator: Any, *arguments: Any, **options: Any) -> None:
    """`gc.get_objects` would find them too, but crashes threads whose objects are half built."""
    _iterators[id(iterator)] = iterator
    original(iterator, *arguments, **options)


def watch() -> None:
    for module, name in _ITERATORS.items():
        kind = getattr(sys.modules.get(f"tensorflow.python.data.ops.{module}"), name, None)
        if kind is not None:
            effects.wrap(kind, "__init__", _noted)
    effects.around_garbage_collection(_spare_iterators)
