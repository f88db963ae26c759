"""A short training script: `python -m benchmarks.jobs.short LOADER FOLDER`.

It trains for two epochs on 512 photos with albumentations, and validates on 128. It prints the
seconds from its first line to the end of `fit`.
"""

# ruff: noqa: E402  The clock starts before the imports.
import time

BEGAN = time.monotonic()

import functools
import sys
from pathlib import Path
from typing import Any

import albumentations
import cv2
import keras
import numpy as np

BATCH, SIZE, WORKERS = 32, 128, 2

TRAINING = albumentations.Compose(
    [
        albumentations.RandomResizedCrop((SIZE, SIZE)),
        albumentations.HorizontalFlip(),
        albumentations.ColorJitter(),
    ]
)
VALIDATION = albumentations.Compose([albumentations.Resize(SIZE, SIZE)])


def load(transform: Any, path: str) -> tuple[np.ndarray, int]:
    return transform(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], len(path) % 2


def with_tfmpload(paths: list[str], transform: Any) -> Any:
    import tfmpload

    own = functools.partial(load, transform)
    return tfmpload.make_dataset(paths, own, batch_size=BATCH, shuffle=transform is TRAINING)


class Photos:
    def __init__(self, paths: list[str], transform: Any) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return load(self.transform, self.paths[index])


def with_torch(paths: list[str], transform: Any) -> Any:
    from torch.utils.data import DataLoader

    options = {"num_workers": WORKERS, "persistent_workers": True, "shuffle": transform is TRAINING}
    return DataLoader(Photos(paths, transform), BATCH, **options)


def with_pydataset(paths: list[str], transform: Any) -> Any:
    class Batches(keras.utils.PyDataset):
        num_batches = len(paths) // BATCH

        def __getitem__(self, step: int) -> tuple[np.ndarray, ...]:
            samples = [load(transform, path) for path in paths[step * BATCH :][:BATCH]]
            return tuple(map(np.stack, zip(*samples, strict=True)))

    return Batches(workers=WORKERS)


LOADERS = {"tfmpload": with_tfmpload, "torch": with_torch, "pydataset": with_pydataset}


def main(loader: str, folder: str) -> None:
    paths, make = sorted(map(str, Path(folder).rglob("*.jpg"))), LOADERS[loader]
    training, validation = make(paths[:512], TRAINING), make(paths[512:640], VALIDATION)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 3)),
            layers.Conv2D(8, 4, strides=4, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(training, validation_data=validation, epochs=2, verbose=0)
    print(time.monotonic() - BEGAN)


if __name__ == "__main__":
    main(*sys.argv[1:])
