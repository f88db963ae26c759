"""Chooses the executor, and behind it the backend, that the arguments ask for."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from tfmpload import checks
from tfmpload.executor.executor import Executor
from tfmpload.executor.inline import InlineExecutor
from tfmpload.executor.processes import needs
from tfmpload.executor.processes.backend import ProcessBackend
from tfmpload.executor.processes.launcher import HeadStart
from tfmpload.executor.protocol import Backend, Job, WorkerOptions
from tfmpload.executor.workers import WorkerExecutor
from tfmpload.snapshot.payload import Payload
from tfmpload.snapshot.shipment import Shipper


def checked(backend: Any) -> str:
    name = checks.choice("backend", backend, "processes", "ray")
    if name == "ray" and find_spec("ray") is None:
        raise ModuleNotFoundError(
            'backend="ray" needs Ray. Install the extra: pip install ".[ray]" in the clone.',
            name="ray",
        )
    return name


def executor_for(job: Job, options: WorkerOptions, *, can_drop: bool) -> Executor:
    if options.count == 0:
        return InlineExecutor(job)
    packer = Shipper(job, is_remote=options.backend == "ray")
    files = packer.snapshot()
    if options.backend == "ray":
        return WorkerExecutor(_ray_backend, packer, options, can_drop=can_drop)
    imports = needs.of(job, files, options.threads)

    def backend(payload: Payload, threads: int) -> Backend:
        return ProcessBackend(payload, threads, imports.given(packer.patched))

    early = HeadStart()
    executor = WorkerExecutor(backend, packer, options, can_drop=can_drop, end_head_start=early.end)
    early.begin(imports)
    return executor


def _ray_backend(job: Payload, threads: int) -> Backend:
    from tfmpload.executor.ray.backend import RayBackend

    return RayBackend(job, threads)
