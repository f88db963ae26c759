"""Plans: which samples the batch at each position has."""
