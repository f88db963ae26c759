"""Tells a loader what Keras does with its batches: train, evaluate, or look at one to build on.

Keras tells its data none of that, so this wraps the loop over an epoch's steps. Counting those
steps also shows how far tf.data or a device has read ahead.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras

from tfmpload.adapters.keras import backends, internals, uncapped
from tfmpload.adapters.keras.distributed.sharding import lacks_rows
from tfmpload.adapters.keras.internals import Epochs, Steps
from tfmpload.adapters.origin import Route, routes
from tfmpload.cursor.passes import Consumer, Pass
from tfmpload.loader import port_of


def watch() -> None:
    internals.wrap_loops(_steps)
    internals.wrap_build_on_jax(_look)


@contextlib.contextmanager
def _look(epochs: Epochs) -> Iterator[None]:
    with contextlib.ExitStack() as looks:
        for route in routes(epochs.dataset):
            consumer = _consumer(epochs, route, is_training=False)
            looks.enter_context(port_of(route.loader).cursor.aside(consumer, is_look=True))
        yield


def _steps(epochs: Epochs, steps: Steps, caller: str) -> Steps | None:
    """The result is held by Keras's `for` alone, so it is closed as soon as that is left."""
    found = routes(epochs.dataset)
    lockstep = getattr(epochs.adapter, "lockstep", None)
    if (
        caller == "fit"
        and not lockstep
        and any(lacks_rows(port_of(route.loader)) for route in found)
    ):
        _check_takes_no_rows()
    if getattr(epochs.adapter, "repeats", False):
        found = [route._replace(steps=("Repeat",)) for route in found]
    for route in found:
        port_of(route.loader).follow_caller()
    if caller == "predict" and any(port_of(each.loader).on_error == "replace" for each in found):
        raise ValueError(
            "With on_error='replace', predict would give a bad sample another one's prediction. "
            "Predict from a loader with on_error='raise'. Or pass 'drop', and look up the samples "
            "that have got no prediction in loader.errors."
        )
    excluded = [own for each in found if (own := port_of(each.loader).excluded)]
    if caller == "predict" and any(each.fills_rows for each in excluded):
        raise ValueError(
            "This loader's batches must be full, so predict would give an excluded sample another "
            "one's prediction. Predict from a loader without drop_remainder."
        )
    if excluded:
        uncapped.lift_cap(port_of(found[0].loader))
    if not found or caller not in ("fit", "evaluate", "predict", "build"):
        return None
    if caller == "fit":
        steps = _training(epochs, steps, found)
    else:
        steps = _aside(epochs, steps, found, is_look=caller == "build")
    if caller == "build":
        return steps
    return lockstep.running(steps) if lockstep else backends.current().guarded(steps)


def _check_takes_no_rows() -> None:
    call = internals.running_call()
    for layer in internals.all_layers(call.model) if call else ():
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            raise ValueError(
                "A shard may get no row of an epoch's last batch, and on TensorFlow that step "
                "would make the weights of BatchNormalization NaN. Pass drop_remainder=True."
            )


def _consumer(epochs: Epochs, route: Route, *, is_training: bool) -> Consumer:
    return Consumer(
        route.repeats,
        taken=None if route.obstacle else 0,
        holder=route.holder or (None if route.obstacle else "Keras"),
        is_training=is_training,
        has_claim=True,
        is_open=epochs.is_open,
    )


def _aside(epochs: Epochs, steps: Steps, found: list[Route], *, is_look: bool) -> Steps:
    consumers = [_consumer(epochs, route, is_training=False) for route in found]
    cursors, count = [port_of(route.loader).cursor for route in found], 0
    with contextlib.ExitStack() as halts, contextlib.ExitStack() as passes:
        for cursor, consumer in zip(cursors, consumers, strict=True):
            passes.enter_context(cursor.aside(consumer, is_look=is_look))
        try:
            for step in steps:
                count += 1
                for consumer in consumers:
                    consumer.count(epochs.steps_per_execution)
                yield step
        except GeneratorExit:
            if count == 1 and epochs.iterator is not None:  # JAX's `predict` looks so.
                for consumer in consumers:
                    consumer.taken = 0
            if not is_look:
                raise
        finally:
            iterator = epochs.drop_iterator()
        # The read-ahead could otherwise come to an epoch's end, and begin the next pass.
        if all(route.repeats and not route.obstacle for route in found):
            for cursor in cursors:
                halts.enter_context(cursor.halted())
            passes.close()
            _drain(iterator)


