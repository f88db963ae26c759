"""On torch, batches are wrapped where they lie, and a model may hold modules of torch's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import torch

from tfmpload.keras.backends.base import Backend, Batches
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
            keras.tree.map_structure(lambda tensor: tensor.record_stream(steps), tensors)
            return tensors

        return one_ahead(map(copied, batches))

    def build(self, model: Any, first_batch: Callable[[], Any]) -> bool:
        return type(model).train_step is keras.Model.train_step  # Then `fit` has built it.

    def entries(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        return () if isinstance(value, torch.optim.Optimizer) else None

    def variable(self, value: Any, path: str) -> Any:
        is_state = isinstance(value, torch.nn.Parameter) or "._buffers." in path
        return _Variable(value) if is_state else None

    def mark(self, value: Any) -> object:
        if not isinstance(value, torch.optim.Optimizer) or not value.state:
            return None
        parts = next(iter(value.state.values())).values()
        return [float(part.sum()) for part in parts if torch.is_tensor(part)]

    def random_state(self) -> Any:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.numpy() for state in (torch.get_rng_state(), *on_gpus)]

    def set_random_state(self, state: Any) -> None:
        on_cpu, *on_gpus = map(torch.tensor, state)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])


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
    return keras.tree.map_structure(_tensor, batch)


def _tensor(array: Any) -> Any:
    """Keras would copy a NumPy array. It has rules of its own for the dtypes that torch lacks."""
    array = array.toarray() if is_sparse(array) else array  # As Keras does for its own data.
    is_plain = array.dtype.kind in "bifc" or array.dtype == np.uint8
    return keras.ops.convert_to_tensor(torch.from_numpy(array) if is_plain else array)


BACKEND = Torch()
