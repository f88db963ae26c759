"""Train a segmentation network: decode once into an HDF5 file, then flip anew in each epoch.

The first run draws its own photos and masks. A second run reuses them, and the HDF5 file.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageDraw

import tfmpload

PHOTOS = 160
SIZE = (32, 32)


def draw_photos(folder):
    """Red discs among green squares, on noise. The mask marks the disc."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(PHOTOS):
        photo = Image.fromarray(rng.integers(128, size=(128, 128, 3), dtype=np.uint8))
        mask = Image.new("L", photo.size)
        square, disc = ([x, y, x + 48, y + 48] for x, y in rng.integers(80, size=(2, 2)).tolist())
        ImageDraw.Draw(photo).rectangle(square, fill=(40, 200, 40))
        ImageDraw.Draw(photo).ellipse(disc, fill=(200, 40, 40))
        ImageDraw.Draw(mask).ellipse(disc, fill=1)
        mask.save(folder / f"{number:03}.png")
        photo.save(folder / f"{number:03}.jpg")


def decode(path):
    """The costly part, which is the same in each epoch."""
    with Image.open(path) as photo, Image.open(path.with_suffix(".png")) as mask:
        return np.array(photo.resize(SIZE)), np.array(mask.resize(SIZE, Image.Resampling.NEAREST))


def augment(pair):
    return tfmpload.random_flip(*pair)  # One draw for both, so the mask stays on its disc.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/segmentation"))
    folder = parser.parse_args().folder
    if len(list(folder.glob("*.jpg"))) < PHOTOS:
        draw_photos(folder)

    keras.utils.set_random_seed(0)
    paths = sorted(folder.glob("*.jpg"))
    train_pairs = tfmpload.preload(paths[32:], decode, path=folder / "train.h5")
    train = tfmpload.make_dataset(train_pairs, augment, batch_size=16, shuffle=True)
    test = tfmpload.make_dataset(paths[:32], decode, batch_size=32)

    model = keras.Sequential(
        [
            keras.Input((*SIZE, 3)),
            keras.layers.Rescaling(1 / 127.5, offset=-1),
            keras.layers.Conv2D(8, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(2, 1, activation="softmax"),
        ]
    )
    overlap = keras.metrics.IoU(2, target_class_ids=[1], sparse_y_pred=False)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=[overlap])
    model.fit(train, epochs=12, shuffle=False, verbose=2)

    _, iou = model.evaluate(test, verbose=0)
    print(f"Test IoU: {iou:.4f}")


if __name__ == "__main__":
    main()
