"""`for_keras`: a loader as the data of `fit`, `evaluate` and `predict`, on any backend."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfmpload.adapters.arguments import REQUIRED, loader_from
from tfmpload.adapters.keras import backends, distributed, internals, passes
from tfmpload.adapters.keras.distributed import sharding
from tfmpload.adapters.keras.distributed.lockstep import Lockstep
from tfmpload.adapters.keras.result import KerasData
from tfmpload.adapters.keras.uncapped import lift_cap
from tfmpload.adapters.origin import routes
from tfmpload.checks import is_a
from tfmpload.cursor.passes import Consumer
from tfmpload.cursor.port import Port
from tfmpload.errors import Error
from tfmpload.loader import port_of
from tfmpload.system import effects

_DISTRIBUTING = ("jax", "torch")  # TensorFlow has strategies in place of `keras.distribution`.


def for_keras(
    source: Any,
    load: Callable[[Any], Any] | str | None = None,
    *,
    batch_size: int | None = REQUIRED,
    output_signature: Any = None,
    **options: Any,
) -> KerasData:
    """Data for `fit`, `evaluate`, `predict` and `adapt`, on the TensorFlow, JAX and torch backends.

    Takes the arguments of `make_dataset`, or one ready `Loader` as `source`. Each pass is one epoch
    of the loader, which the result has as `.loader`. With `steps_per_epoch`, `fit` goes on through
    the loader's epochs.

    Where several processes train together, all call it, and a loader without a `shard` gets one.
    """
    options = {"load": load, "batch_size": batch_size, **options}
    with loader_from("for_keras", source, options) as loader:
        internals.adapt_with(_adapter_for)
        watch(port := port_of(loader))
        if not sharding.has_own_data(port, processes := distributed.current()):
            sharding.join(port, processes, processes.shard)
        if output_signature is not None:
            from tfmpload.adapters.tf import signature

            port.declare_spec(signature.declared(output_signature))
        return KerasData(loader)


def watch(port: Port) -> None:
    """Has Keras's loops tell this loader what they do."""
    passes.watch()
    if keras.backend.backend() in _DISTRIBUTING:
        internals.adapt_with(_adapter_for)
    if port.steps is None or port.on_error == "drop":
        lift_cap(port)


