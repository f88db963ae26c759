"""The program that a template process runs: it imports libraries, and then only forks workers.

It runs none of the user's code. A file that the user's module opens is therefore each worker's own.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import json
import logging
import os
import sys

from tfmpload.executor import heartbeat
from tfmpload.executor.processes import worker
from tfmpload.executor.processes.hidden import HiddenLibraries
from tfmpload.script import files
from tfmpload.system import effects, forking

_LONGEST_REASON = 1000


def main(job_module: str, libraries: list[str]) -> None:
    requests, (notes,), lifeline = forking.become_server()
    heartbeat.offer_stack(notes)
    hidden = HiddenLibraries()
    gc.disable()  # It would find next to nothing, and leave gaps that workers then write into.
    try:
        reason = _import(job_module, libraries, hidden)
    except BaseException as error:
        reason = f"importing their libraries in advance gave {error!r}"
    gc.freeze()  # Or a worker's collector would write to, and so copy, nearly every page.
    gc.enable()
    requests.send(json.dumps(reason[:_LONGEST_REASON]).encode())
    if reason:
        os._exit(0)
    forked = forking.serve(requests, [notes, lifeline])
    for folder in [folder for folder, finder in sys.path_importer_cache.items() if not finder]:
        del sys.path_importer_cache[folder]  # It may exist by now.
    hidden.hand_to_worker(forked.resign)
    effects.at_exit(_flush_files)
    try:
        worker.work(forked.sockets, forked.files, *forked.arguments)
    finally:
        hidden.stop_checking()


def _flush_files() -> None:
    """The exit closes no file that a library's object leads to, as those are never collected."""
    for each in gc.get_objects():  # The worker's own.
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


def _import(job_module: str, libraries: list[str], hidden: HiddenLibraries) -> str:
    """Returns why a fork would then differ from a fresh interpreter, or else nothing."""
    held, before, handlers = forking.holdings(), set(sys.modules), list(logging.root.handlers)
    importlib.import_module(job_module)
    if reason := hidden.fill(libraries):
        return reason
    if own := sorted(filter(files.is_own, sys.modules.keys() - before - {"__mp_main__"})):
        return f"a library imports your module {own[0]}"
    if logging.root.handlers != handlers:
        return "a library sets up logging as it is imported"
    if new := sorted(forking.holdings() - held | forking.threads_lost_in_a_fork()):
        return f"their libraries hold {new[0]} once they are imported"
    hidden.hide()
    return ""
