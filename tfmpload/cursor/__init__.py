"""The cursor: where the consumer is, and that position as a status."""
