"""`for_keras`, the callbacks, and what follows Keras's loops over a loader's batches."""
