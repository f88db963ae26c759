"""Chunks: a plan's spans on their way through the workers and into shared memory."""
