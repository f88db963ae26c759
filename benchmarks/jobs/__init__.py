"""Whole jobs as users write them. Run it as `python -m benchmarks jobs`."""
