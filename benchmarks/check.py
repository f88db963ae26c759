"""`tfmpload.check` against an epoch of the same loader, each with the start of its workers.

Run it as `python -m benchmarks check`.
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_sample_images

import tfmpload


def write_photos(folder: Path, count: int) -> list[str]:
    photos, paths = load_sample_images().images, [str(folder / f"{n}.jpg") for n in range(count)]
    for number, path in enumerate(paths):
        left, top = divmod(number // 2, 50)
        Image.fromarray(photos[number % 2][top:, left:][:375, :500]).save(path, quality=90)
    return paths


def photo(path: str) -> tuple[np.ndarray, int]:
    return tfmpload.random_flip(np.asarray(Image.open(path).resize((224, 224)))), len(path)


def float_photo(path: str) -> tuple[np.ndarray, int]:
    image, label = photo(path)
    return image / np.float32(255), label


def tiny(index: int) -> tuple[np.ndarray, int]:
    return np.full(16, index, np.float32), index % 10


def epoch(loader: tfmpload.Loader) -> None:
    for _ in loader:
        pass


def timed(
    run: Callable[[Any], object], source: Any, load: Any, workers: int
) -> tuple[float, float]:
    """Wall and CPU seconds. The latter count the workers, once those have ended."""
    began, cpu = time.perf_counter(), sum(psutil.Process().cpu_times()[:4])
    loader = tfmpload.Loader(source, load, batch_size=32, shuffle=True, num_workers=workers)
    run(loader)
    loader.close()
    return time.perf_counter() - began, sum(psutil.Process().cpu_times()[:4]) - cpu


def peak_bytes(samples: int, workers: int) -> int:
    loader = tfmpload.Loader(range(samples), tiny, batch_size=256, num_workers=workers)
    tracemalloc.start()
    tfmpload.check(loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks check", description=__doc__)
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    workers, many = options.workers, 50 * options.photos
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(Path(folder), options.photos)
        for source, load in ((paths, photo), (paths, float_photo), (range(many), tiny)):
            times = [
                [timed(run, source, load, workers) for run in (epoch, tfmpload.check)]
                for _ in range(options.repeats)
            ]
            for column, name in enumerate(("wall", "CPU")):
                ratios = [checked[column] / plain[column] for plain, checked in times]
                seconds = statistics.median(plain[column] for plain, _ in times)
                print(
                    f"{load.__name__:<12} {name:<5} epoch {seconds:5.2f} s, check "
                    f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} - {max(ratios):.2f})"
                )
    growth = peak_bytes(4 * many, workers) - peak_bytes(many, workers)
    print(f"peak memory of the caller: {growth / (3 * many):.0f} bytes more for each sample")


if __name__ == "__main__":
    main()
