"""Compute a slow metric in worker processes, while the model trains its next epoch.

The metric is the 95% interval of each digit's F1 score, from resampling the test set.
"""

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfmpload


def f1_interval(item):
    """Runs in a worker. It uses only NumPy, so the workers never import Keras."""
    is_digit, is_predicted = item
    resamples = tfmpload.rng().integers(len(is_digit), size=(2000, len(is_digit)))
    true, predicted = is_digit[resamples], is_predicted[resamples]
    f1 = 2 * (true & predicted).sum(1) / np.maximum(true.sum(1) + predicted.sum(1), 1)
    return np.percentile(f1, [2.5, 50, 97.5])


class WorstDigit(keras.callbacks.Callback):
    """Hands each epoch's predictions to the pool, and collects the scores an epoch later."""

    def __init__(self, pool, images, labels):
        super().__init__()
        self.pool, self.images, self.labels = pool, images, labels
        self.pending = None

    def on_epoch_end(self, epoch, logs=None):
        self.report()  # First, because a new map cancels the one before.
        predicted = self.model.predict_on_batch(self.images).argmax(1)
        items = [(self.labels == digit, predicted == digit) for digit in range(10)]
        self.pending = epoch + 1, self.pool.map(items)

    def on_train_end(self, logs=None):
        self.report()

    def report(self):
        if self.pending is not None:
            epoch, results = self.pending
            intervals = np.array(list(results))
            digit = intervals[:, 1].argmin()
            low, f1, high = intervals[digit]
            print(f"Epoch {epoch}: worst digit {digit}, F1 {f1:.3f} ({low:.3f} to {high:.3f})")


def main():
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = (digits.data / 16).astype(np.float32)
    x_train, x_test, y_train, y_test = train_test_split(images, digits.target)
    train = tfmpload.make_dataset((x_train, y_train), batch_size=32, shuffle=True)

    hidden, output = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((64,)), hidden, output])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")

    # With room for all ten items, a whole map runs before its first result is asked for.
    with tfmpload.Pool(f1_interval, capacity=10) as pool:
        callback = WorstDigit(pool, x_test, y_test)
        model.fit(train, epochs=6, shuffle=False, verbose=0, callbacks=[callback])


if __name__ == "__main__":
    main()
