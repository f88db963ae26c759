"""Kill, stop and continue workers at random, and compare the batches with `num_workers=0`."""

import argparse
import contextlib
import logging
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator

import numpy as np
import psutil

import tfmpload

_LONGEST_PAUSE_SECONDS = 0.08
_THREADS_WHEN_READY = 3
_MOST_GROWTH_MB = 30


def load(item: int) -> dict[str, object]:
    image = tfmpload.rng().integers(0, 256, (32, 32, 3), np.uint8)
    return {"image": image, "draws": [np.random.rand(), random.random()], "item": item}


def read(part: int) -> Iterator[int]:
    return (1000 * part + number for number in range(25 * part) if np.random.rand() < 0.9)


class Saboteur(threading.Thread):
    def __init__(self, loader: tfmpload.Loader, seed: int, kills: int) -> None:
        super().__init__(daemon=True)
        self.kills = self.stops = 0
        self._loader, self._random, self._wanted = loader, random.Random(seed), kills

    def run(self) -> None:
        killed = set()
        while self.kills < self._wanted:
            time.sleep(self._random.uniform(0, _LONGEST_PAUSE_SECONDS))
            pids = [each["pid"] for each in self._loader.stats()["workers"]]
            with contextlib.suppress(psutil.Error, IndexError):
                worker = psutil.Process(self._random.choice(sorted(set(pids) - killed)))
                # A loader gives up, rightly, if 20 workers in a row are killed while starting.
                is_starting = worker.num_threads() < _THREADS_WHEN_READY
                if is_starting and self._random.random() < 0.95:
                    continue
                if self._random.random() < 0.5:
                    worker.kill()
                    killed.add(worker.pid)
                    self.kills += 1
                else:
                    worker.send_signal(signal.SIGSTOP)
                    # Now and then for so long that its rows go to the others.
                    time.sleep(0.7 if self._random.random() < 0.03 else 0.02)
                    worker.send_signal(signal.SIGCONT)
                    self.stops += 1


def megabytes(loader: tfmpload.Loader) -> float:
    """The parent's memory, shared slots included, and that of the largest worker."""
    workers = [each["memory"] for each in loader.stats()["workers"]]
    return (psutil.Process().memory_info().rss + max(workers, default=0)) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="at least so many (default: 1000)")
    parser.add_argument("--batches", type=int, default=100_000, help="likewise (default: 100000)")
    parser.add_argument("--threads", type=int, default=1, help="threads_per_worker (default: 1)")
    parser.add_argument("--stream", action="store_true", help="read a Stream of uneven parts")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("tfmpload").setLevel(logging.ERROR)

    def make(**options: int) -> tfmpload.Loader:
        source = tfmpload.Stream(range(30), read, window=512) if arguments.stream else range(10_007)
        return tfmpload.Loader(
            source, load, batch_size=8, shuffle=True, seed=arguments.seed, **options
        )

    # With threads, only `rng()` is exact.
    compared = ["image", "item"] + ["draws"] * (arguments.threads == 1)
    expected, batches, memory = make(num_workers=0), 0, []
    with make(num_workers=3, threads_per_worker=arguments.threads) as loader:
        saboteur = Saboteur(loader, arguments.seed, arguments.kills)
        while batches < arguments.batches or saboteur.is_alive():
            found, wanted = loader.get_batch(), expected.get_batch()
            if any(found[key].tobytes() != wanted[key].tobytes() for key in compared):
                print(f"Batch {batches} differs, after {saboteur.kills} kills.")
                return 1
            if batches == 0:
                saboteur.start()
            if batches % 500 == 0:
                memory.append(megabytes(loader))
            batches += 1
        restarts = loader.stats()["restarts"]

    fifths = [float(np.median(part)) for part in np.array_split(memory, min(5, len(memory)))]
    print(f"{batches} batches, all as with num_workers=0.")
    print(f"{saboteur.kills} kills, {saboteur.stops} stops, {restarts} workers replaced.")
    print("Memory in each fifth of the run:", ", ".join(f"{each:.0f} MB" for each in fifths))
    return int(fifths[-1] - fifths[min(1, len(fifths) - 1)] > _MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
