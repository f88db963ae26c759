"""Runs any job in order, within bounds, on workers that heal themselves or in the caller."""
