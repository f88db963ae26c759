"""Trainers split the CPUs and the memory that they really share."""

import json
import os

import pytest

from tfmpload.executor import launchers, resources

CLUSTER = {"worker": ["a:1", "b:1", "a:2", "a:3"], "chief": ["a:4"]}
TF_CONFIG = json.dumps({"cluster": CLUSTER, "task": {"type": "worker", "index": 0}})
TORCHRUN = {"LOCAL_WORLD_SIZE": 4, "TORCHELASTIC_RUN_ID": "none"}
SBATCH = {"SLURM_NTASKS_PER_NODE": 64, "SLURM_TASKS_PER_NODE": 64, "SLURM_CPUS_ON_NODE": 16}
SRUN = {**SBATCH, "SLURM_STEP_TASKS_PER_NODE": "2(x3),4", "SLURM_NODEID": 2}

# The variables; the CPUs of this process, of its parent and of a quota; the trainers and the share.
CASES = {
    "torchrun in a cpuset": (TORCHRUN, 16, 16, None, 4, 4),
    "torchrun under a quota": (TORCHRUN, 128, 128, 8, 4, 2),
    "mpirun that binds": ({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32, 128, None, 4, 32),
    "more trainers than CPUs": (TORCHRUN, 2, 2, None, 4, 1),
    "TF_CONFIG": ({"TF_CONFIG": TF_CONFIG}, 16, 16, None, 4, 4),
    "a damaged TF_CONFIG": ({"TF_CONFIG": "{"}, 16, 16, None, 1, 16),
    "sbatch": (SBATCH, 16, 128, None, 1, 16),
    "torchrun in sbatch": (SBATCH | TORCHRUN, 16, 16, None, 4, 4),
    "srun": (SRUN, 16, 128, None, 2, 8),
    "srun that binds": (SRUN, 8, 128, None, 2, 8),
    "srun on its last node": (SRUN | {"SLURM_NODEID": 3}, 16, 128, None, 4, 4),
    "torchrun in srun": (SRUN | TORCHRUN, 8, 8, None, 8, 2),
    "srun with torch's variables": (SRUN | {"LOCAL_WORLD_SIZE": 2}, 8, 128, None, 2, 8),
    "a shell of srun": (SRUN | {"SLURM_PTY_PORT": 1}, 16, 16, None, 1, 16),
}


@pytest.mark.parametrize("case", CASES)
def test_each_launcher_gives_the_right_share(monkeypatch, case):
    variables, own, parents, quota, trainers, share = CASES[case]
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(own), raising=False)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: range(parents), raising=False)
    monkeypatch.setattr(resources, "cpu_quotas", lambda: [quota] if quota else [])
    assert (launchers.local_trainers(), launchers.own_cpus()) == (trainers, share)