class _Adapter(internals.Adapter):
    """Serves one call of `fit`, `evaluate` or `predict`. Keras names its methods."""

    def __init__(self, data: Any, lockstep: Lockstep | None) -> None:
        super().__init__(data)
        self.lockstep, self._may_read_ahead = lockstep, False

    def get_numpy_iterator(self) -> Iterator[Any]:
        if self.lockstep:
            return self.lockstep.over(self._batches(), self._weighted)
        return map(self._weighted, self._batches())

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = internals.for_jax(self.get_numpy_iterator())
        return internals.in_super_batches(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        # How far a thread has come is a matter of timing, and would differ between the processes.
        may_read_ahead = self._may_read_ahead and not self.lockstep
        return backends.current().tensors(self.get_numpy_iterator(), may_read_ahead=may_read_ahead)

    def _batches(self) -> Iterator[Any]:
        raise NotImplementedError

    def _weighted(self, batch: Any) -> Any:
        return batch


class _DatasetAdapter(_Adapter):
    """Around Keras's own for a dataset from `make_dataset`."""

    def __init__(self, inner: Any, lockstep: Lockstep) -> None:
        super().__init__(internals.dataset_of(inner), lockstep)
        self._inner = inner

    @property
    def num_batches(self) -> int | None:
        return self._inner.num_batches  # type: ignore[no-any-return]

    def _batches(self) -> Iterator[Any]:
        return self._inner.get_numpy_iterator()  # type: ignore[no-any-return]


class _LoaderAdapter(_Adapter):
    def __init__(self, data: KerasData, class_weight: Any, *, repeats: bool) -> None:
        self._port = port = port_of(data.loader)
        super().__init__(data, _lockstep([port], is_direct=True))
        self._class_weight, self.repeats = class_weight, repeats
        self._may_read_ahead = not port.borrows_generators

    @property
    def num_batches(self) -> int | None:
        steps = self._port.steps
        return None if self.repeats or steps in (None, math.inf) else int(steps or 0)

    @property
    def builtin_prefetch(self) -> bool:
        """Without, Keras 3.12 on JAX would begin the loader's next epoch ahead of the callbacks."""
        return self.repeats

    def _batches(self) -> Iterator[Any]:
        cursor = self._port.cursor
        cursor.open(Consumer(repeats=self.repeats))
        while True:
            own = cursor.current
            yield from internals.dataset_of(self).mapped(self._port.batches())
            if not self.repeats or cursor.is_halted or not cursor.is_open(own):
                return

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
        return _for_other_data(functools.partial(original, x, *arguments, **options), x)
    if arguments or "class_weight" not in options:
        raise Error(f"for_keras doesn't know Keras {keras.__version__}. Upgrade tfmpload.")
    if given := [name for name in ("y", "sample_weight") if options.get(name) is not None]:
        raise ValueError(f"With for_keras, load() returns the {given[0]}. Don't pass it as well.")
    repeats = bool(options.get("steps_per_epoch")) and internals.is_training_data()
    if x.dataset is None:
        adapter: Any = _LoaderAdapter(x, options["class_weight"], repeats=repeats)
    else:
        dataset, options["shuffle"] = x.dataset.repeat() if repeats else x.dataset, False
        adapter = _for_other_data(functools.partial(original, dataset, **options), dataset)
    if not repeats and (port := port_of(x.loader)).steps is None and (steps := port.likely_steps):
        internals.show_length(adapter, steps)
    return adapter


def _for_other_data(original: Callable[[], Any], x: Any) -> Any:
    """Keras would shard a dataset from `make_dataset` once more."""
    is_ours = is_a(x, "tensorflow.python.types.data", "DatasetV2")
    is_ours &= keras.backend.backend() in _DISTRIBUTING
    if not (ports := [port_of(route.loader) for route in routes(x)] if is_ours else []):
        return original()
    processes, distribution = distributed.current(), keras.distribution.distribution()
    is_automatic = getattr(distribution, "auto_shard_dataset", False)
    if processes.count > 1 and is_automatic and all(map(sharding.suits_keras, ports)):
        for port in ports:
            sharding.join(port, processes, (0, 1))
        return original()
    if (lockstep := _lockstep(ports, is_direct=False)) is None:
        return original()
    if not is_automatic:
        return _DatasetAdapter(original(), lockstep)
    with effects.attribute_replaced(distribution, "auto_shard_dataset", False):
        return _DatasetAdapter(original(), lockstep)


def _lockstep(ports: list[Port], *, is_direct: bool) -> Lockstep | None:
    """None where Keras can run every batch as it comes. `is_direct` is without tf.data between."""
    processes, call = distributed.current(), internals.running_call()
    name = call.name if call and not call.has_data else "evaluate"  # Or it is `fit`'s validation.
    has_own_data = all(sharding.has_own_data(port, processes) for port in ports)
    if has_own_data and name == "predict" and not processes.has_global_batch:
        return None
    processes.numbers(f"the start of {name}")
    for port in ports:
        sharding.prepare(port, processes, is_direct=is_direct)
        if processes.count > 1:
            port.pipeline.prefetcher.keep_empty_batches()
    is_sharded = any(port.is_sharded for port in ports)
    if keras.backend.backend() not in _DISTRIBUTING or not (
        processes.count > 1 or processes.replicas > 1 or is_sharded
    ):
        return None
    if not is_direct:
        return Lockstep(processes, name, has_own_data=has_own_data)
    pipeline, compares = ports[0].pipeline, processes.count > 1 and not has_own_data
    comparison = sharding.Comparison(ports[0], processes) if compares else None
    return Lockstep(
        processes, name, comparison, pipeline.options.collate, has_own_data=has_own_data
    )
