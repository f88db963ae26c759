"""`make_dataset`: a loader's batches as a `tf.data.Dataset`, in the same memory."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ModuleNotFoundError(
        "make_dataset needs TensorFlow, which is not installed. For Keras on JAX or torch, call "
        "tfmpload.for_keras with the same arguments.",
        name=error.name,
    ) from None

from tfmpload.adapters.arguments import REQUIRED, loader_from
from tfmpload.adapters.tf import garbage, interrupt, iterators, signature
from tfmpload.adapters.tf.counter import StampCounter
from tfmpload.adapters.tf.crossing import Crossing, Element
from tfmpload.adapters.tf.passes import GuardedIterator
from tfmpload.adapters.tf.read_ahead import ReadAheadWatch
from tfmpload.adapters.tf.trackable import LoaderState
from tfmpload.batchers.pack import Pack
from tfmpload.chunks.layout import MOST_BATCHES
from tfmpload.errors import Error
from tfmpload.loader import Loader, port_of
from tfmpload.plans.sampler import OwnOrder, Sampler
from tfmpload.samples.mismatch import is_alike
from tfmpload.samples.spec import Spec


def make_dataset(
    source: Any,
    load: Callable[[Any], Any] | str | None = None,
    *,
    batch_size: int | None = REQUIRED,
    output_signature: Any = None,
    load_batches: bool = False,
    collate: Callable[[list[Any]], Any] | Pack | None = None,
    setup: Callable[[], object] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    same_each_epoch: bool = False,
    drop_remainder: bool = False,
    sampler: Sampler | OwnOrder | None = None,
    shard: tuple[int, int] | None = None,
    num_workers: int | None = None,
    threads_per_worker: int = 1,
    capacity: int | None = None,
    retries: int = 0,
    on_error: Literal["raise", "replace", "drop"] = "raise",
    max_errors: int = 100,
    timeout: float | None = None,
    backend: Literal["processes", "ray"] = "processes",
) -> tf.data.Dataset:
    """A dataset whose every pass is one epoch of a `Loader`, which it has as `.loader`.

    Its `.trackable` puts the loader's status into a `tf.train.Checkpoint`.

    Takes `Loader`'s arguments, or one ready `Loader` as `source`.

    Args:
        output_signature: `tf.TensorSpec`s, or ragged or sparse ones, nested like a batch, with None
            for sizes that change. By default it is inferred from the first batch, which this
            call then waits for.
    """
    options = dict(locals())
    del options["source"], options["output_signature"]
    with loader_from("make_dataset", source, options) as loader:
        if output_signature is not None:
            port_of(loader).declare_spec(signature.declared(output_signature))
        return dataset_for(loader, port_of(loader).infer_spec())


def dataset_for(loader: Loader, spec: Spec) -> tf.data.Dataset:
    """`spec` is what the loader holds its batches to."""
    interrupt.watch()
    garbage.watch()
    iterators.watch()
    port = port_of(loader)
    port.start_workers()

    dataset = _batches(loader, spec)
    if "keras" in sys.modules:  # TensorFlow imports it, unless it has been told to use Keras 2.
        from tfmpload.adapters.keras.data import watch

        watch(port)
    if port.steps == math.inf:
        dataset = dataset.repeat()  # It goes on after a seek, as `set_params` may make one.
    elif port.steps is not None:
        # Keras needs a known length, or a short first epoch caps all later ones. This reports one
        # and, unlike assert_cardinality, allows the short pass that follows a restore.
        nothing = tf.data.Dataset.from_generator(tuple, output_signature=dataset.element_spec)
        dataset = dataset.concatenate(nothing.repeat()).take(port.steps)

    options = tf.data.Options()
    # Reading ahead would put the status ahead of the consumer, and the buffer does it anyway.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = False
    # On busy cores the autotuner's thread can miss its call to stop. Closing the iterator then
    # waits until that thread wakes by itself, which takes up to as long again as the epoch.
    options.autotune.enabled = False
    if port.is_sharded:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = dataset.with_options(options)
    dataset.loader = loader
    dataset.trackable = LoaderState(loader)
    return dataset


def _batches(loader: Loader, spec: Spec) -> tf.data.Dataset:
    port = port_of(loader)
    port.cursor.counter = port.cursor.counter or StampCounter()
    crossing = Crossing(port, spec, cast(StampCounter, port.cursor.counter))
    # Some versions of TensorFlow never let go of a generator. The dataset owns the loader.
    reference = weakref.ref(loader)
    watch = ReadAheadWatch(port.say) if port.borrows_generators else None

    def one_epoch() -> Iterator[Element]:
        if (owned := reference()) is None:
            raise Error("The dataset from make_dataset is gone. Keep it for as long as it is read.")
        _check_is_current(port_of(owned).spec, spec)
        deliveries = port_of(owned).deliveries(MOST_BATCHES)
        for delivery in watch.over(deliveries) if watch else deliveries:
            _check_is_current(delivery.group.spec, spec)
            yield from crossing.elements(delivery)
            del delivery  # Its slot may be needed for the next one.

    return crossing.dataset(lambda: GuardedIterator(one_epoch))


def _check_is_current(current: Spec | None, own: Spec) -> None:
    """`from_generator` would silently cast the batches of another signature."""
    if current is not own and (current is None or not is_alike(current, own)):
        raise Error(
            "make_dataset has since been called on this dataset's Loader with another "
            "output_signature. Read the newer dataset, or give each a Loader of its own."
        )
