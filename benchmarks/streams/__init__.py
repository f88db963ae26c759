"""Streams beside other loaders. Run it as `python -m benchmarks streams`."""
