"""On TensorFlow, batches come through tf.data, and steps are graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tfmpload.keras import internals
from tfmpload.keras.backends.base import Backend
from tfmpload.keras.backends.graphs import StepsByShape
from tfmpload.keras.backends.stopwatch import Stopwatch
from tfmpload.loader import Loader
from tfmpload.tf.dataset import make_dataset


class TensorFlow(Backend):
    variable_types = (tf.Variable,)
    dead_ends = (
        tf.Tensor,
        tf.TensorShape,
        tf.Graph,
        tf.Operation,
        tf.data.Dataset,
        tf.data.Iterator,
        tf.distribute.Strategy,
        tf.distribute.DistributedDataset,
        tf.types.experimental.ConcreteFunction,
    )

    def dataset(self, loader: Loader) -> Any:
        return make_dataset(loader)

    def stopwatch(self, model: Any) -> Any:
        return Stopwatch(model)

    def looks_at_a_batch(self, model: Any) -> bool:
        return bool(model.distribute_strategy.num_replicas_in_sync > 1)

    def before_step(self, model: Any, name: str, rows: int) -> None:
        StepsByShape.take_next_step(model, name, rows)

    def first_batch(self, fit: internals.Fit) -> Any:
        return next(iter(fit.adapter.get_tf_dataset()))

    def build(self, model: Any, first_batch: Callable[[], Any]) -> bool:
        strategy = model.distribute_strategy
        if self.looks_at_a_batch(model):  # `fit` has built it.
            return True
        if not model.run_eagerly:  # Tracing trains nothing, and suits any train_step.
            step = tf.autograph.experimental.do_not_convert(
                lambda batch: strategy.run(model.train_step, args=(batch,))
            )
            tf.function(step).get_concrete_function(first_batch())
            return True
        if type(model).train_step is not keras.Model.train_step:
            return False
        model.test_on_batch(*keras.utils.unpack_x_y_sample_weight(first_batch()))
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        return True

    def replicas(self, model: Any, variable: Any) -> tuple[Any, ...]:
        return tuple(model.distribute_strategy.experimental_local_results(variable))

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(value, tf.types.experimental.GenericFunction):
            return [("function", getattr(value, "python_function", None))]
        return None

    def mark(self, value: Any) -> object:
        if isinstance(value, tf.Variable) and value.dtype == tf.string:
            return repr(value.numpy())
        if isinstance(value, tf.lookup.experimental.MutableHashTable):
            return int(value.size())
        return 0 if isinstance(value, tf.random.Generator) else None  # Its state is a variable.


BACKEND = TensorFlow()
