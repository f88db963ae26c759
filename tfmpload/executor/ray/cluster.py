"""Finds the cluster to work on, or starts one that addresses nothing but this machine."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.node import Node

from tfmpload.errors import WorkerError, safe_cause
from tfmpload.executor import resources
from tfmpload.system import effects

# With a TPU detected, a node would ask Google's metadata server about it.
LOCAL_NODE: dict[str, Any] = {"include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}

_TUNING = {
    # Otherwise results are freed once a second, and new ones keep touching fresh pages.
    "RAY_free_objects_period_milliseconds": "0",
    # Without the dashboard nobody reads these, and they cost time in every call.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",  # There is no other node to tell.
}

_connecting = threading.Lock()

effects.exit_before_others()  # The workers must stop before Ray shuts down.


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """For as long as nodes are started with `LOCAL_NODE`, and the program connects to them."""
    effects.set_variable("RAY_USAGE_STATS_ENABLED", "0")  # It stays: Ray Data looks at it later.
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parents[3])]
    variables = {
        # On any system, this makes a node's address 127.0.0.1. Otherwise Ray finds it out by
        # connecting a socket to 8.8.8.8, even when it is given 127.0.0.1.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    with (
        effects.variables_set(variables),
        effects.attribute_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # That process asks the metadata servers of three clouds which one it is in, even with
        # the dashboard and usage reports off. Ray has no setting for this.
        effects.attribute_replaced(Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def connect() -> None:
    """Ray's processes die with the thread that starts them, so that must be one that stays."""
    with _connecting:
        if ray.is_initialized():
            return
        if threading.current_thread() is not threading.main_thread():
            started: Future[None] = Future()
            threading.Thread(target=_host, args=(started,), name="ray-host", daemon=True).start()
            return started.result()
        # Here if possible: Ray forks, and a fork on another thread destroys the main thread's
        # thread-local objects in the child, on which PyAV's deadlock.
        handler = signal.getsignal(signal.SIGTERM)
        try:
            _start()
        finally:
            if handler is not None:  # Ray has put its own in place.
                effects.swap_sigterm_handler(handler)


def cpus_by_node() -> dict[str, float]:
    """The living nodes that offer CPUs."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    cpus = {node["NodeID"]: node["Resources"].get("CPU") for node in nodes if node["Alive"]}
    return {node: count for node, count in cpus.items() if count}


def store_bytes(node_id: str) -> int:
    nodes = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    own = (node["Resources"] for node in nodes if node["NodeID"] == node_id)
    return sum(int(offered.get("object_store_memory", 0)) for offered in own)


def _start() -> None:
    try:
        if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):  # As under `ray job submit`.
            ray.init(logging_level=logging.ERROR)
        else:
            cpus = resources.usable_cpus()
            tuning = {name: os.environ.get(name, value) for name, value in _TUNING.items()}
            with loopback_only(), effects.variables_set(tuning):
                ray.init("local", num_cpus=cpus, logging_level=logging.ERROR, **LOCAL_NODE)
    except Exception as error:
        raise WorkerError(f"Ray could not start: {error!r}") from safe_cause(error)


def _host(started: Future[None]) -> None:
    try:
        _start()
    except WorkerError as error:
        started.set_exception(error)
        return
    started.set_result(None)
    threading.Event().wait()
