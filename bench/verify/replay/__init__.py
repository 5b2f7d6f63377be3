"""A step, computed again by plain code from the run's own weights."""
