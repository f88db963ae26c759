"""Streams beside torch's DataLoader, Grain, Hugging Face, Zephon and from_generator.

The job "tokens" needs Debian's dict-gcide, and downloads GPT-2's tokenizer.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import tfmpload
from benchmarks import report
from benchmarks.isolation import pin_to_cores, run_isolated
from benchmarks.runner import BARE_LOOPS, Result, Trial, fastest, interleave
from benchmarks.streams import corpus, peers
from benchmarks.timing import per_second

CORES = 2
_BATCHES_BEFORE_RESUME = 1200

Make = Callable[..., peers.Pipeline]

_TOKENS: list[tuple[str, Make, dict[str, Any]]] = [
    ("tfmpload", peers.ours, {"workers": CORES}),
    ("tfmpload_dataset", peers.ours, {"workers": CORES, "as_dataset": True}),
    ("torch", peers.torch_loader, {"workers": CORES}),
    ("grain", peers.grain_loader, {"workers": CORES, "cycle": 1}),
    ("hugging_face", peers.hugging_face, {"workers": CORES}),
    ("zephon", peers.zephon_loader, {"runner": "process", "workers": CORES}),
    ("zephon", peers.zephon_loader, {"runner": "threads", "workers": CORES}),
]
_SMALL: list[tuple[str, Make, dict[str, Any]]] = [
    ("tfmpload", peers.ours, {"workers": CORES}),
    ("torch", peers.torch_loader, {"workers": CORES}),
    ("grain", peers.grain_loader, {"workers": CORES, "cycle": 1}),
    ("hugging_face", peers.hugging_face, {"workers": 0}),
    ("zephon", peers.zephon_loader, {"runner": "inline", "workers": 1}),
]


def _bare_loop(files: list[str], tokenize: peers.Tokenize, size: int, seconds: float) -> float:
    return per_second(peers.by_hand(files, tokenize), size, seconds)


def trials(
    loaders: list[Any], files: list[str], tokenize: peers.Tokenize, size: int
) -> list[Trial]:
    def measure(make: Make, settings: dict[str, Any], seconds: float) -> float:
        return per_second(make(files, tokenize, **settings).batches(), size, seconds)

    def bare_loops(seconds: float) -> float:
        loop = partial(_bare_loop, tokenize=tokenize, size=size, seconds=seconds)
        with ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool:
            return sum(pool.map(loop, [files[core::CORES] for core in range(CORES)]))

    own = [
        (Result(name, settings, make is not peers.ours), partial(measure, make, settings))
        for name, make, settings in loaders
    ]
    return [*own, (Result(BARE_LOOPS), bare_loops)]


def generator_trials() -> list[Trial]:
    def generate() -> Iterator[Any]:
        return map(corpus.busy, itertools.count())

    def theirs(seconds: float) -> float:
        spec = tf.TensorSpec([64], tf.float32)
        dataset = tf.data.Dataset.from_generator(generate, output_signature=spec)
        return per_second(dataset.batch(32).prefetch(2), 32, seconds)

    def ours(seconds: float) -> float:
        dataset = tfmpload.make_dataset(lambda: itertools.count(), corpus.busy, batch_size=32)
        return per_second(dataset, 32, seconds)

    return [(Result("tfmpload"), ours), (Result("from_generator", is_peer=True), theirs)]


def print_resumes(files: list[str], folder: Path, runs: int) -> None:
    """From a saved state, through a new pipeline and its workers, to the first batch."""

    def save(make: Make, settings: dict[str, Any]) -> float:
        pipeline = make(files, None, **settings)
        batches = pipeline.batches()
        for _ in range(_BATCHES_BEFORE_RESUME):
            next(batches)
        return (folder / "state").write_text(json.dumps(pipeline.save()))

    def resume(make: Make, settings: dict[str, Any]) -> float:
        began, pipeline = time.monotonic(), make(files, None, **settings)
        pipeline.restore(json.loads((folder / "state").read_text()))
        next(pipeline.batches())
        return time.monotonic() - began

    for name, make, settings in _SMALL:
        if make is not peers.torch_loader:  # It has no state.
            nbytes = run_isolated(partial(save, make, settings), 120)
            times = [run_isolated(partial(resume, make, settings), 120) for _ in range(runs)]
            print(f"  {name:<16}resumes in {statistics.median(times):.2f} s from {nbytes:,} bytes")


def main() -> None:
    jobs = ["tokens", "generator", "small", "resume"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks streams", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--loaders", nargs="+", help="by default, all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    if "tokens" in options.jobs and not corpus.DICTIONARY.exists():
        parser.error(f"{corpus.DICTIONARY} is missing: install dict-gcide")
    print(report.environment(pin_to_cores(CORES)))
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1")

    def compare(title: str, given: list[Trial]) -> None:
        chosen = [each for each in given if each[0].name in (options.loaders or [each[0].name])]
        print(report.table(title, fastest(interleave(chosen, options.runs, options.seconds))))

    with tempfile.TemporaryDirectory() as folder:
        if "tokens" in options.jobs:
            tokenize = partial(corpus.tokenize, corpus.tokenizer_file())
            files = corpus.write_texts(Path(folder, "texts"))
            compare("tokens", trials(_TOKENS, files, tokenize, corpus.ROWS * corpus.LENGTH))
        if "generator" in options.jobs:
            compare("generator", generator_trials())
        files = corpus.write_small_items(Path(folder, "small"))
        if "small" in options.jobs:
            compare("small", trials(_SMALL, files, None, corpus.SMALL_BATCH))
        if "resume" in options.jobs:
            print_resumes(files, Path(folder), options.runs)


if __name__ == "__main__":
    main()
