"""Each measurement has a process of its own, so that nothing of it runs during the next.

The parent imports the libraries once but never runs a TensorFlow op. It has none of TensorFlow's
threads, so it is safe to fork, and a measurement starts in milliseconds.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil

_START_UP_SECONDS = 60
_EXIT_SECONDS = 3


class MeasurementError(Exception):
    """A measurement raised, crashed or hung. The message holds what it printed."""


def pin_to_cores(count: int) -> int:
    """Keep this process and its children on at most `count` CPUs; return how many they have."""
    cpus = sorted(os.sched_getaffinity(0))[:count]
    os.sched_setaffinity(0, cpus)
    return len(cpus)


def run_isolated(measure: Callable[[], float], seconds: float) -> float:
    """Call `measure`, which takes about `seconds`, in a fork; then end all that it started."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryFile("w+", errors="replace") as log, ours, theirs:
        child = context.Process(target=_serve, args=(measure, theirs, ours, log.fileno()))
        gc.freeze()  # Otherwise a collection in the child copies every page of the parent's heap.
        child.start()
        theirs.close()
        rate = None
        try:
            with contextlib.suppress(EOFError):
                if ours.poll(seconds + _START_UP_SECONDS):
                    rate = ours.recv()
        finally:
            assert child.pid is not None
            _end_tree(child.pid)
            child.join()
        if rate is None:
            log.seek(0)
            raise MeasurementError(log.read().strip() or "It crashed or hung without a message.")
        return rate


def _serve(measure: Callable[[], float], pipe: Connection, parent: Connection, log: int) -> None:
    os.setsid()
    parent.close()
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # If it hangs, the log then says where.
    try:
        pipe.send(measure())
    except Exception:
        traceback.print_exc()
        pipe.send(None)
    try:
        pipe.poll(None)  # While this process lives, the parent can find its descendants.
    finally:
        os.killpg(0, signal.SIGTERM)  # The parent is gone, so nobody else will.


def _end_tree(pid: int) -> None:
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    # SIGTERM comes first: multiprocessing's tracker outlives it and unlinks leftover shared memory.
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signum)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
