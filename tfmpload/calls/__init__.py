"""One call of a function for each item, on the workers: what `Pool` and `preload` run on."""
