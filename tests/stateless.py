"""For a test's callback that counts within one call of `fit`."""

import keras


class Stateless(keras.callbacks.Callback):
    """A checkpoint saves none of its attributes."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass
