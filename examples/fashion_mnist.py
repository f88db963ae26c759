"""Train the 256-128-100 MLP on Fashion-MNIST, fed by worker processes."""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np

import tfmpload

EPOCHS = 4


def read_split(folder, split):
    """Return the columns (images, labels) of the split "train" or "t10k"."""

    def read(name, header_bytes):
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def load(item):
    image, label = item
    return image.astype(np.float32) / 127.5 - 1, label


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        metavar="DIR",
        help="folder with the four *-ubyte.gz files (default: %(default)s)",
    )
    folder = parser.parse_args().data
    try:
        train_columns, test_columns = read_split(folder, "train"), read_split(folder, "t10k")
    except FileNotFoundError as error:
        parser.error(
            f"{error.filename} is missing. Install Debian's package dataset-fashion-mnist, "
            "or pass --data DIR, a folder with Fashion-MNIST's four *-ubyte.gz files."
        )

    keras.utils.set_random_seed(0)
    train = tfmpload.make_dataset(train_columns, load, batch_size=128, shuffle=True, seed=0)
    test = tfmpload.make_dataset(test_columns, load, batch_size=512)

    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Flatten(),
            *(keras.layers.Dense(units, activation="relu") for units in (256, 128, 100)),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.002, decay_steps=EPOCHS * len(train))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(train, epochs=EPOCHS, shuffle=False, verbose=2)  # The dataset does the shuffling.

    _, accuracy = model.evaluate(test, verbose=0)
    print(f"Test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
