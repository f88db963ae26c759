"""A status is one envelope around a body for the kind of plan."""
