"""What `for_keras` returns. Keras's libraries can take it for a dataset of tf.data or Grain.

KerasHub's tasks and `adapt` test their data with `isinstance`, and then call `map` or loop over it.
Both dataset classes are abstract, so this class registers with them, and has what the callers use.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tfmpload.adapters.keras import backends, internals
from tfmpload.assembly import order_of
from tfmpload.errors import Error
from tfmpload.loader import Loader, port_of
from tfmpload.samples.draws import draws_for, with_generators_restored
from tfmpload.script.generators import Generators


class KerasData:
    """Iterating gives one epoch of `loader`, as NumPy arrays.

    `dataset` is the tf.data dataset that Keras is to read, or None if it reads the loader itself.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader, self._is_mapped = loader, False
        self._functions: tuple[Callable[[Any], Any], ...] = ()  # From `map`, without a dataset.
        self._tf_data: Any = None
        self.dataset = self._as_tf_data() if backends.current().reads_tf_data else None
        port_of(loader).start_workers()

    def __repr__(self) -> str:
        return f"for_keras({self.loader!r})"

    def __iter__(self) -> Iterator[Any]:
        order = order_of(port_of(self.loader).pipeline.plan)
        if order.shard_count > 1 and not order.is_shard_given and internals.is_adapting():
            raise Error(
                "Each process reads only its shard of this data, so adapt would give each another "
                "layer. Adapt on a tfmpload.Loader of its own, which has no shard."
            )
        if self._is_mapped and self.dataset is not None:
            return iter(self.dataset)  # type: ignore[no-any-return]
        return self.mapped(iter(self.loader))

    def __len__(self) -> int:
        if self._is_mapped:  # KerasHub would otherwise count and repeat the epochs by itself.
            raise TypeError("After map, the data has no len(). Its loader has.")
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> KerasData:
        """KerasTuner copies the callbacks for each trial, and one may hold this."""
        return self

    def mapped(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For the loader's batches, each as soon as it has been read."""
        if not self._functions:
            return batches
        return map(functools.partial(self._apply, Generators({})), batches)

    def _apply(self, generators: Generators, batch: Any) -> Any:
        """A preprocessor may draw masks, so the batch's place seeds the global generators."""
        own = port_of(self.loader).cursor.current
        plan, position, results = own.plan, own.position(own.read - 1), [batch]
        order = order_of(plan)
        epoch = 0 if order.same_each_epoch else plan.epoch_of(position)

        def call() -> None:
            draws = draws_for(plan.seed, f"map {order.shard_index}")
            generators.enter(draws, epoch << 32 | plan.batch_idx(position), None, epoch)
            for function in self._functions:
                results.append(function(results.pop()))

        with_generators_restored(call)
        return results[-1]

    # As a dataset.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this first. So the libraries may be imported after `for_keras`."""
        tf, grain = sys.modules.get("tensorflow"), sys.modules.get("grain")
        for module, name in [(getattr(tf, "data", None), "Dataset"), (grain, "IterDataset")]:
            if hasattr(module, name):
                getattr(module, name).register(KerasData)
        return KerasData

    def map(self, function: Callable[..., Any], **options: Any) -> KerasData:
        """That of tf.data if TensorFlow is imported, as KerasHub then expects. Or else Grain's."""
        if sys.modules.get("tensorflow"):
            return self._with(dataset=self._as_tf_data().map(function, **options))
        return self._with(_functions=(*self._functions, function))

    def prefetch(self, buffer_size: int) -> KerasData:
        return self._with(dataset=self._as_tf_data().prefetch(buffer_size))

    def take(self, count: int) -> Any:
        return self._as_tf_data().take(count)

    def batch(self, batch_size: int) -> KerasData:
        """`adapt` asks for this if the input has one axis, which it takes for a single sample's."""
        if not internals.is_adapting():
            raise TypeError("The data is in batches already. Pass batch_size to for_keras.")
        return self

    @property
    def element_spec(self) -> Any:
        if self.dataset is not None:
            return self.dataset.element_spec
        from tfmpload.adapters.tf.signature import element_spec

        return element_spec(port_of(self.loader).likely_spec(looks_ahead=True))

    def _as_tf_data(self) -> Any:
        if self._is_mapped and self.dataset is not None:
            return self.dataset
        if self._tf_data is None:
            from tfmpload.adapters.tf.dataset import dataset_for

            spec = port_of(self.loader).infer_spec(looks_ahead=True)
            self._tf_data = dataset_for(self.loader, spec)
        return self._tf_data

    def _with(self, **changes: Any) -> KerasData:
        changed = copy.copy(self)
        vars(changed).update(changes, _is_mapped=True)
        return changed
