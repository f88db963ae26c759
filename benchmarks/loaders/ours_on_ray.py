"""tfmpload with `backend="ray"`, on the local cluster that it starts."""

import os
from dataclasses import replace

import ray  # noqa: F401  Imported once, and missed early.

from benchmarks.loaders import ours
from benchmarks.workloads import CORES

os.environ.pop("RAY_ADDRESS", None)  # The figures are for this machine's cores.

_SETTINGS = {"num_workers": CORES, "backend": "ray"}

LOADER = replace(ours.LOADER, best={"large": _SETTINGS, "jpeg": _SETTINGS})
