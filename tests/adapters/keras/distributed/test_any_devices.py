"""The example runs unchanged on one device, on several, and in several processes."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest
from optional import needs_posix, needs_torch
from pages import EXAMPLES
from support import environment
from trainers import LOOPBACK, free_port

pytestmark = [needs_posix, pytest.mark.timeout(300)]
SCRIPT = [str(EXAMPLES / "any_devices.py"), "run"]


def check(output, processes=1):
    results = re.findall(r"Test accuracy: (\S+), or (\d+) of (396)", output)
    assert len(results) == processes and len(set(results)) == 1, output
    accuracy, right, count = map(float, results[0])
    assert accuracy == pytest.approx(right / count, abs=1e-4) and accuracy > 0.85


@pytest.fixture
def start(tmp_path):
    def end(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on.

    def run(*arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, *arguments, *SCRIPT],
            cwd=tmp_path,
            env=environment(**LOOPBACK, **variables),
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(end, process)
        return process

    with contextlib.ExitStack() as stack:
        yield run


def output_of(*processes):
    outputs = [each.communicate()[0] for each in processes]
    assert not any(each.returncode for each in processes)
    return "".join(outputs)


def test_on_one_device(run_forked):
    check(run_forked(EXAMPLES / "any_devices.py", "run").stdout)


def test_on_several_devices(start):
    flags = "--xla_force_host_platform_device_count=4"
    check(output_of(start(KERAS_BACKEND="jax", XLA_FLAGS=flags)))


def test_in_processes_of_jax(start):
    address = f"127.0.0.1:{free_port()}"
    variables = {
        "KERAS_BACKEND": "jax",
        "KERAS_DISTRIBUTION_JOB_ADDRESSES": address,
        "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo",
        "JAX_LOCAL_DEVICE_IDS": "0",  # With all that given, JAX looks for no cluster.
    }
    check(output_of(*[start(**variables, KERAS_DISTRIBUTION_PROCESS_ID=n) for n in "01"]), 2)


@needs_torch
def test_under_torchrun(start):
    options = f"--master-addr=127.0.0.1 --local-addr=127.0.0.1 --master-port={free_port()}".split()
    torchrun = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", *options]
    check(output_of(start(*torchrun, KERAS_BACKEND="torch")), 2)
