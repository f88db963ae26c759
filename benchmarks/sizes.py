"""Print samples a second on `large` at other batch sizes, from 0.6 MB to 77 MB a batch."""

import argparse
import dataclasses
import os
import sys

from benchmarks import report, runner
from benchmarks.isolation import pin_to_cores
from benchmarks.loaders import import_loader
from benchmarks.workloads import CORES, DEFAULT_DATA, WORKLOADS

_SERIAL = {"calls": 0, "prefetch": 0}  # A contender only where batches are small.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks sizes", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 4, 16, 128], metavar="SIZE")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.2, help="timed in each run")
    arguments = parser.parse_args()
    if min(*arguments.sizes, arguments.runs, arguments.seconds) <= 0:
        parser.error("the sizes, --runs and --seconds must be positive")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pin_to_cores(CORES)
    ours, peer = import_loader("tfmpload"), import_loader("numpy_function")
    settings = [_SERIAL, *peer.finalists("large")]
    has_failed = False
    for size in arguments.sizes:
        workload = dataclasses.replace(WORKLOADS["large"](DEFAULT_DATA), batch_size=size)
        trials = [
            runner.trial("tfmpload", ours, workload, ours.best["large"]),
            *(runner.trial("numpy_function", peer, workload, each) for each in settings),
        ]
        rows = runner.fastest(runner.interleave(trials, arguments.runs, arguments.seconds))
        has_failed |= any(row.error for row in rows)
        print(f"\n{report.table(f'batches of {size}', rows)}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
