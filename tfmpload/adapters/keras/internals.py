"""Every use of Keras's private names, and of the local variables of `fit`. Tests pin them.

A callback is told neither what `fit` reads nor which callbacks stand beside it, and has no way to
begin in the middle of an epoch. The data is not told what Keras does with its batches.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import global_state
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters, epoch_iterator
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils
from keras.src.utils import file_utils

from tfmpload.errors import Error
from tfmpload.system import effects

Steps = Iterator[tuple[Any, ...]]  # Each starts with the number of the step in its epoch.

open_file: Any = file_utils.File  # As Keras's callbacks open theirs.

CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
    keras.callbacks.History: ("history", "epoch"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}

# What Keras itself keeps in a layer or model, and what it lists in `variables` anyway.
KERAS_OWN = re.compile(
    r"_(inbound_nodes|outbound_nodes|tracker|call_\w+|nodes\w*|operations_by_depth|self_\w+|losses)"
    r"|(train|test|predict)_function|history|stop_\w+|built|name"
    r"|_jax_state\w*|_eval_epoch_iterator|_?torch_params|training|ddp_model"
)
MODEL_OF_CALLBACK = "_model"
SET_BY_FIT = (MODEL_OF_CALLBACK, "params")  # In a callback.

_KERAS_2 = ("tf_keras.", "tensorflow.python.keras.")
_JAX_TRAINER = "keras.src.backend.jax.trainer"
_TORCH_TRAINER = "keras.src.backend.torch.trainer"
_PARTIAL_BATCHES: Any = getattr(data_adapter_utils, "PartialBatchList", None)  # Since Keras 3.16.
_FUNCTIONS = {"fit": "train_function", "evaluate": "test_function", "predict": "predict_function"}

_counted_once: weakref.WeakSet[Any] = weakref.WeakSet()


class Call(NamedTuple):
    """A running `fit`, `evaluate` or `predict`."""

    name: str
    model: Any
    has_data: bool  # Whether it has made the adapter for its own `x`.

    @property
    def function_name(self) -> str:
        """The model's attribute that runs its steps."""
        return _FUNCTIONS[self.name]


def running_call() -> Call | None:
    """The innermost one on this thread."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (name := frame.f_code.co_name) in _FUNCTIONS:
            return Call(name, frame.f_locals.get("self"), "epoch_iterator" in frame.f_locals)
    return None


def running_with(steps: Steps, wrap: Callable[[Call, Any], Callable[..., Any]]) -> Steps:
    """Keras's loop runs these steps with `wrap(call, function)`, in place of that function."""
    call = running_call()
    if call is None or (function := getattr(call.model, call.function_name)) is None:
        yield from steps
        return
    run, data = wrap(call, function), None

    def standing_in(*arguments: Any) -> Any:  # A callback may call `train_on_batch`.
        return (run if arguments[-1] is data else function)(*arguments)

    attributes = vars(call.model)
    attributes[call.function_name] = standing_in
    try:
        for step in steps:
            data = step[-1]
            yield step
    finally:
        if attributes[call.function_name] is standing_in:
            attributes[call.function_name] = function


