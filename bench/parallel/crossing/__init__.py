"""Crossing the barrier between steps: a step's exchange and update go on during the next forward pass."""
