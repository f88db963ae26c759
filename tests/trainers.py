"""Runs a function as several processes of one JAX or torch job, which talk over loopback.

They are forks of a server that has imported Keras, which takes longer than most jobs. Before its
first op, neither backend has threads of its own.
"""

import contextlib
import gc
import importlib
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import traceback
import uuid
from pathlib import Path

from support import environment

RANK, COUNT = 0, 1  # Of this process, in a job.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}


class Launcher:
    def __init__(self, backend):
        self.backend, self._server = backend, None

    def __call__(self, folder, job, *arguments, count=2, devices=1):
        """What each process returns. For one that has ended otherwise, its exit code."""
        if self._server is None:
            self._server = subprocess.Popen(
                [sys.executable, __file__],
                env=environment(KERAS_BACKEND=self.backend, **LOOPBACK),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        request = [str(folder), count, devices, inspect.getfile(job), job.__name__, arguments]
        try:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            codes = json.loads(self._server.stdout.readline())
        except BaseException:  # Such as the time limit.
            self.close()
            raise
        logs = "\n".join((folder / f"log{rank}").read_text()[-3000:] for rank in range(count))
        assert all(code is None or code < 0 for code in codes), logs
        print(logs)
        return [
            json.loads((folder / f"result{rank}").read_text()) if code is None else code
            for rank, code in enumerate(codes)
        ]

    def close(self):
        if (server := self._server) is not None:
            self._server = None
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()


def distribution(kind):
    """The kind is "plain" for torch's own set-up, "data", or a mesh's axes with their sizes."""
    import keras

    if kind == "plain":
        return contextlib.nullcontext()
    if kind == "data":
        return keras.distribution.DataParallel().scope()
    names, sizes = kind.split()[::2], tuple(map(int, kind.split()[1::2]))
    layouts = keras.distribution.LayoutMap(keras.distribution.DeviceMesh(sizes, names))
    layouts[".*kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope()


def whole(variable):
    """Its value as an array, also if it spans processes."""
    import keras

    if not getattr(value := variable.value, "is_fully_addressable", True):
        from jax.experimental.multihost_utils import process_allgather

        value = process_allgather(value, tiled=True)
    return keras.ops.convert_to_numpy(value)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _join(rank, count, devices, port, meeting):
    if os.environ["KERAS_BACKEND"] == "torch":
        import torch.distributed

        if count > 1:
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=count)
        return
    import jax

    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    if count > 1:  # An older JAX has none by default.
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    address = f"127.0.0.1:{port}"
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    if count > 1:
        jax.distributed.initialize(address, count, rank, **options)


def _train(rank, meeting, folder, count, devices, file, name, arguments):
    """It stops itself when it has a result, as the others may still need it."""
    try:
        os.chdir(folder)
        log = os.open(f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        own = importlib.import_module("trainers")
        own.RANK, own.COUNT = rank, count
        _join(rank, count, devices, *meeting)
        result = runpy.run_path(file, run_name="__main__")[name](*arguments)
        Path(f"result{rank}").write_text(json.dumps(result))
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGSTOP)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _run(folder, count, *job):
    """As any launcher, it ends all processes once one has failed or been killed."""
    meeting, ranks = (free_port(), f"file://{folder}/{uuid.uuid4().hex}"), {}
    for rank in range(count):
        if not (child := os.fork()):
            _train(rank, meeting, folder, count, *job)
        ranks[child] = rank
    codes, alive = [-signal.SIGKILL] * count, set(ranks)
    for _ in range(count):
        child, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            codes[ranks[child]] = None
            continue
        alive.discard(child)
        codes[ranks[child]] = os.waitstatus_to_exitcode(status)
        if codes[ranks[child]] != -signal.SIGTERM:
            break
    for child in alive:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return codes


if __name__ == "__main__":
    for module in ("keras", "pytest", "tfmpload.adapters.keras.checkpoint.callback"):
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(_run(*json.loads(line))), flush=True)
