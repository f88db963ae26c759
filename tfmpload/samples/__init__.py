"""What a source and a sample are, and how samples become arrays."""
