"""What the trainer decides while it runs: the order of an epoch, and values for `load`."""
