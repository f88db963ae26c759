"""Everything that imports TensorFlow or Keras."""
