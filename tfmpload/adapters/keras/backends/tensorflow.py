"""On TensorFlow, batches come through tf.data, and steps are graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.backends.base import Access, Backend
from tfmpload.adapters.keras.backends.graphs import StepsByShape
from tfmpload.adapters.keras.backends.stopwatch import Stopwatch
from tfmpload.adapters.keras.random_ops import is_random_op


class TensorFlow(Backend):
    reads_tf_data = True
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

    def stopwatch(self, model: Any) -> Any:
        return Stopwatch(model)

    def looks_at_a_batch(self, model: Any) -> bool:
        return bool(model.distribute_strategy.num_replicas_in_sync > 1)

    def before_step(self, model: Any, name: str, rows: int) -> None:
        StepsByShape.take_next_step(model, name, rows)

    def watch_for_random_ops(self, model: Any, found: set[str]) -> None:
        attributes, train = vars(model), model.train_function

        def note(
            kind: str, inputs: Any, settings: Any, *_: Any, graph: Any = None, **__: Any
        ) -> None:
            # While a graph is traced, only initializers run eagerly.
            if (graph is not None or model.run_eagerly) and is_random_op(
                kind, (settings or ())[::2]
            ):
                found.add(kind)

        def once(iterator: Any) -> Any:
            attributes["train_function"] = train
            op_callbacks.add_op_callback(note)
            try:
                return train(iterator)
            finally:
                op_callbacks.remove_op_callback(note)

        attributes["train_function"] = once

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

    def variable(self, value: Any, *, is_buffer: bool) -> Any:
        return None if value.dtype == tf.string else value

    def inner_state(self, value: Any) -> Access | None:
        if isinstance(value, tf.Variable) and value.dtype == tf.string:
            return lambda: _plain(value), value.assign
        if not isinstance(value, tf.lookup.experimental.MutableHashTable):
            return None

        def assign(saved: Any) -> None:
            value.remove(value.export()[0])
            if len(saved[0]):
                value.insert(*saved)

        return lambda: [_plain(each) for each in value.export()], assign

    def to_array(self, value: Any) -> Any:
        return super().to_array(value) if isinstance(value, tf.Tensor) else None


def _plain(tensor: Any) -> Any:
    """Strings as nested lists of bytes."""
    return (
        np.array(tensor.numpy(), object).tolist() if tensor.dtype == tf.string else tensor.numpy()
    )


BACKEND = TensorFlow()
