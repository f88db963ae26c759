"""Makes the graph that a batch gets depend on that batch alone, and not on where the run began.

Keras traces the first shape that it meets with static sizes, and later ones with ever more of them
unknown. Such graphs round differently, so a resumed run would drift from an unbroken one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Step = Callable[[Any], Any]


class StepsByShape:
    """Stands in for a model's `train_function` or `test_function`.

    Full batches of a fixed shape get a static graph, and all others share a general one. If the
    model can't be traced so, each shape gets its own.
    """

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name, self._original = model, name, getattr(model, name)
        self._rows = 0  # Of a full batch.
        self._static: dict[object, Step] = {}
        self._general: list[tuple[Any, Step | None]] = []  # By signature.

    @classmethod
    def take_next_step(cls, model: Any, name: str, rows: int) -> None:
        """Only for one: Keras tells no callback when `fit` raises, so none could undo more."""
        function = getattr(model, name)
        # Several steps in one call are traced by the dataset's signature anyway.
        if model.run_eagerly or model.steps_per_execution > 1:
            return
        if str(getattr(function, "__module__", "")).startswith("keras."):  # And not the user's.
            # It keeps its traces for as long as Keras keeps that function.
            if (steps := vars(function).get("by_shape")) is None:
                steps = function.by_shape = cls(model, name)
            steps._rows = rows // model.distribute_strategy.num_replicas_in_sync
            vars(model)[name] = steps

    def __call__(self, iterator: Any) -> Any:
        if not isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator)):
            return self._original(iterator)
        vars(self._model)[self._name] = self._original
        if not (fetched := iterator.get_next_as_optional()).has_value():
            raise StopIteration
        batch, spec = fetched.get_value(), iterator.element_spec
        tensors, specs = _flat(batch), _flat(spec)
        if len(tensors) == len(specs) and all(map(self._is_full, tensors, specs)):
            return self._static_step(tensors)(batch)
        signature = tf.nest.map_structure(_with_rank, spec, batch)
        for known, step in self._general:
            if known == signature:
                return (step or self._static_step(tensors))(batch)
        if not all(each.built for each in (self._model, *self._model.layers)):
            # Layers are built for the sizes that they first see, as they are without this class.
            tf.function(self._fresh(), autograph=False).get_concrete_function(batch)
        step = self._general_step(signature)
        self._general.append((signature, step))
        return (step or self._static_step(tensors))(batch)

    def _is_full(self, tensor: Any, spec: Any) -> bool:
        shape = spec.shape
        if shape.is_fully_defined():
            return True
        return bool(shape.rank and shape[1:].is_fully_defined() and tensor.shape[0] == self._rows)

    def _static_step(self, tensors: list[Any]) -> Step:
        if (
            key := tuple([(tuple(each.shape), each.dtype) for each in tensors])
        ) not in self._static:
            self._static[key] = self._fresh()
        return self._static[key]

    def _general_step(self, signature: Any) -> Step | None:
        step = tf.function(self._fresh(), input_signature=[signature], autograph=False)
        try:
            step.get_concrete_function()
        except Exception:  # A static trace will raise again if that was not the cause.
            return None
        return step  # type: ignore[no-any-return]

    def _fresh(self) -> Step:
        """One of Keras's own, which has traced nothing yet."""
        getattr(self._model, f"make_{self._name}")(force=True)
        function = getattr(self._model, self._name)
        vars(self._model)[self._name] = self._original
        return lambda batch: function(iter([batch]))


def _flat(nested: Any) -> list[Any]:
    return [each for each in tf.nest.flatten(nested, expand_composites=True) if each is not None]


def _with_rank(spec: Any, value: Any) -> Any:
    is_unknown = isinstance(spec, tf.TensorSpec) and spec.shape.rank is None
    return tf.TensorSpec([None] * value.shape.rank, spec.dtype) if is_unknown else spec
