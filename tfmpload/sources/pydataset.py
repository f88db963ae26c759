"""Keras's `PyDataset`, also known as `Sequence`, as a source. Keras is never imported here."""

from __future__ import annotations

from typing import Any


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
        if (count := self.sequence.num_batches) is None:
            raise ValueError("source is an endless PyDataset. Give it a number of batches.")
        return int(count)

    def __getitem__(self, index: int) -> Any:
        return self.sequence[index]

    def hook(self, name: str) -> Any:
        """The method, if the user has written one."""
        method = getattr(self.sequence, name, None)
        return None if _is_from_keras(method) else method


def is_keras_base(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and kind.__name__ in ("PyDataset", "Sequence") and _is_from_keras(kind)


def is_sequence(source: Any) -> bool:
    return any(map(is_keras_base, type(source).__mro__))


def stand_in() -> type:
    return PyDataset


def _is_from_keras(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith(("keras.", "tf_keras."))
