"""The `tf.data.Dataset` over a loader."""
