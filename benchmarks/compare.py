"""Print samples a second, delivered as tf.data tensors, for tfmpload and its peers."""

import argparse
import math
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report, runner
from benchmarks.isolation import pin_to_cores
from benchmarks.loaders import MODULES, ON_REQUEST, import_loader
from benchmarks.workloads import CORES, DEFAULT_DATA, INSTALL_HINT, WORKLOADS, Unavailable


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks compare", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    add(
        "--loaders",
        nargs="+",
        choices=MODULES,
        default=[name for name in MODULES if name not in ON_REQUEST],
        metavar="NAME",
        help=f"any of {', '.join(MODULES)} (default: all but those on Ray)",
    )
    add("--runs", type=int, default=5, metavar="N", help="runs of each loader (default: 5)")
    add("--seconds", type=float, default=1.2, metavar="S", help="timed in each run (default: 1.2)")
    add("--data", type=Path, default=DEFAULT_DATA, metavar="DIR", help="Fashion-MNIST's folder")
    add("--json", type=Path, metavar="FILE", help="write every run's rate to this file")
    add("--chart", type=Path, metavar="FILE.png", help="draw the results into this file")
    add("--tune", action="store_true", help="try each peer's candidate settings")
    arguments = parser.parse_args()

    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.runs < 1 or not 0 < arguments.seconds < math.inf:
        parser.error("--runs and --seconds must be positive")
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    if arguments.chart and arguments.tune:
        parser.error("--chart draws a comparison, so it does not go with --tune")
    if arguments.chart and find_spec("matplotlib") is None:
        parser.error(f"--chart needs matplotlib; {INSTALL_HINT}")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for fork and CPU affinity")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    runs, seconds = arguments.runs, arguments.seconds
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Loading ends in host memory.
    cores = pin_to_cores(CORES)
    environment = report.environment(cores)
    print(", ".join(f"{key} {value}" for key, value in environment.items()))
    print(f"Medians of {runs} interleaved runs of {seconds:g} s", flush=True)

    loaders = {}
    for name in arguments.loaders:
        try:
            loaders[name] = import_loader(name)
        except Unavailable as reason:
            print(f"Skipping {name}: {reason}", flush=True)

    results = {}
    for name in arguments.workloads or WORKLOADS:
        try:
            workload = WORKLOADS[name](arguments.data)
        except Unavailable as reason:
            print(f"\nSkipping {name}: {reason}", flush=True)
            continue
        if arguments.tune:
            rows = runner.tune(workload, loaders, runs, seconds)
        else:
            rows = runner.compare(workload, loaders, cores, runs, seconds)
        if rows:
            results[name] = rows
            print(f"\n{report.table(name, rows)}", flush=True)

    if not results:
        print("Nothing was measured.", file=sys.stderr)
        return 1
    if arguments.json:
        setup = {"environment": environment, "runs": runs, "seconds": seconds}
        report.write_json(arguments.json, results, setup)
    if arguments.chart:
        report.write_chart(arguments.chart, results)
    return int(any(row.error for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
