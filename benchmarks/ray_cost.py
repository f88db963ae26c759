"""Print the CPU time that a batch from another Ray node costs the trainer and its raylet.

Both nodes run here, on loopback. The trainer's offers no CPU, so every batch crosses over.
"""

import argparse
import math
import time

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS, Workload
from tfmpload import Loader
from tfmpload.executor.ray.cluster import LOCAL_NODE, loopback_only

_STORE_BYTES = 1 << 30


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _raylet(node: ray._private.node.Node) -> psutil.Process:
    """The process that holds a node's object store, and sends and receives its objects."""
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def _read(loader: Loader, seconds: float) -> int:
    batches, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        loader.get_batch()
        batches += 1
    return batches


def _costs(workload: Workload, cluster: Cluster, seconds: float) -> list[float]:
    """CPU seconds a batch: of the trainer, of its node's raylet, and of the other node."""
    (other,) = map(_raylet, cluster.worker_nodes)
    options = {"batch_size": workload.batch_size, "num_workers": CORES, "backend": "ray"}
    with Loader(range(workload.size), workload.load, **options) as loader:
        loader.get_batch()
        _read(loader, seconds)  # Until the object stores' pages have all been touched.
        workers = [child for child in other.children() if child.name().startswith("ray::Worker")]
        groups = [psutil.Process()], [_raylet(cluster.head_node)], [other, *workers]
        before = [_cpu_seconds(group) for group in groups]
        batches = _read(loader, seconds)
        spent = zip(map(_cpu_seconds, groups), before, strict=True)
        return [(end - start) / batches for end, start in spent]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks ray_cost", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="timed for each workload")
    seconds = parser.parse_args().seconds
    with loopback_only():
        cluster = Cluster()
        try:
            for cpus in (0, CORES):
                cluster.add_node(num_cpus=cpus, object_store_memory=_STORE_BYTES, **LOCAL_NODE)
            ray.init(cluster.address, logging_level="ERROR")
            print("CPU time of one batch, in ms")
            print(f"{'':8}{'MB':>8}{'trainer':>10}{'its raylet':>12}{'other node':>12}")
            for name in ("python", "jpeg", "large"):
                workload = WORKLOADS[name](DEFAULT_DATA)
                size = math.prod(workload.batch_shape) * np.dtype(workload.dtype).itemsize / 1e6
                own, raylet, other = (1e3 * cost for cost in _costs(workload, cluster, seconds))
                print(f"{name:8}{size:8.2f}{own:10.1f}{raylet:12.1f}{other:12.1f}", flush=True)
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
