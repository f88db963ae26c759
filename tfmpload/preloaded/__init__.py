"""Where `preload` keeps its results, and how it knows that they are still good."""
