"""Runs one suite of benchmarks. `python -m benchmarks SUITE --help` shows its options."""

import argparse
import runpy
import sys

SUITES = {
    "compare": "each loader alone, on small and large samples",
    "jobs": "whole jobs, start-up included",
    "streams": "streams, tokenised and packed",
    "fit": "each loader under fit, on Keras's current backend",
    "start": "the time and memory that workers take to start",
    "scaling": "the model's wait, memory, and large sources",
    "checkpoint": "how long a save holds up training",
    "ways": "what a shard, a string or a collate costs",
    "sizes": "large samples at other batch sizes",
    "share": "the share of the cores that is spent in load",
    "check": "check against an epoch, and its memory",
    "pool": "Pool against multiprocessing",
    "ray_cost": "the CPU time of a batch from another node",
    "soak": "exact batches under 1,000 kills",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<12}{text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=SUITES, metavar="SUITE")
    suite = parser.parse_args(sys.argv[1:2]).suite
    del sys.argv[1]
    # As a script, a suite sends its functions to workers by value, without its own imports.
    runpy.run_module(f"benchmarks.{suite}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
