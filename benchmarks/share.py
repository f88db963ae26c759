"""Print the share of the cores' time that each loader spends inside `load`.

Where `load` is nearly all the work, rates differ by less than a virtual core's speed varies. This
share doesn't depend on that speed. It is blind to a loader under which `load` itself runs slower.
"""

import argparse
import dataclasses
import os
import sys
import time
from functools import partial

import numpy as np

from benchmarks import loads
from benchmarks.isolation import pin_to_cores
from benchmarks.loaders import MODULES, ON_REQUEST, import_loader
from benchmarks.loaders.base import Loader, Settings
from benchmarks.runner import Result, Trial, fastest, interleave
from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS, Workload

_WORKLOADS = ("jpeg", "python")
_WARM_UP_SECONDS = 3


def _share(loader: Loader, workload: Workload, settings: Settings, seconds: float) -> float:
    times, spent = [], []
    with loader.opened(workload, settings) as dataset:
        for _, costs in dataset:
            times.append(time.monotonic())
            spent.append(np.sum(costs) / 1e9)
            if times[-1] > times[0] + _WARM_UP_SECONDS + seconds:
                break
    warm = np.array(times) > times[0] + _WARM_UP_SECONDS
    return float(np.polyfit(np.array(times)[warm] - times[0], np.cumsum(spent)[warm], 1)[0]) / CORES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks share", description=__doc__)
    usual = [name for name in MODULES if name not in ON_REQUEST]
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    parser.add_argument("--loaders", nargs="+", choices=MODULES, default=usual)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="timed in each run")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pin_to_cores(CORES)
    loaders = {name: import_loader(name) for name in arguments.loaders}
    has_failed = False
    for name in arguments.workloads:
        plain = WORKLOADS[name](DEFAULT_DATA)
        workload = dataclasses.replace(plain, load=partial(loads.with_cost, plain.load))
        trials: list[Trial] = [
            (Result(each), partial(_share, loader, workload, settings))
            for each, loader in loaders.items()
            for settings in loader.finalists(name)
        ]
        print(f"\n{name}")
        for row in fastest(interleave(trials, arguments.runs, arguments.seconds)):
            has_failed |= row.error is not None
            if row.rates:
                spread = f"{min(row.rates):.1%} - {max(row.rates):.1%}"
                print(f"  {row.name:16}{row.median:7.1%}  ({spread})", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