def is_adapting() -> bool:
    """Whether a layer's `adapt` is running on this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    names = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames)
    return any(name == "adapt" and module.startswith("keras.") for module, name in names)


class Epochs:
    """Keras's iterator over the steps of an epoch. One serves all epochs of a call."""

    def __init__(self, own: Any) -> None:
        self._own = own
        self.adapter: Any = getattr(own, "data_adapter", None)

    @property
    def dataset(self) -> Any:
        return dataset_of(self.adapter)

    @property
    def steps_per_epoch(self) -> int | None:
        return self._own.steps_per_epoch  # type: ignore[no-any-return]

    @property
    def steps_per_execution(self) -> int:
        return self._own.steps_per_execution  # type: ignore[no-any-return]

    @property
    def notes(self) -> dict[str, Any]:
        """A place for what has to outlast one epoch."""
        return vars(self._own).setdefault("tfmpload_notes", {})  # type: ignore[no-any-return]

    @property
    def iterator(self) -> Any:
        """Over the batches. None if the next epoch will open one."""
        return self._own._current_iterator

    @property
    def is_open(self) -> Callable[[], bool]:
        """Whether there is an `iterator`. It keeps nothing alive."""
        reference = weakref.ref(self._own)
        return lambda: getattr(reference(), "_current_iterator", None) is not None

    @property
    def keeps_iterator(self) -> bool:
        """Whether the coming epoch goes on with the last one's."""
        return bool(self.steps_per_epoch and self._own._steps_seen and self.iterator is not None)

    def drop_iterator(self) -> Any:
        iterator, self._own._current_iterator = self.iterator, None
        return iterator

    def drop_steps(self) -> None:
        self._own._epoch_iterator = self._own._current_iterator = None

    def new_iterator(self) -> Any:
        return iter(self._own._get_iterator())

    def open_iterator(self) -> None:
        self._own._current_iterator = self.new_iterator()

    def forget_length(self) -> None:
        self._own._num_batches = None

    def silence_end_of_data(self) -> None:
        self._own._interrupted_warning = lambda: None


def wrap_loops(steps_for: Callable[[Epochs, Steps, str], Steps | None]) -> None:
    """A loop over an epoch gets the steps that this returns for its own and its function's name."""

    def wrapper(original: Callable[[Any], Any], own: Any) -> Any:
        steps, caller = iter(original(own).__next__, None), sys._getframe(2).f_code.co_name
        caller = "build" if caller.endswith("_symbolic_build") else caller
        return steps_for(Epochs(own), steps, caller) or own

    effects.wrap(epoch_iterator.EpochIterator, "__iter__", wrapper)


