"""Self-healing workers behind an ordered, bounded buffer, for any kind of job."""
