"""Print what each way of making a batch costs, against plain rows."""

import argparse
import dataclasses
import os
import sys

from benchmarks import runner
from benchmarks.isolation import pin_to_cores
from benchmarks.loaders import import_loader
from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS

_WAYS = {"tiny": ("rows", "shard", "string", "collate"), "large": ("rows", "collate", "ready")}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks ways", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_WAYS, default=list(_WAYS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.2, help="timed in each run")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pin_to_cores(CORES)
    loader = import_loader("tfmpload")
    for name in arguments.workloads:
        plain = WORKLOADS[name](DEFAULT_DATA)
        trials = [
            runner.trial(way, loader, dataclasses.replace(plain, way=way), loader.best[name])
            for way in _WAYS[name]
        ]
        results = runner.interleave(trials, arguments.runs, arguments.seconds)
        if any(result.error for result in results):
            return 1
        print(f"\n{name:<10}{'samples/s':>10}  {'min - max':^19}  of rows")
        for row in results:
            spread = f"{min(row.rates):>8,.0f} - {max(row.rates):<8,.0f}"
            of_rows = row.median / results[0].median
            print(f"  {row.name:<8}{row.median:>10,.0f}  {spread}{of_rows:>9.2f}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
