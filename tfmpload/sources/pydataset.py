"""Keras's `PyDataset`, also known as `Sequence`, as a source. Keras is never imported here."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

_BASES = ("PyDataset", "Sequence")


class PyDataset:
    """Stands in for Keras's class as the base of the user's, so that workers need no Keras."""

    workers, use_multiprocessing, max_queue_size = 1, False, 10

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    @property
    def num_batches(self) -> int:
        return len(self)  # type: ignore[arg-type]

    def on_epoch_begin(self) -> None:
        pass

    def on_epoch_end(self) -> None:
        pass


class Batches:
    """Gives a `PyDataset` the `len()` that it may lack."""

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence

    def __len__(self) -> int:
        if not hasattr(self.sequence, "num_batches"):  # Older Keras knows only `len`.
            return len(self.sequence)
        return ENDLESS if (count := self.sequence.num_batches) is None else int(count)

    def __getitem__(self, index: int) -> Any:
        return self.sequence[index]

    def hook(self, name: str) -> Any:
        """The method, unless it is the base class's, which does nothing."""
        method = getattr(self.sequence, name, None)
        owner = getattr(method, "__qualname__", "").partition(".")[0]
        return None if _is_from_keras(method) and owner in _BASES else method


def is_keras_base(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and kind.__name__ in _BASES and _is_from_keras(kind)


def is_sequence(source: Any) -> bool:
    return any(map(is_keras_base, type(source).__mro__))


def proxy() -> type:
    return PyDataset


def reduce_image_iterator(iterator: Any) -> Any:
    """An `ImageDataGenerator`'s iterator has a lock and a generator, which `[i]` doesn't use."""
    state = {**vars(iterator), "lock": None, "index_generator": None}
    return _image_iterator, (type(iterator), state)


def _image_iterator(kind: type, state: dict[str, Any]) -> Any:
    iterator: Any = object.__new__(kind)
    vars(iterator).update(state, lock=threading.Lock())
    iterator.index_generator = iterator._flow_index()
    return iterator


def order_images(iterator: Any) -> None:
    """Gives such an iterator its first order, which each worker would otherwise draw for itself."""
    if iterator.index_array is None or iterator.shuffle:
        if iterator.seed is not None:  # As Keras does, which keeps images and masks in pairs.
            np.random.seed(iterator.seed)
        iterator.on_epoch_end()


def _is_from_keras(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith(("keras.", "tf_keras."))


ENDLESS = 2**53  # The length of a source that has `[i]` and no end. JSON tools keep it intact.
