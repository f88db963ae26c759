"""Train a small network on scikit-learn's handwritten digits, augmented in worker processes."""

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfmpload


def load(item):
    image, label = item
    return (image[..., None] / 16).astype(np.float32), label


def load_shifted(item):
    """Move the digit by up to a pixel each way: anew in each epoch, the same in each run."""
    image, label = item
    top, left = tfmpload.rng().integers(3, size=2)
    return load((np.pad(image, 1)[top : top + 8, left : left + 8], label))


def main():
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(digits.images, digits.target)

    train = tfmpload.make_dataset((x_train, y_train), load_shifted, batch_size=32, shuffle=True)
    test = tfmpload.make_dataset((x_test, y_test), load, batch_size=128)

    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Conv2D(64, 3, activation="relu"),
            keras.layers.GlobalMaxPooling2D(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(train, epochs=10, shuffle=False, verbose=2)  # The dataset does the shuffling.

    _, accuracy = model.evaluate(test, verbose=0)
    print(f"Test accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
