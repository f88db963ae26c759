"""Ways for a worker to go wrong."""

import ctypes
import os
import resource
import signal
import time


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def os_exit():
    os._exit(3)


def hang_sleeping():
    time.sleep(600)


def hang_holding_the_gil():
    libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.
    while True:
        libc.sleep(600)
