"""Runs scripts in forks of a process that has imported Keras, which takes longer than most of them.

Before its first op TensorFlow has no threads of its own, so a fork is safe and as good as new.
Each line of the input is a JSON list: a folder, a script and its arguments. The answer is its exit
code. Its output goes to the files `stdout` and `stderr` in the folder's parent.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
import traceback


def run(folder, script, *arguments):
    os.chdir(folder)
    for descriptor, name in [(1, "stdout"), (2, "stderr")]:
        os.dup2(os.open(f"../{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(script)
    code = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)  # Taking TensorFlow apart would cost a second.


if __name__ == "__main__":
    importlib.import_module("keras")
    gc.freeze()  # Or each fork would scan, and so copy, all of TensorFlow's objects.
    for line in sys.stdin:
        if not (child := os.fork()):
            run(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
