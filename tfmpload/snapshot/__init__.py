"""The snapshot: carries the script's code and values to the workers, and their messages back."""
