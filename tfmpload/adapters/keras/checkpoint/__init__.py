"""`CheckpointCallback`: what it saves, where, and how `fit` goes on from there."""
