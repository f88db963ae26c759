"""One sample: its random draws, its spec, and how it becomes a row of a batch."""
