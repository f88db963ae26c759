"""The job of loading batches: its worker side, its parent side, and the read-ahead."""
