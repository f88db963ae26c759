"""Adapters: a loader's batches for tf.data and for Keras."""
