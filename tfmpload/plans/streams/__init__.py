"""The plan for a `Stream` or a `Mix`, and the reading of their parts."""
