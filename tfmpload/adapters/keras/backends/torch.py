"""On torch, batches are wrapped where they lie, and a model may hold modules of torch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import torch

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.backends.base import Access, Backend, Batches
from tfmpload.samples.composites import is_sparse

_END = object()


class _Variable:
    """A parameter or a buffer that Keras doesn't list."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype

    def numpy(self) -> Any:
        return np.array(keras.ops.convert_to_numpy(self.tensor))

    def assign(self, value: Any) -> None:
        with torch.no_grad():
            self.tensor.copy_(keras.ops.convert_to_tensor(value, self.dtype))


class Torch(Backend):
    variable_types = (torch.Tensor,)

    def tensors(self, batches: Batches, *, may_read_ahead: bool) -> Batches:
        device = keras.ops.convert_to_tensor(0).device
        if device.type != "cuda" or not may_read_ahead:
            return map(_converted, batches)
        stream, steps = torch.cuda.Stream(device), torch.cuda.current_stream(device)

        def copied(batch: Any) -> Any:
            with keras.device(str(device)), torch.cuda.stream(stream):
                tensors = _converted(batch)
            stream.synchronize()  # Only then may the batch's slot be reused.
            internals.map_arrays(lambda tensor: tensor.record_stream(steps), tensors)
            return tensors

        return one_ahead(map(copied, batches))

    def build(self, model: Any, first_batch: Callable[[], Any]) -> bool:
        return type(model).train_step is keras.Model.train_step  # Then `fit` has built it.

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        is_optimizer = isinstance(value, torch.optim.Optimizer)
        return [("param_groups", value.param_groups)] if is_optimizer else None

    def buffer_ids(self, values: Iterable[Any]) -> set[int]:
        modules = (each for each in values if isinstance(each, torch.nn.Module))
        return {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}

    def variable(self, value: Any, *, is_buffer: bool) -> Any:
        is_trained = isinstance(value, torch.nn.Parameter) or (
            value.is_leaf and value.requires_grad
        )
        return _Variable(value) if is_buffer or is_trained else None

    def inner_state(self, value: Any) -> Access | None:
        if not isinstance(value, torch.optim.Optimizer):
            return None
        parameters = [each for group in value.param_groups for each in group["params"]]

        def read() -> Any:  # A step may leave gradients to which the next one adds.
            return value.state_dict()["state"], [each.grad for each in parameters]

        def assign(saved: Any) -> None:
            groups = value.param_groups  # Their entries are restored one by one.
            value.load_state_dict({**value.state_dict(), "state": saved[0]})
            value.param_groups = groups
            for parameter, gradient in zip(parameters, saved[1], strict=False):
                parameter.grad = None if gradient is None else gradient.to(parameter.device)

        return read, assign

    def rate_groups(self, value: Any) -> list[dict[str, Any]]:
        groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else []
        return [group for group in groups if group.get("lr") is not None]

    def is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.device.type == "cpu")

    def from_array(self, array: Any, *, on_host: bool) -> Any:
        with keras.device("cpu") if on_host else contextlib.nullcontext():
            return super().from_array(array, on_host=on_host)

    def fill(self, current: Any, value: Any) -> bool:
        if fits := torch.is_tensor(current) and current.shape == getattr(value, "shape", None):
            with torch.no_grad():
                current.copy_(value)
        return bool(fits)

    def random_state(self) -> Any:
        states = {"cpu": [torch.get_rng_state()]}
        for name in ("cuda", "xpu"):
            if (devices := getattr(torch, name, None)) and devices.is_initialized():
                states[name] = devices.get_rng_state_all()
        if torch.backends.mps.is_available():
            states["mps"] = [torch.mps.get_rng_state()]
        return {name: [each.numpy() for each in own] for name, own in states.items()}

    def set_random_state(self, state: Any) -> None:
        if isinstance(state, list):  # Format 2.
            state = {"cpu": state[:1], "cuda": state[1:]}
        states = {name: list(map(torch.tensor, own)) for name, own in state.items()}
        torch.set_rng_state(states["cpu"][0])
        for name in ("cuda", "xpu"):
            if name in states and (devices := getattr(torch, name, None)):
                devices.set_rng_state_all(states[name][: devices.device_count()])
        if "mps" in states and torch.backends.mps.is_available():
            torch.mps.set_rng_state(states["mps"][0])


def one_ahead(batches: Batches) -> Batches:
    """A thread gets the next batch while the step runs."""
    thread = ThreadPoolExecutor(1, "tfmpload-copy")
    try:
        coming = thread.submit(next, batches, _END)
        while (batch := coming.result()) is not _END:
            coming = thread.submit(next, batches, _END)
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def _converted(batch: Any) -> Any:
    return internals.map_arrays(_tensor, batch)


def _tensor(array: Any) -> Any:
    """Keras would copy a NumPy array. It has rules of its own for the dtypes that torch lacks."""
    array = array.toarray() if is_sparse(array) else array  # As Keras does for its own data.
    is_plain = (array.dtype.kind in "bifc" or array.dtype == np.uint8) and array.flags.writeable
    return keras.ops.convert_to_tensor(torch.from_numpy(array) if is_plain else array)


BACKEND = Torch()
