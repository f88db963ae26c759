"""Batchers: `Pad`, `Ragged` and `Pack`, which make batches where stacking won't do."""
