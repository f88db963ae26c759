"""The loading code of the jobs. Workers import this module, so it imports no TensorFlow."""

import os
import time

import numpy as np

WIDTH, HEIGHT, SIZE, SMALLEST_CROP = 500, 375, 224, 260
WAIT_SECONDS = 0.02


def _box() -> tuple[int, int, int]:
    side = np.random.randint(SMALLEST_CROP, HEIGHT + 1)
    return np.random.randint(HEIGHT - side + 1), np.random.randint(WIDTH - side + 1), side


def decode(path: str) -> np.ndarray:
    import cv2

    return cv2.imread(path, cv2.IMREAD_COLOR_RGB)


def crop(image: np.ndarray) -> np.ndarray:
    import cv2

    top, left, side = _box()
    return cv2.resize(image[top : top + side, left : left + side], (SIZE, SIZE))


def with_opencv(path: str) -> np.ndarray:
    return crop(decode(path))


def with_pillow(path: str) -> np.ndarray:
    from PIL import Image

    top, left, side = _box()
    with Image.open(path) as image:
        box = left, top, left + side, top + side
        return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box))


def wait_and_sign(item: int) -> int:
    time.sleep(WAIT_SECONDS)
    return os.getpid()


async def connect() -> None:
    import aiohttp

    global _session
    _session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def fetch(port: int, item: int) -> np.ndarray:
    async with _session.get(f"http://127.0.0.1:{port}/{item}") as response:
        return np.frombuffer(await response.read(), np.uint8)
