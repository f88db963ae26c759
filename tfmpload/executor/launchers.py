"""The trainers that a launcher has started on this machine, and this one's share of the CPUs."""

from __future__ import annotations

import contextlib
import json
import os
import re

import psutil

from tfmpload.executor import resources

_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")  # torchrun's, and Open MPI's.


def local_trainers() -> int:
    """The trainers that share this machine's memory, or that of its container or Slurm job."""
    tasks, siblings = _srun_tasks(), _siblings()
    # Each task of srun may be a torchrun. Otherwise both count the same processes.
    return tasks * siblings if "TORCHELASTIC_RUN_ID" in os.environ else max(tasks, siblings)


def own_cpus() -> int:
    """This trainer's share. CPUs that a launcher has bound to it alone are not split again."""
    if (trainers := local_trainers()) == 1:
        return resources.usable_cpus()
    shares = [resources.usable_cpus(), _launchers_cpus() // _siblings()]
    shares += [quota // trainers for quota in resources.cpu_quotas()]
    if _srun_tasks() > 1:
        shares.append((_number("SLURM_CPUS_ON_NODE") or _launchers_cpus()) // trainers)
    return max(1, min(shares))


def _siblings() -> int:
    counts = list(map(_number, _LOCAL_COUNTS))
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        host = cluster[task["type"]][task["index"]].rpartition(":")[0]
        trainers = [*cluster.get("chief", ()), *cluster.get("worker", ())]
        counts.append(sum(each.rpartition(":")[0] == host for each in trainers))
    return max(1, *counts)


def _srun_tasks() -> int:
    """Those of this step on this node. The variables of sbatch only tell what was asked for."""
    if "SLURM_PTY_PORT" in os.environ:  # Under `srun --pty bash`, the other tasks' shells end.
        return 1
    node = _number("SLURM_NODEID")
    # "2(x3),1" is two tasks on each of three nodes, and one on the fourth.
    listed = os.getenv("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", listed):
        if (node := node - int(nodes or 1)) < 0:
            return max(int(tasks), 1)
    return 1


def _launchers_cpus() -> int:
    """Those that the parent process may run on, and so deals out to its children."""
    with contextlib.suppress(psutil.Error, AttributeError, OSError):  # macOS has no affinity.
        return len(psutil.Process(os.getppid() or None).cpu_affinity() or ()) or 1
    return os.cpu_count() or 1


def _number(name: str) -> int:
    return int(text) if (text := os.getenv(name, "")).isdecimal() else 0
