"""What is loaded, in which shape and in batches of what size."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import loads

CORES = 2
REMOTE_CALLS = 64
DEFAULT_DATA = Path("/usr/share/datasets/fashion-mnist")
INSTALL_HINT = "install the `benchmarks` extra: pip install '.[benchmarks]'"

_IMAGE = (loads.CROP, loads.CROP, 3)


class Unavailable(Exception):
    """A workload's data or a loader's package is missing. The message says how to get it."""


@dataclass(frozen=True)
class Workload:
    """An epoch of `size` pairs: an array of `shape` and `dtype`, and an int64.

    The pairs come from `load(index)` or, where there is no `load`, from the rows of `columns`.
    A size of None is padded to the longest in each batch. `way` is how tfmpload makes the batches.
    With an `image_shape`, a uint8 image follows each pair.
    """

    name: str
    batch_size: int
    shape: tuple[int | None, ...]
    dtype: type[np.generic]
    load: Callable[[int], loads.Sample] | None = None
    columns: tuple[np.ndarray, np.ndarray] | None = None
    size: int = 64_000
    way: str = "rows"
    image_shape: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> loads.Sample:
        assert self.load is not None
        return self.load(index)

    @property
    def batch_shape(self) -> tuple[int | None, ...]:
        return (self.batch_size, *self.shape)


def _large(data: Path) -> Workload:
    image = np.random.default_rng(0).random(_IMAGE, np.float32)
    return Workload("large", 64, _IMAGE, np.float32, partial(loads.large, image))


def _jpeg(data: Path) -> Workload:
    sklearn = find_spec("sklearn")
    if sklearn is None or sklearn.origin is None or find_spec("PIL") is None:
        raise Unavailable(f"it needs Pillow and scikit-learn's photos; {INSTALL_HINT}")
    folder = Path(sklearn.origin).parent / "datasets" / "images"
    photos = (str(folder / "china.jpg"), str(folder / "flower.jpg"))
    return Workload("jpeg", 32, _IMAGE, np.float32, partial(loads.jpeg, photos))


def _tiny(data: Path) -> Workload:
    images, _ = _fashion_mnist(data)
    return Workload("tiny", 32, (28, 28), np.float32, partial(loads.tiny, images), size=len(images))


def _tokens(data: Path) -> Workload:
    corpus = np.random.default_rng(0).integers(50_000, size=65_000, dtype=np.int32)
    return Workload("tokens", 32, (None,), np.int32, partial(loads.tokens, corpus), way="pad")


def _boxes(data: Path) -> Workload:
    random = np.random.default_rng(0)
    image, corners = random.integers(256, size=_IMAGE, dtype=np.uint8), random.random((65_000, 4))
    load: Any = partial(loads.boxes, image, corners.astype(np.float32))
    return Workload("boxes", 32, (None, 4), np.float32, load, way="pad", image_shape=_IMAGE)


def _tail(data: Path) -> Workload:
    return Workload("tail", 32, (loads.TOKENS,), np.int32, loads.tail)


def _python(data: Path) -> Workload:
    return Workload("python", 32, (loads.TOKENS,), np.int32, loads.python)


def _remote(data: Path) -> Workload:
    return Workload("remote", 32, (loads.FEATURES,), np.float32, loads.remote)


def _columns(data: Path) -> Workload:
    columns = _fashion_mnist(data)
    return Workload("columns", 32, (28, 28), np.uint8, columns=columns, size=len(columns[0]))


def _fashion_mnist(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(folder / "train-images-idx3-ubyte.gz", header=16)
    labels = _read_idx(folder / "train-labels-idx1-ubyte.gz", header=8)
    return images.reshape(-1, 28, 28), labels.astype(np.int64)


def _read_idx(path: Path, header: int) -> np.ndarray:
    if not path.is_file():
        raise Unavailable(
            f"{path} is missing; pass Fashion-MNIST's folder as --data DIR, "
            "or install Debian's dataset-fashion-mnist"
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header).copy()


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "large": _large,
    "jpeg": _jpeg,
    "tiny": _tiny,
    "tokens": _tokens,
    "boxes": _boxes,
    "python": _python,
    "tail": _tail,
    "remote": _remote,
    "columns": _columns,
}
