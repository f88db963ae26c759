"""Hard-example mining: the losses after each epoch decide which digits the next one trains on.

Kill it at any step, and run it again with the same DIR: it goes on to the same weights.
"""

import argparse
import tempfile

import keras
import numpy as np
from sklearn.datasets import load_digits

import tfmpload


def load(item):
    image, label = item
    noise = tfmpload.rng().normal(0, tfmpload.sample_info().params["noise"], image.shape)
    return (image + noise).astype(np.float32), label


class Miner(keras.callbacks.Callback):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels
        self.losses = np.ones(len(labels), np.float32)
        self.loader = tfmpload.Loader((images, labels), load, batch_size=32, sampler=self.order)
        self.loader.set_params({"noise": 0.2})

    def order(self, epoch):
        """Return all hard examples, and a random fifth of the others."""
        random = tfmpload.rng()
        is_chosen = (self.losses > 0.05) | (random.random(len(self.losses)) < 0.2)
        print(f"Epoch {epoch + 1} has {is_chosen.sum()} samples.")
        return random.permutation(np.flatnonzero(is_chosen))

    def on_epoch_end(self, epoch, logs=None):
        chances = self.model.predict_on_batch(self.images)
        self.losses = -np.log(chances[np.arange(len(chances)), self.labels] + 1e-9)
        self.loader.set_params({"noise": 0.2 / (epoch + 2)})

    # With these two, a checkpoint holds the losses.

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def train(folder):
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    images, is_test = np.float32(images / 16), np.arange(len(labels)) % 5 == 0
    miner = Miner(images[~is_test], labels[~is_test])
    data = tfmpload.for_keras(miner.loader)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((64,)), dense(64, "relu"), dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    checkpoints = tfmpload.CheckpointCallback(folder, data, every_steps=20)
    model.fit(data, epochs=8, verbose=2, callbacks=[miner, checkpoints])
    print(f"Test accuracy: {model.evaluate(images[is_test], labels[is_test], verbose=0)[1]:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", metavar="DIR", help="default: a temporary one")
    with tempfile.TemporaryDirectory() as scratch:
        train(parser.parse_args().folder or scratch)
