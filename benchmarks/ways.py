"""Print what each way of making a batch costs, against plain rows and against the release."""

import argparse
import dataclasses
import os
import sys

from benchmarks import runner
from benchmarks.isolation import pin_to_cores
from benchmarks.loaders import import_loader
from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS

_WAYS = {"tiny": ("rows", "shard", "string", "collate"), "large": ("rows", "collate", "ready")}
_LOADERS = ("tfmpload", "release")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ways", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_WAYS, default=list(_WAYS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.2, help="timed in each run")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pin_to_cores(CORES)
    loaders = {name: import_loader(name) for name in _LOADERS}
    for name in arguments.workloads:
        plain = WORKLOADS[name](DEFAULT_DATA)
        trials = {
            (way, each): runner.trial(
                each, loader, dataclasses.replace(plain, way=way), loader.best[name]
            )
            for way in _WAYS[name]
            for each, loader in loaders.items()
        }
        results = runner.interleave(list(trials.values()), arguments.runs, arguments.seconds)
        if any(result.error for result in results):
            return 1
        rows = dict(zip(trials, results, strict=True))
        print(f"\n{name:<10}{'samples/s':>10}  {'min - max':^19}  of rows  release  of the release")
        for way in _WAYS[name]:
            ours, release = (rows[way, each] for each in _LOADERS)
            spread = f"{min(ours.rates):>8,.0f} - {max(ours.rates):<8,.0f}"
            of_rows = ours.median / rows["rows", "tfmpload"].median
            against = f"{release.median:>9,.0f}{ours.median / release.median:>16.2f}"
            print(f"  {way:<8}{ours.median:>10,.0f}  {spread}{of_rows:>9.2f}{against}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
