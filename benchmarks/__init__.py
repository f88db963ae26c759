"""Samples a second, delivered as tf.data tensors, for tfmpload and its peers."""
