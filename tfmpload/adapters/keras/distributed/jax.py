"""On JAX a step is one program for a global batch. An uneven one gets that batch whole."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfmpload.adapters.keras import internals
from tfmpload.adapters.keras.distributed.processes import Array, Processes, Step, joined
from tfmpload.errors import Error


def current() -> Processes:
    return JaxProcesses(keras.distribution.distribution())


def to_host(array: Any) -> Array:
    """For an array that spans processes, all of them must call it."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.array(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def placed(array: Any, sharding: Any) -> Any:
    """Every process has all of the array. `device_put` would send it around to compare it."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


class JaxProcesses(Processes):
    def __init__(self, distribution: Any) -> None:
        if distribution is None:
            return
        self._mesh, self._axis = distribution.device_mesh.backend_mesh, distribution.batch_dim_name
        devices = np.moveaxis(self._mesh.devices, self._mesh.axis_names.index(self._axis), 0)
        owners = [{each.process_index for each in np.ravel(replica)} for replica in devices]
        self.replicas = len(owners)
        if len(set().union(*owners)) == 1:
            return
        # A shard is the replicas that a process has a part in.
        parts = [
            tuple(replica for replica, own in enumerate(owners) if process in own)
            for process in range(jax.process_count())
        ]
        shards = sorted(set(parts))
        if len(set(map(len, shards))) > 1 or sum(map(len, shards)) != len(owners):
            raise Error(
                "The distribution's mesh must have devices of every process, and give each an "
                f"equal part of a batch. The processes have these of its replicas: {parts}."
            )
        self.index, self.shards = jax.process_index(), tuple(map(shards.index, parts))
        self.replicas = len(shards[0])
        self.keeps_order = sum(shards, ()) == tuple(range(len(owners)))

    def run_steps(
        self, call: internals.Call, function: Callable[..., Any], next_step: Callable[[], Step]
    ) -> Callable[..., Any]:
        model, predicts, logs = call.model, call.name == "predict", None

        def run(state: Any, iterator: Any) -> Any:
            nonlocal logs
            execution = internals.fetch(call, state, iterator)
            steps = [next_step() for _ in range(execution.count)]
            if all(step.is_even for step in steps) and not (predicts and self.count > 1):
                logs, state = function(state, execution.as_it_came())
                return logs, state
            outputs = []
            for step, batch in zip(steps, execution.batches(), strict=True):
                if step.is_even or (predicts and not any(step.rows)):
                    logs, state = function(state, internals.one_batch(model, batch))
                elif any(step.rows):
                    logs, state = self._run_whole(model, function, state, step.whole)
                elif logs is None:
                    with keras.StatelessScope(
                        list(zip(model.metrics_variables, state[-1], strict=True))
                    ):
                        logs = model.get_metrics_result()
                if predicts:
                    outputs.append(step.kept(keras.tree.map_structure(to_host, logs)))
            return joined(outputs) if predicts else logs, state

        return run

    def _run_whole(self, model: Any, function: Any, state: Any, whole: Any) -> Any:
        """Only inside a program can JAX split rows unevenly, so the devices get all of them."""
        everywhere = NamedSharding(self._mesh, PartitionSpec())
        batch = jax.tree.map(lambda leaf: placed(leaf, everywhere), internals.with_64_bits(whole))
        if not internals.is_one_program(model, function):
            return function(state, internals.one_batch(model, batch))
        if "uneven" not in vars(function):  # It lives as long as Keras keeps that function.
            by_rows = NamedSharding(self._mesh, PartitionSpec(self._axis))

            def uneven(state: Any, batch: Any) -> Any:
                batch = jax.lax.with_sharding_constraint(batch, by_rows)
                return function(state, internals.one_batch(model, batch))

            shardings = everywhere, jax.tree.map(lambda each: each.sharding, state)
            function.uneven = jax.jit(uneven, donate_argnums=0, out_shardings=shardings)
        return function.uneven(state, batch)

    def _gather(self, own: Array) -> Array:
        return _exchanged(_unchanged, own)

    def _broadcast(self, own: Array, source: int) -> Array:
        return _exchanged(_summed, own)


def _exchanged(combine: Callable[[Any], Any], own: Array) -> Array:
    mesh = _host_mesh()
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else contextlib.nullcontext():
        by_process = NamedSharding(mesh, PartitionSpec("processes"))
        lines = jax.make_array_from_process_local_data(by_process, own[None])
        return np.asarray(_compiled(combine, mesh)(lines).addressable_data(0))


@functools.cache
def _compiled(combine: Callable[[Any], Any], mesh: Any) -> Any:
    return jax.jit(combine, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def _host_mesh() -> Any:
    """A device of each process: its CPU if that can talk, so as not to wait for a running step."""
    devices = jax.devices()
    if getattr(jax.config, "jax_cpu_collectives_implementation", None) in ("gloo", "mpi"):
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            devices = jax.devices("cpu")
    firsts = {each.process_index: each for each in reversed(devices)}
    return Mesh(np.array([firsts[index] for index in sorted(firsts)]), ("processes",))


def _unchanged(lines: Any) -> Any:
    return lines


def _summed(lines: Any) -> Any:
    return lines.sum(axis=0, dtype=lines.dtype)
