"""Whole jobs as users write them, start-up included, beside tf.data and SPDL.

The jobs "photos" and "short" need Debian's mate-backgrounds.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.isolation import pin_to_cores, run_isolated
from benchmarks.jobs import photos, waiting
from benchmarks.timing import per_second

_LATER_EPOCHS = 3

Measure = Callable[[], Any]


def epoch_rates(make: Callable[..., Any], paths: list[str]) -> tuple[float, float]:
    """Samples a second in the first epoch, with the making of the pipeline, and in later ones."""
    times, dataset = [time.monotonic()], make(paths)
    for _ in range(1 + _LATER_EPOCHS):
        if sum(1 for _ in dataset) * photos.BATCH != len(paths):
            raise AssertionError("An epoch has another length than the folder.")
        times.append(time.monotonic())
    return len(paths) / (times[1] - times[0]), _LATER_EPOCHS * len(paths) / (times[-1] - times[1])


def script_seconds(loader: str, folder: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.jobs.short", loader, folder]
    variables = {**os.environ, "NO_ALBUMENTATIONS_UPDATE": "1"}
    return [float(subprocess.check_output(command, env=variables).split()[-1])]


def compare(columns: Sequence[str], measures: Mapping[str, Measure], options: Any) -> None:
    """Each runs in a process of its own, and they take turns."""
    names = [name for name in measures if options.only in name]
    runs: dict[str, list[Any]] = {name: [] for name in names}
    for run in range(options.runs):
        for name in names[run:] + names[:run]:
            runs[name].append(run_isolated(measures[name], 30))
    print(f"{columns[0]:<44}" + "".join(f"{column:>28}" for column in columns[1:]))
    for name, results in runs.items():
        print(
            f"  {name:<42}" + "".join(f"{_spread(each):>28}" for each in zip(*results, strict=True))
        )


def _spread(values: Sequence[float]) -> str:
    form = ",.0f" if max(values) > 50 else ".2f"
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def _fetching(make: Callable[..., Any], port: int, **settings: Any) -> tuple[str, Measure]:
    name = "tfmpload" if make is waiting.ours_fetching else "SPDL"
    words = ", ".join([name, *(f"{key}={value}" for key, value in settings.items())])
    return words, lambda: [per_second(make(port, **settings), waiting.BATCH, 2.5)]


def main() -> None:
    jobs = ["photos", "short", "sleep", "http", "workers"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks jobs", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows with it in their name")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    needs_photos = {"photos", "short"} & {*options.jobs}
    if needs_photos and not photos.BACKGROUNDS.exists():
        parser.error(f"{photos.BACKGROUNDS} is missing: install mate-backgrounds")
    print(report.environment(pin_to_cores(2)))
    with tempfile.TemporaryDirectory() as folder:
        paths = photos.write(Path(folder)) if needs_photos else []
        if "photos" in options.jobs:
            rates = {n: partial(epoch_rates, make, paths) for n, make in photos.PIPELINES.items()}
            compare(["photos a second", "first epoch", "later epochs"], rates, options)
        if "short" in options.jobs:
            names = ("tfmpload", "torch", "pydataset")
            scripts = {name: partial(script_seconds, name, folder) for name in names}
            compare(["a short script", "seconds"], scripts, options)
    if "sleep" in options.jobs:
        sleeping = {"tfmpload": partial(waiting.sleeping_rates, 10)}
        compare(["samples a second", "over 10 s", "in the last 2 s"], sleeping, options)
    if "http" in options.jobs:
        with waiting.server() as port:
            ours = partial(_fetching, waiting.ours_fetching, port)
            theirs = partial(_fetching, waiting.spdl_fetching, port)
            trials = [ours(workers=2, calls=64), ours(workers=2, calls=128)]
            trials += [
                theirs(calls=n, order=o) for n in (128, 256) for o in ("input", "completion")
            ]
            compare(["async requests", "a second"], dict(trials), options)
    if "workers" in options.jobs:
        costs = {f"{n} workers": partial(waiting.parents_cost, n, 3) for n in (2, 32, 64)}
        compare(["a load that sleeps", "seconds to start", "parent's ms a batch"], costs, options)


if __name__ == "__main__":
    main()
