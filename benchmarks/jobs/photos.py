"""A folder of photos: a random crop of each, resized to 224x224 uint8, in shuffled batches."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from spdl.pipeline import PipelineBuilder

import tfmpload
from benchmarks.jobs import loads
from benchmarks.jobs.loads import HEIGHT, SIZE, SMALLEST_CROP, WIDTH

BACKGROUNDS = Path("/usr/share/backgrounds/mate/nature")  # From Debian's mate-backgrounds.
COUNT, BATCH = 2048, 32


def write(folder: Path) -> list[str]:
    (folder / "class").mkdir(parents=True)
    originals = [Image.open(path).reduce(2) for path in sorted(BACKGROUNDS.glob("*.jpg"))]
    paths, random = (
        [str(folder / "class" / f"{n}.jpg") for n in range(COUNT)],
        np.random.default_rng(0),
    )
    for number, path in enumerate(paths):
        image = originals[number % len(originals)]
        left, top = random.integers(image.width - WIDTH), random.integers(image.height - HEIGHT)
        image.crop((left, top, left + WIDTH, top + HEIGHT)).save(path, quality=90)
    return paths


def _ours(source: Any, load: Any) -> Any:
    return tfmpload.make_dataset(source, load, batch_size=BATCH, shuffle=True)


def _window() -> tf.Tensor:
    side = tf.random.uniform([], SMALLEST_CROP, HEIGHT + 1, tf.int32)
    corner = [tf.random.uniform([], 0, size - side + 1, tf.int32) for size in (HEIGHT, WIDTH)]
    return tf.stack([*corner, side, side])


def _resized(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.image.resize(image, (SIZE, SIZE)), tf.uint8)


def _mapped(dataset: Any, function: Callable[..., Any]) -> Any:
    return dataset.map(function, tf.data.AUTOTUNE, deterministic=False)


def tf_data(paths: list[str]) -> Any:
    def load(path: tf.Tensor) -> tf.Tensor:
        return _resized(tf.io.decode_and_crop_jpeg(tf.io.read_file(path), _window(), channels=3))

    dataset = tf.data.Dataset.from_tensor_slices(paths).shuffle(COUNT)
    return _mapped(dataset, load).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def tf_data_cache(paths: list[str]) -> Any:
    def crop(image: tf.Tensor) -> tf.Tensor:
        top, left, side, _ = tf.unstack(_window())
        return _resized(image[top : top + side, left : left + side])

    files = tf.data.Dataset.from_tensor_slices(paths)
    images = _mapped(files, lambda path: tf.io.decode_jpeg(tf.io.read_file(path), channels=3))
    return _mapped(images.cache().shuffle(COUNT), crop).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def from_directory(paths: list[str]) -> Any:
    """It doesn't crop."""
    folder, size = Path(paths[0]).parents[1], (SIZE, SIZE)
    return keras.utils.image_dataset_from_directory(folder, batch_size=BATCH, image_size=size)


class Spdl:
    """OpenCV on two threads, and no crossing into TensorFlow."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __iter__(self) -> Iterator[np.ndarray]:
        import cv2

        cv2.setNumThreads(1)
        batches = np.random.permutation(self._paths).reshape(-1, BATCH).tolist()
        builder = PipelineBuilder().add_source(batches).pipe(_batch_of, concurrency=2).add_sink(4)
        with (pipeline := builder.build(num_threads=2)).auto_stop():
            yield from pipeline


def _batch_of(paths: list[str]) -> np.ndarray:
    return np.stack([loads.with_opencv(path) for path in paths])


PIPELINES: dict[str, Callable[[list[str]], Iterable[Any]]] = {
    "tfmpload, Cached": lambda paths: _ours(tfmpload.Cached(paths, loads.decode), loads.crop),
    "tfmpload, OpenCV": lambda paths: _ours(paths, loads.with_opencv),
    "tfmpload, Pillow": lambda paths: _ours(paths, loads.with_pillow),
    "tf.data": tf_data,
    "tf.data, cache()": tf_data_cache,
    "from_directory": from_directory,
    "SPDL, OpenCV": Spdl,
}
