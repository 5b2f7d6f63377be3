"""How Lockstep sees into somebody else's training loop."""
