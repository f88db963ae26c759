"""What users pass as a source, turned into something with `len()` and `[i]`."""
