"""Small models and callbacks for the tests of `fit`."""

import weakref

import keras
import numpy as np

import tfmpload
from tfmpload import CheckpointCallback


class Stateless(keras.callbacks.Callback):
    """A checkpoint saves none of its attributes."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


SEEN = weakref.WeakKeyDictionary()  # As an attribute, the list would be saved and restored.


class Recorder(keras.Model):
    """Keeps the items of each step. Its one weight depends on all of them, in order."""

    def __init__(self):
        super().__init__()
        self.mix = self.add_weight(shape=(), initializer="zeros", name="mix")
        self.built = True
        self.compile("sgd", run_eagerly=True)

    @property
    def seen(self):
        return SEEN.setdefault(self, [])

    def train_step(self, batch):
        self.seen.extend(batch.numpy().tolist())
        self.mix.assign((self.mix * 3 + float(batch[0])) % 1009)
        return {"mix": self.mix + 0}


class Crash(Exception):
    pass


class At(Stateless):
    """Acts before the given step of this `fit`, counted from 0; by default, it raises."""

    def __init__(self, step, action=None):
        super().__init__()
        self.left, self.action = step, action

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left == -1:
            if self.action is None:
                raise Crash
            self.action()


def data(**options):
    features = np.cos(np.arange(120, dtype="f")).reshape(30, 4)
    options = {"batch_size": 8, "shuffle": True, "seed": 0, **options}
    return tfmpload.make_dataset((features, features[:, :1]), **options)


def plain(rate=0.01):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def fit(model, folder, epochs, *callbacks, through=lambda dataset: dataset, **options):
    dataset = data()
    callbacks = [*callbacks, CheckpointCallback(folder, dataset)]
    model.fit(
        through(dataset), epochs=epochs, verbose=0, shuffle=False, callbacks=callbacks, **options
    )
    return model


def stop_after(steps):
    class Stop(Stateless):
        def on_train_batch_end(self, batch, logs=None):
            self.seen = getattr(self, "seen", 0) + 1
            self.model.stop_training = self.seen == steps

    return Stop()
