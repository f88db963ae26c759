"""On torch, `DistributedDataParallel` averages the gradients that each process has for its rows.

Under `ModelParallel` a step is one computation on a global batch, as on JAX.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch
import torch.distributed

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.distributed.processes import Array, Processes, Step, joined
from tfmpload.errors import Error


def current() -> Processes:
    return TorchProcesses(keras.distribution.distribution())


class TorchProcesses(Processes):
    has_global_batch = False

    def __init__(self, distribution: Any) -> None:
        is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not is_joined or not internals.distributes_on_torch():
            return
        self.index = torch.distributed.get_rank()
        self.shards = tuple(range(torch.distributed.get_world_size()))
        if distribution is None:
            return
        self._mesh = distribution.device_mesh.backend_mesh
        axis = distribution.device_mesh.axis_names.index(distribution.batch_dim_name)
        replicas = np.moveaxis(np.array(self._mesh.mesh.tolist()), axis, 0)
        shards = {rank: shard for shard, own in enumerate(replicas) for rank in np.ravel(own)}
        if len(shards) != self.count:
            raise Error("The distribution's mesh must have the device of every process.")
        self.shards = tuple(shards[rank] for rank in range(self.count))
        self.has_global_batch = not isinstance(distribution, keras.distribution.DataParallel)

    @property
    def has_odd_first_step(self) -> bool:  # type: ignore[override]
        """DDP then regroups the gradients, which changes the order of a sum over three or more."""
        return self.count > 2 and not self.has_global_batch

    def run_steps(
        self, call: internals.Call, function: Callable[..., Any], next_step: Callable[[], Step]
    ) -> Callable[..., Any]:
        model, logs, counter = call.model, None, itertools.count(1)
        has_replicas = call.name == "fit" and self.count > 1 and not self.has_global_batch
        statistics = _statistics(model) if has_replicas else []
        is_custom = has_replicas and type(model).train_step is not keras.Model.train_step

        if self.has_global_batch:
            internals.count_metrics_once(model)

        def predict(batches: list[Any]) -> Any:
            outputs = []
            for batch in batches:
                step = next_step()
                own = function([self._batch_of(step, batch)])
                own = internals.map_arrays(keras.ops.convert_to_numpy, own)
                parts = self.gather("the outputs of a step", own)
                pairs = zip(self.leaders, step.rows, strict=True)
                used = [parts[each] for each, rows in pairs if rows or self.has_global_batch]
                outputs.append(step.kept(joined(used or [own])))
            return joined(outputs)

        def run(batches: list[Any]) -> Any:
            nonlocal logs
            for batch in batches:
                if not any((step := next_step()).rows):
                    logs = logs or model.get_metrics_result()
                    continue
                if self.has_global_batch or self.count == 1:
                    logs = function([self._batch_of(step, batch)])
                else:
                    logs = self._step_on_own_rows(model, function, step, batch)
                self._copy(statistics, self.leaders[np.flatnonzero(step.rows)[0]])
                if is_custom and (count := next(counter)) & (count - 1) == 0:  # Ever more rarely.
                    self._check_replicas(model)
            return logs

        return predict if call.name == "predict" else run

    def _step_on_own_rows(
        self, model: Any, function: Callable[..., Any], step: Step, batch: Any
    ) -> Any:
        share = float(step.rows[self.shard[0]] / sum(step.rows))
        with internals.losses_reduced_by(functools.partial(_part_of_global_loss, share)):
            if step.is_even:
                return function([self._batch_of(step, batch)])
            with _weighted(model, share * len(step.rows)):
                logs = function([batch])
        return internals.current_logs(model, logs)

    def _batch_of(self, step: Step, given: Any) -> Any:
        if step.whole is None or not any(step.rows):
            return given
        from torch.distributed.tensor import DTensor, Replicate

        everywhere = [Replicate()] * self._mesh.ndim
        return internals.map_arrays(
            lambda leaf: DTensor.from_local(torch.as_tensor(leaf), self._mesh, everywhere),
            step.whole,
        )

    def _copy(self, statistics: list[list[Any]], source: int) -> None:
        """As torch does with its own buffers. Keras's are parameters, which would drift apart."""
        with torch.no_grad():
            for tensors in statistics:
                flat = torch.cat([each.reshape(-1) for each in tensors])
                torch.distributed.broadcast(flat, source)
                parts = flat.split([each.numel() for each in tensors])
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor.copy_(part.view_as(tensor))

    def _check_replicas(self, model: Any) -> None:
        own = [
            float(each.detach().abs().sum()) for each in model.parameters() if each.requires_grad
        ]
        sums = np.array(self.gather("the weights after a step", own))
        if not np.allclose(sums, sums[0], rtol=1e-5, atol=0, equal_nan=True):
            raise Error(
                "The model's train_step has left the processes with different weights, as it "
                "doesn't average their gradients. In it, call (self.ddp_model or self)(x), and not "
                "self(x)."
            )

    def _gather(self, own: Array) -> Array:
        lines = np.empty((self.count, *own.shape), own.dtype)
        group = _host_group(torch.distributed.group.WORLD)
        torch.distributed.all_gather(
            list(map(torch.from_numpy, lines)), torch.from_numpy(own), group
        )
        return lines

    def _broadcast(self, own: Array, source: int) -> Array:
        group = _host_group(torch.distributed.group.WORLD)
        torch.distributed.broadcast(torch.from_numpy(own), source, group)
        return own


@functools.lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """It talks between the CPUs, and so doesn't wait for a running step."""
    return torch.distributed.new_group(backend="gloo")


def _statistics(model: Any) -> list[list[Any]]:
    """The weights that a step changes without a gradient, such as moving means, by their dtype."""
    layers = internals.all_layers(model)
    frozen = {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}
    found: dict[str, list[Any]] = {}
    for weight in model.non_trainable_weights:
        if id(weight) not in frozen:
            found.setdefault(weight.dtype, []).append(weight.value)
    return list(found.values())


def _part_of_global_loss(
    share: float, reduce: Callable[..., Any], values: Any, **options: Any
) -> Any:
    """This process's loss, scaled so that the mean over all processes is the global batch's.

    That mean goes by each one's `share` of the rows. A loss that is a mean over rows needs nothing.
    """
    loss, reduction = reduce(values, **options), options["reduction"]
    if not keras.ops.ndim(values) or reduction in (None, "none"):
        return loss
    if reduction == "sum":
        return loss / share if share else loss
    weights = options["sample_weight"] if reduction == "mean_with_sample_weight" else None
    if weights is None and options["mask"] is None:
        return loss
    counting = options | {"sample_weight": weights, "reduction": "sum", "dtype": "float32"}
    divisor = reduce(torch.ones_like(values), **counting).detach().sum() * bool(share)
    torch.distributed.all_reduce(total := divisor.clone())
    return loss * keras.ops.divide_no_nan(divisor, total * share).to(loss.dtype)


@contextlib.contextmanager
def _weighted(model: Any, weight: float) -> Iterator[None]:
    """Has this process's gradients count by its rows. With none, its metrics stay as they are."""

    def scaled(gradient: Any) -> Any:
        return gradient * weight if weight else torch.zeros_like(gradient)

    before = [] if weight else [(each, each.value.clone()) for each in model.metrics_variables]
    with contextlib.ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.callback(parameter.register_hook(scaled).remove)
        yield
    for variable, value in before:
        variable.assign(value)
