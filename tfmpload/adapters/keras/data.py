"""`for_keras`: a loader as the data of `fit`, `evaluate` and `predict`, on any backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfmpload.adapters.keras import backends, internals, passes
from tfmpload.adapters.keras.uncapped import lift_cap
from tfmpload.cursor.passes import Consumer
from tfmpload.cursor.port import Port
from tfmpload.errors import Error, shown
from tfmpload.loader import Loader, port_of


def for_keras(loader: Loader) -> KerasData:
    """What `fit`, `evaluate` and `predict` take, on the TensorFlow, JAX and torch backends.

    Each pass is one epoch of the loader, which it has as `.loader`. With `steps_per_epoch`, `fit`
    goes on through the loader's epochs.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"for_keras takes a tfmpload.Loader, not {shown(loader)}.")
    internals.adapt_with(_adapter_for)
    watch(port_of(loader))
    return KerasData(loader)


def watch(port: Port) -> None:
    """Has Keras's loops tell this loader what they do."""
    passes.watch()
    if port.steps is None or port.on_error == "drop":
        lift_cap(port)


class KerasData:
    def __init__(self, loader: Loader) -> None:
        self.loader, self.dataset = loader, backends.current().dataset(loader)
        port_of(loader).start_workers()

    def __repr__(self) -> str:
        return f"for_keras({self.loader!r})"


class _Adapter(internals.Adapter):
    """Serves one call of `fit`, `evaluate` or `predict`. Keras names its methods."""

    def __init__(self, data: KerasData, class_weight: Any, *, repeats: bool) -> None:
        super().__init__(data)
        self._class_weight, self.repeats = class_weight, repeats
        self._port = port_of(data.loader)

    @property
    def num_batches(self) -> int | None:
        steps = self._port.steps
        return None if self.repeats or steps in (None, math.inf) else int(steps or 0)

    @property
    def builtin_prefetch(self) -> bool:
        """Without, Keras 3.12 on JAX would begin the loader's next epoch ahead of the callbacks."""
        return self.repeats

    def get_numpy_iterator(self) -> Iterator[Any]:
        cursor = self._port.cursor
        cursor.open(Consumer(repeats=self.repeats))
        while True:
            own = cursor.current
            yield from map(self._weighted, self._port.batches())
            if not self.repeats or cursor.is_halted or not cursor.is_open(own):
                return

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = internals.for_jax(self.get_numpy_iterator())
        return internals.in_super_batches(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        may_read_ahead = not self._port.borrows_generators
        return backends.current().tensors(self.get_numpy_iterator(), may_read_ahead=may_read_ahead)

    def _weighted(self, batch: Any) -> Any:
        if not self._class_weight:
            return batch
        if not isinstance(batch, tuple) or len(batch) != 2 or keras.tree.is_nested(batch[1]):
            raise ValueError(
                "class_weight needs samples of the form (inputs, label), with one label and no "
                "weight. Otherwise return the weight from load(), as the third part."
            )
        return *batch, internals.sample_weights(batch[1], self._class_weight)


def _adapter_for(original: Callable[..., Any], x: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(x, KerasData):
        return original(x, *arguments, **options)
    if arguments or "class_weight" not in options:
        raise Error(f"for_keras doesn't know Keras {keras.__version__}. Upgrade tfmpload.")
    if given := [name for name in ("y", "sample_weight") if options.get(name) is not None]:
        raise ValueError(f"With for_keras, load() returns the {given[0]}. Don't pass it as well.")
    port = port_of(x.loader)
    if getattr(keras.distribution.distribution(), "num_processes", 1) > 1 and not port.is_sharded:
        port.say("Every process trains on the same batches. Give each Loader its shard=.")
    repeats = bool(options.get("steps_per_epoch")) and internals.is_training_data()
    if x.dataset is None:
        return _Adapter(x, options["class_weight"], repeats=repeats)
    return original(x.dataset.repeat() if repeats else x.dataset, **{**options, "shuffle": False})
