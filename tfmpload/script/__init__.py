"""Makes code do in a worker what it does in the script: its draws, settings and messages."""
