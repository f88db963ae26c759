"""Ways for a worker to go wrong, on any system."""

import ctypes
import faulthandler
import os
import sys
import time

KILLED = 9 if sys.platform == "win32" else -9  # The return code after `sigkill`.


def sigkill():
    os.kill(os.getpid(), 9)


def segfault():
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler._sigsegv()


def os_exit():
    os._exit(3)


def hang_sleeping():
    time.sleep(600)


def hang_holding_the_gil():
    # Unlike CDLL, PyDLL keeps the GIL during a call.
    is_windows = sys.platform == "win32"
    sleep = ctypes.PyDLL("kernel32").Sleep if is_windows else ctypes.PyDLL(None).sleep
    while True:
        sleep(600)
