"""How samples become batches: `prefetch` and `chunk` in the parent, and `job` in a worker."""