def _training(epochs: Epochs, steps: Steps, found: list[Route]) -> Steps:
    """One of Keras's epochs. Under `steps_per_epoch`, it goes on with the last one's iterator."""
    if not epochs.keeps_iterator or "feeds" not in epochs.notes:
        epochs.notes["feeds"] = [_Feed(epochs, route, is_alone=len(found) == 1) for route in found]
    feeds: list[_Feed] = epochs.notes["feeds"]
    with contextlib.ExitStack() as stack:
        for feed in feeds:
            stack.enter_context(feed.epoch(epochs))
        try:
            while True:
                for feed in feeds:
                    feed.before_step(epochs)
                if (step := next(steps, None)) is None:
                    break
                for feed in feeds:
                    feed.consumer.count(epochs.steps_per_execution)
                    step = feed.with_iterator(epochs, step)
                yield step
        except GeneratorExit:  # Keras would leave the iterator in a cycle, and reading ahead.
            epochs.drop_steps()
            raise


class _Feed:
    """One loader's part in an iterator of `fit`."""

    def __init__(self, epochs: Epochs, route: Route, *, is_alone: bool) -> None:
        self._port, self._route = port_of(route.loader), route
        self.consumer = _consumer(epochs, route, is_training=True)
        self._port.cursor.open(self.consumer)
        self._own: Pass = self._port.cursor.current
        self._can_restart = is_alone and not route.obstacle
        self._params, self._excluded = self._port.params.latest, self._port.excluded
        self._iterator: Any = None  # Keras keeps that of an epoch without a length to itself.

    @contextlib.contextmanager
    def epoch(self, epochs: Epochs) -> Iterator[None]:
        """A `PyDataset`'s hooks run in each of Keras's epochs, as they do without tfmpload."""
        port, consumer = self._port, self.consumer
        is_own_length = epochs.steps_per_epoch in (None, port.steps) or not self._can_restart
        hooks = None if is_own_length or not (port.hooks and port.hooks.has_any) else port.hooks
        port.cursor.return_to(self._own)
        consumer.has_claim = True
        try:
            if hooks:
                hooks.follows_fit = True
            yield
            if hooks:
                self._restart(epochs)
                hooks.follows_fit = False
                hooks.end(self._own.plan.seed, 0)
        finally:
            consumer.has_claim, self._iterator = False, None
            if hooks:
                hooks.follows_fit = False
            if (own := port.cursor.current).consumer is consumer:
                self._own = own

    def before_step(self, epochs: Epochs) -> None:
        """Takes back what has been read ahead, if callbacks may have made it stale."""
        port, excluded, self._excluded = self._port, self._excluded, self._port.excluded
        if excluded is not self._excluded:
            if port.cursor.current.consumer is self.consumer:
                port.take_back_excluded(lambda: self._can_restart and self._restart(epochs))
            uncapped.uncap(epochs)  # The epoch that is under way may now be shorter.
        own = port.cursor.current
        params, self._params = self._params, port.params.latest
        if not (own.read and own.consumer is self.consumer and self._can_restart):
            return
        if port.steps == math.inf:
            is_stale = params != self._params
        elif self._route.repeats and (port.is_steered or port.params.are_used or port.hooks):
            plan, position, _ = port.cursor.place()
            is_ahead = bool(self._route.holder) or own.read > own.consumed
            is_stale = is_ahead and not plan.is_midway(position)
        else:
            return
        if is_stale:
            self._restart(epochs)

    def with_iterator(self, epochs: Epochs, step: tuple[Any, ...]) -> tuple[Any, ...]:
        """A step ends with the iterator that it reads, or on torch with its batches."""
        if self._iterator is None and epochs.iterator is None and hasattr(step[-1], "__next__"):
            self._iterator = step[-1]
        return step if self._iterator is None else (*step[:-1], self._iterator)

    def _restart(self, epochs: Epochs) -> bool:
        if (iterator := epochs.iterator if self._iterator is None else self._iterator) is None:
            return False
        self._port.cursor.restart(lambda: _drain(iterator))
        if self._iterator is None:
            epochs.open_iterator()
        else:
            self._iterator = epochs.new_iterator()
        return True


def _drain(iterator: Any) -> None:
    """The error of a sample that was read ahead will come again in its turn."""
    with contextlib.suppress(Exception):
        for _ in () if iterator is None else iterator:
            pass
