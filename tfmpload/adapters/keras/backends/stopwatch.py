"""Times the model's own calls for its next batch, at the very end of the tf.data pipeline.

With `steps_per_execution` those calls are inside a graph, so there the clock is too.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmpload.adapters.tf.variables import host_variables


class Stopwatch:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._eager_seconds = 0.0
        self._is_in_graph = False
        [self._graph_seconds] = host_variables(tf.float64, 0)

    @property
    def seconds(self) -> float:
        """The wait so far."""
        in_graph = float(self._graph_seconds.numpy()) if self._is_in_graph else 0.0
        return self._eager_seconds + in_graph

    def attach(self, fit: object) -> None:
        pass

    def time_next_step(self) -> None:
        """Only one: Keras tells no callback when `fit` raises, so nothing could undo more."""
        attributes, train = vars(self.model), self.model.train_function  # Its setattr is slow.

        def once(iterator: Any) -> Any:
            attributes["train_function"] = train
            return train(self._timed(iterator))

        attributes["train_function"] = once

    def _timed(self, iterator: Any) -> Any:
        if isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator)):
            return _TimedIterator(iterator, self)
        return iterator

    def time(self, fetch: Callable[[], Any]) -> Any:
        if tf.executing_eagerly():
            start = time.perf_counter()
            batch = fetch()
            self._eager_seconds += time.perf_counter() - start
            return batch
        self._is_in_graph = True
        # Reading a weight puts this behind the step that writes it. Otherwise the fetch would run
        # beside that step, and the time of both would count as waiting.
        weights = [tf.convert_to_tensor(each) for each in self.model.trainable_variables[-1:]]
        with tf.control_dependencies(weights), tf.device("CPU:0"):
            began = tf.timestamp()
        with tf.control_dependencies([began]):
            batch = fetch()
        tensors = tf.nest.flatten(batch, expand_composites=True)
        with tf.control_dependencies(tensors), tf.device("CPU:0"):
            self._graph_seconds.assign_add(tf.timestamp() - began, read_value=False)
        return batch


class _TimedIterator(tf.distribute.DistributedIterator):  # type: ignore[misc]
    """Keras accepts two kinds of iterator. This base is the one that is a mere interface."""

    def __init__(self, iterator: Any, stopwatch: Stopwatch) -> None:
        self.iterator, self._stopwatch = iterator, stopwatch

    @property
    def element_spec(self) -> Any:
        return self.iterator.element_spec

    def get_next(self) -> Any:
        return self._stopwatch.time(self.iterator.get_next)

    def get_next_as_optional(self) -> Any:
        return self._stopwatch.time(self.iterator.get_next_as_optional)

    def __next__(self) -> Any:
        return self._stopwatch.time(self.iterator.__next__)

    def __tf_flatten__(self) -> tuple[Any, Any]:
        return self._stopwatch, (self.iterator,)

    @classmethod
    def __tf_unflatten__(cls, stopwatch: Stopwatch, parts: Any) -> _TimedIterator:
        return cls(parts[0], stopwatch)

    def __tf_tracing_type__(self, context: Any) -> _TimedType:
        return _TimedType(tf.type_spec_from_value(self.iterator), self._stopwatch)


@dataclasses.dataclass(frozen=True)
class _TimedType(tf.types.experimental.TraceType):  # type: ignore[misc]
    """Lets one trace serve the iterators of all epochs, and keep none of them alive."""

    spec: Any
    stopwatch: Stopwatch

    def is_subtype_of(self, other: Any) -> bool:
        return bool(self == other)

    def most_specific_common_supertype(self, others: Any) -> _TimedType | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, context: Any) -> _TimedIterator:
        return _TimedIterator(self.spec.placeholder_value(context), self.stopwatch)

    def to_tensors(self, value: _TimedIterator) -> Any:
        return self.spec.to_tensors(value.iterator)

    def from_tensors(self, tensors: Any) -> _TimedIterator:
        return _TimedIterator(self.spec.from_tensors(tensors), self.stopwatch)

    def flatten(self) -> Any:
        return self.spec.flatten()

    def cast(self, value: _TimedIterator, context: Any) -> _TimedIterator:
        return value