def wrap_build_on_jax(around: Callable[[Epochs], AbstractContextManager[Any]]) -> None:
    """It takes a batch straight from the data, and not through the loop over the steps."""

    def wrapper(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with around(Epochs(options.get("iterator"))):
            return original(*arguments, **options)

    for name in ("Trainer", "JAXTrainer"):
        trainer = getattr(sys.modules.get(_JAX_TRAINER), name, None)
        effects.wrap(trainer, "_maybe_symbolic_build", wrapper)


def before_each_epoch(prepare: Callable[[Epochs], None]) -> bool:
    """False if this Keras has no place for that."""

    def wrapper(original: Callable[[Any], Any], own: Any) -> Any:
        prepare(Epochs(own))
        return original(own)

    return effects.wrap(epoch_iterator.EpochIterator, "_enumerate_iterator", wrapper)


class Fit:
    """The call of `fit` in which a callback's `on_train_begin` is running."""

    def __init__(self) -> None:
        try:
            names = next(_fit_frames(sys._getframe())).f_locals
            self.model = names["self"]
            self.data, self.validation_data = names["x"], names["validation_data"]
            self.initial_epoch: int = names["initial_epoch"]
            self.epochs: int = names["epochs"]
            self.validation_steps: int | None = names["validation_steps"]
            self.class_weight = names["class_weight"]
            # Weak, or the list and its callbacks would keep each other, and the workers, alive.
            self._list: Any = weakref.proxy(names["callbacks"])
            epochs = names["epoch_iterator"]
            self.steps_per_epoch: int | None = epochs.steps_per_epoch
            self.steps_per_execution: int = epochs.steps_per_execution
        except (StopIteration, KeyError, AttributeError) as error:
            raise Error(
                "CheckpointCallback works only inside Keras's own Model.fit, and doesn't find "
                f"what it needs in that of Keras {keras.__version__}. Upgrade tfmpload, or for a "
                "loop of your own use dataset.trackable."
            ) from error
        # It owns the tf.data iterator, which must stop reading ahead when `fit` ends.
        self._epochs: Any = weakref.ref(epochs)
        self._thread = threading.get_ident()

    def probe(self) -> None:
        """Raises unless every private name that a resume assigns to or calls is there."""
        needs = [
            (self.model, ("_initial_epoch", "_get_metrics_result_or_logs")),
            (self._epochs(), ("_enumerate_iterator", "_current_iterator", "data_adapter")),
            (self._list, ("_async_train",)),
            (seed_generator, ("global_seed_generator",)),
        ]
        for kind, names in CALLBACK_STATE.items():
            needs += [(each, names) for each in self.callbacks if isinstance(each, kind)]
        for owner, names in needs:
            for name in names:
                if not hasattr(owner, name):
                    raise changed(f"has no {name} in its {owner.__class__.__name__}")

    @property
    def is_on_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def is_running(self) -> Callable[[], bool]:
        """Any thread may ask. It keeps `fit`'s locals alive until it has said no, or is dropped.

        Walking another thread's stack can crash Python 3.11, if a garbage collection comes between.
        """
        frame = next(_fit_frames(sys._getframe()))

        def is_running() -> bool:
            try:
                frame.clear()
            except RuntimeError:  # A frame that is executing refuses.
                return True
            return False

        return is_running

    @property
    def callbacks(self) -> list[Any]:
        return self._list.callbacks  # type: ignore[no-any-return]

    @property
    def is_on_stack(self) -> Callable[[FrameType | None], bool]:
        """It holds on to nothing, because a signal handler may keep it long after `fit`."""
        epochs = self._epochs
        return lambda frame: any(
            each.f_locals["epoch_iterator"] is epochs() for each in _fit_frames(frame)
        )

    def call_last(self, callback: Any) -> None:
        """Adds a callback behind all others. It still gets this `on_train_begin`."""
        self.callbacks[:] = [each for each in self.callbacks if type(each) is not type(callback)]
        self.callbacks.append(callback)
        callback.set_model(self.model)
        self._list._async_train = False  # Or the next step would run during a save.

    def begin_at(self, epoch: int | None) -> None:
        self.model._initial_epoch = epoch

    def filter_steps(self, choose: Callable[[Steps], Steps]) -> None:
        """Lets `choose` decide which steps of each epoch are run. One left out reads no batch."""
        reference, steps = self._epochs, type(self._epochs())._enumerate_iterator
        reference()._enumerate_iterator = lambda: choose(steps(reference()))

    def drop_iterator(self) -> None:
        """The next epoch's steps will open a new one."""
        self._epochs()._current_iterator = None

    def end_steps(self) -> None:
        """Keras leaves an epoch that was cut short in a cycle, and with it the tf.data iterator."""
        if (steps := getattr(self._epochs(), "_epoch_iterator", None)) is not None:
            steps.close()

    @property
    def adapter(self) -> Any:
        """It gives batches as the model gets them, with the weights of `class_weight`."""
        return self._epochs().data_adapter

    def batches(self) -> Iterable[Any]:
        """A new pass, as the backend's tensors."""
        return self._epochs()._get_iterator()  # type: ignore[no-any-return]

    def filter_batches(self, change: Callable[[Iterable[Any]], Iterable[Any]]) -> None:
        reference, batches = self._epochs, type(self._epochs())._get_iterator
        reference()._get_iterator = lambda: change(batches(reference()))

    def hide_next_step(self) -> None:
        """No callback hears of it."""
        attributes = self._list.__dict__
        for name in ("on_train_batch_begin", "on_train_batch_end"):
            attributes[name] = lambda *_, name=name: attributes.pop(name)

    def stand_in_for_last_step(self, logs: dict[str, Any]) -> None:
        """An epoch takes its logs from its last step, which a resumed one may have behind it."""
        model = self.model

        def once(_: Any) -> Any:
            del vars(model)["_get_metrics_result_or_logs"]
            return model._get_metrics_result_or_logs(logs)

        vars(model)["_get_metrics_result_or_logs"] = once


def adapt_with(adapter_for: Callable[..., Any]) -> None:
    """Wraps Keras's choice of an adapter for its data.

    It takes no plain iterable, applies no `class_weight` to an adapter that it is given, and copies
    and reorders the batches of a `PyDataset`.
    """
    if not effects.wrap(data_adapters, "get_data_adapter", adapter_for):
        raise Error(f"Keras {keras.__version__} has no get_data_adapter. Upgrade tfmpload.")


def callbacks_of_starting_fit() -> list[Any]:
    """For `set_model`, which `fit` calls before it has begun any callback."""
    frame = next(_fit_frames(sys._getframe()), None)
    given = frame.f_locals.get("callbacks") if frame else None
    return keras.tree.flatten(given) if isinstance(given, (list, tuple)) else []


def is_training_data() -> bool:
    """Whether the adapter that is being made is that of `fit`'s own data."""
    call = running_call()
    return bool(call and call.name == "fit" and not call.has_data)


def map_arrays(function: Callable[..., Any], *batches: Any) -> Any:
    """An optional input stays None."""
    return keras.tree.map_structure(function, *batches, none_is_leaf=False)


def for_jax(batches: Iterator[Any]) -> Iterator[Any]:
    """Sparse arrays become JAX's. Others stay as they are."""
    return data_adapter_utils.get_jax_iterator(batches)  # type: ignore[no-any-return]


def in_super_batches(batches: Iterator[Any], count: int) -> Iterator[Any]:
    return data_adapter_utils.super_batch_iterator(batches, count)  # type: ignore[no-any-return]


class Adapter(data_adapter.DataAdapter):  # type: ignore[misc]
    """It has its data under the name that Keras's own adapter for a dataset uses."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset


def show_length(adapter: Any, steps: int) -> None:
    """For the progress bar and the callbacks. `Epochs.forget_length` keeps the loop from it."""
    members = {"num_batches": steps, "has_likely_length": True}
    adapter.__class__ = type(type(adapter).__name__, (type(adapter),), members)


def dataset_of(adapter: Any) -> Any:
    """What it reads, if that is a dataset."""
    return getattr(adapter, "_dataset", None)


class Execution:
    """The batches that one call of a model's function takes on JAX. Raises StopIteration."""

    def __init__(self, model: Any, iterator: Iterator[Any]) -> None:
        self.count: int = model.steps_per_execution
        self._fetched = [first := next(iterator)]
        self._is_list = _PARTIAL_BATCHES is not None and isinstance(first, _PARTIAL_BATCHES)
        if _PARTIAL_BATCHES is None:
            self._fetched += itertools.islice(iterator, self.count - 1)
        if _PARTIAL_BATCHES is None or self._is_list:
            self.count = len(first if self._is_list else self._fetched)

    def as_it_came(self) -> Iterator[Any]:
        return iter(self._fetched)

    def batches(self) -> list[Any]:
        first = self._fetched[0]
        if self._is_list or self.count == len(self._fetched):
            return first if self._is_list else self._fetched
        rows = map(operator.itemgetter, range(self.count))
        return [map_arrays(row, first) for row in rows]


def one_batch(model: Any, batch: Any) -> Iterator[Any]:
    """What has a model's function on JAX run one step, whatever its `steps_per_execution`."""
    is_stacked = model.steps_per_execution > 1 and _PARTIAL_BATCHES is not None
    return iter([_PARTIAL_BATCHES([batch]) if is_stacked else batch])


def is_one_program(model: Any, function: Any) -> bool:
    """Whether a model's function on JAX does nothing but call the compiled step."""
    is_plain = str(getattr(function, "__module__", "")) == _JAX_TRAINER
    is_compiled = model.jit_compile and not model.run_eagerly
    return bool(is_plain and is_compiled and not keras.config.is_nnx_enabled())


def with_64_bits(batch: Any) -> Any:
    """Keeps those from JAX's cut to 32, if Keras has been told to."""
    keep = getattr(sys.modules[_JAX_TRAINER], "_keep_64bit_dtypes", None)
    return keep(batch) if keep else batch


def fetch(call: Call, state: Any, iterator: Iterator[Any]) -> Execution:
    """On JAX, Keras has emptied the variables for a step, and leaves them so if the data raises."""
    try:
        return Execution(call.model, iterator)
    except StopIteration:
        raise
    except BaseException:
        names = ["trainable", "non_trainable", *["optimizer"] * (call.name == "fit"), "metrics"]
        call.model._jax_state = {
            f"{name}_variables": own for name, own in zip(names, state, strict=False)
        }
        attach_state(call.model)
        raise


def distributes_on_torch() -> bool:
    """Whether Keras joins the processes of `torch.distributed`. Earlier versions train apart."""
    return hasattr(keras.Model, "_initialize_ddp")


def count_metrics_once(model: Any) -> None:
    """Under `ModelParallel` on torch, each replica's metrics count the global batch, and Keras
    adds them all up. That doubles a metric that is a sum.
    """
    _counted_once.add(model)
    effects.wrap(sys.modules[_TORCH_TRAINER].Trainer, "get_metrics_result", _metrics_result)


def _metrics_result(original: Callable[[Any], Any], model: Any) -> Any:
    is_global = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
    if is_global and model in _counted_once:
        return super(sys.modules[_TORCH_TRAINER].Trainer, model).get_metrics_result()
    return original(model)


def losses_reduced_by(function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Meanwhile, each `Loss` reduces its values by `function(original, values, **options)`."""
    own = functools.partial(function, loss_module.reduce_weighted_values)
    return effects.attribute_replaced(loss_module, "reduce_weighted_values", own)


def current_logs(model: Any, logs: Any) -> Any:
    """From the metrics as they are now, unless the step has returned others."""
    return model._get_metrics_result_or_logs(logs)


def sample_weights(labels: Any, class_weight: Any) -> Any:
    return data_adapter_utils.class_weight_to_sample_weights(labels, class_weight)


def changed(how: str) -> Error:
    return Error(
        f"Keras {keras.__version__} {how}, so CheckpointCallback can't resume it exactly. Upgrade "
        "tfmpload, or install an earlier Keras. The checkpoints so far are untouched."
    )


def check_model(model: Any, name: str) -> None:
    if any(base.__module__.startswith(_KERAS_2) for base in type(model).__mro__):
        raise Error(
            f"{name} needs Keras 3, and this model is of Keras 2 (tf_keras). Build it with "
            "`import keras`, or keep it and save dataset.trackable in a tf.train.Checkpoint."
        )


def _fit_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_locals:
            yield frame
        frame = frame.f_back


def global_seed(*, create: bool = False) -> Any:
    """The variable behind `keras.random` calls without a seed; None if there were none."""
    if create or global_state.get_global_attribute("global_seed_generator") is not None:
        return seed_generator.global_seed_generator().state
    return None


def is_state_detached(model: Any) -> bool:
    """On JAX, the variables have no values between two steps, unless a callback has used them."""
    return not getattr(model, "_jax_state_synced", True)


def attach_state(model: Any) -> None:
    if is_state_detached(model):
        callback = keras.callbacks.Callback()
        callback.set_model(model)
        callback.model  # noqa: B018  The one way that is the same in each version of Keras.


def script_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given."""
    return global_state.get_global_attribute("global_random_seed")  # type: ignore[no-any-return]


def all_layers(model: Any) -> list[Any]:
    return model._flatten_layers()  # type: ignore[no-any-return]


def map_functions(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """The user's functions between a loader's dataset and this one, each with its graph."""
    dataset = getattr(dataset, "_original_dataset", dataset)  # If it is distributed.
    while not hasattr(dataset, "loader") and hasattr(dataset, "_inputs"):
        if type(dataset).__name__.endswith("MapDataset"):
            yield from ((each._func, each.function.graph) for each in dataset._functions())
        dataset = dataset._inputs()[0]


def settle_monitor(callback: Any) -> None:
    """Does the set-up that a callback puts off until an epoch ends. It may reset `best`."""
    if hasattr(callback, "_set_monitor_op") and callback.monitor_op is None:
        callback._set_monitor_op()
