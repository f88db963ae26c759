"""One script for one device, for several, and for several processes. Kill it, and it resumes.

python examples/any_devices.py run
KERAS_BACKEND=jax python examples/any_devices.py run
KERAS_BACKEND=torch torchrun --nproc-per-node 2 examples/any_devices.py run

docs/distributed.md shows how to start several processes of JAX.
"""

import argparse
import os

import keras
import numpy as np
from sklearn.datasets import load_digits

import tfmpload


def load(item):
    image, label = item
    return (image / 16).astype(np.float32), label


def load_noisy(item):
    image, label = load(item)
    return image + tfmpload.rng().normal(0, 0.1, image.shape).astype(np.float32), label


def set_up_keras():
    """All that differs from a script for one device. On torch, Keras needs no distribution."""
    if {"WORLD_SIZE", "KERAS_DISTRIBUTION_NUM_PROCESSES"} & os.environ.keys():
        keras.distribution.initialize()
    if keras.backend.backend() == "jax":
        keras.distribution.set_distribution(keras.distribution.DataParallel())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="for the checkpoints; the same in every process")
    folder = parser.parse_args().folder

    set_up_keras()
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    training = images[:1401], labels[:1401]  # Neither part divides among the devices.
    train = tfmpload.for_keras(training, load_noisy, batch_size=32, shuffle=True)
    test = tfmpload.for_keras((images[1401:], labels[1401:]), load, batch_size=64)

    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(train, epochs=5, callbacks=[tfmpload.CheckpointCallback(folder, train)], verbose=2)

    _, accuracy = model.evaluate(test, verbose=0)
    predictions = model.predict(test, verbose=0)  # Every process gets all of them, in order.
    right = np.sum(predictions.argmax(1) == labels[1401:])
    print(f"Test accuracy: {accuracy:.4f}, or {right} of {len(predictions)}")


if __name__ == "__main__":
    main()
