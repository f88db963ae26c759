"""`Monitor`: its measurements, advice and plot."""
