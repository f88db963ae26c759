"""Finds what the user's code reaches, and seeds the random generators among that."""
