"""The `load` functions that every loader calls. This module imports neither TensorFlow nor torch.

In place of a label, each returns the time at which it finished. That shows `timing` how fast
samples are made, however many of them wait in a buffer.
"""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

Sample = tuple[np.ndarray, int]

CROP = 224
TOKENS = 128
FEATURES = 256
REMOTE_SECONDS = 0.020

_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"] * 1200


def large(image: np.ndarray, index: int) -> Sample:
    """Return a ready image, so that moving it is the only cost."""
    return image, time.monotonic_ns()


def jpeg(photos: Sequence[str], index: int) -> Sample:
    """Decode a photo, crop it at random and scale it to float32."""
    from PIL import Image  # Only this workload needs Pillow.

    with Image.open(photos[index % len(photos)]) as photo:
        left = np.random.randint(photo.width - CROP + 1)
        top = np.random.randint(photo.height - CROP + 1)
        crop = photo.crop((left, top, left + CROP, top + CROP))
    return np.divide(np.asarray(crop), 255, dtype=np.float32), time.monotonic_ns()


def tiny(images: np.ndarray, index: int) -> Sample:
    """Flip a small image at random and scale it to float32."""
    image = images[index]
    if np.random.random() < 0.5:
        image = image[:, ::-1]
    return np.divide(image, 255, dtype=np.float32), time.monotonic_ns()


def tokens(corpus: np.ndarray, index: int) -> Sample:
    """Cut 20 to 220 tokens out of a corpus."""
    return corpus[index : index + 20 + index * 7919 % 201], time.monotonic_ns()


def boxes(image: np.ndarray, corners: np.ndarray, index: int) -> tuple[np.ndarray, int, np.ndarray]:
    """Return 1 to 40 boxes, and a ready image."""
    return corners[index : index + 1 + index * 7919 % 40], time.monotonic_ns(), image


def tail(index: int) -> Sample:
    """Hash a tenth as many words as `python`, and for one sample in a hundred 50 times that."""
    return python(index, len(_WORDS) // 10 * (1 if index % 100 else 50))


def python(index: int, words: int = len(_WORDS)) -> Sample:
    """Hash words into token ids: about 3 ms of work that holds the GIL."""
    tokens = []
    for word in itertools.islice(itertools.cycle(_WORDS), words):
        token = int(index)
        for character in word:
            token = (token * 31 + ord(character)) % 50_021
        tokens.append(token)
    return np.array(tokens[-TOKENS:], np.int32), time.monotonic_ns()


def remote(index: int) -> Sample:
    """Wait as for a reply from an object store."""
    time.sleep(REMOTE_SECONDS)
    return np.full(FEATURES, index, np.float32), time.monotonic_ns()


def with_name(load: Callable[[int], Sample], index: int) -> tuple[np.ndarray, int, str]:
    """Return the sample with a file name."""
    return *load(index), f"images/{index}.png"


def whole_batch(load: Callable[[int], Sample], size: int, step: int) -> tuple[np.ndarray, ...]:
    """Return a ready batch, as a `PyDataset` does."""
    values, stamps = zip(*map(load, range(step * size, (step + 1) * size)), strict=True)
    return np.stack(values), np.array(stamps)


def with_cost(load: Callable[[int], Sample], index: int) -> Sample:
    """Return the sample with the CPU time that it took, in place of the time of day."""
    start = time.thread_time_ns()
    value, _ = load(index)
    return value, time.thread_time_ns() - start
