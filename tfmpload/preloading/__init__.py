"""`preload`: its fingerprint, its records and their file."""
