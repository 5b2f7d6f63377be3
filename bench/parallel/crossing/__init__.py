"""Crossing the barrier between steps: a step's exchange and update go on during the next forward pass.

- late_updates.py is the engine that does it, by updating each bucket when a layer first needs it.
- guards.py stops a forward pass at that moment.
- order.py works out in which order to send the buckets, and how much time crossing would save.
"""
