"""Crossing the barrier between steps: a step's exchange and update go on during the next forward pass.

Whatever reads a gradient, a weight or the optimizer's state first waits for it. So the result does not
depend on what the loop does, and only the speed does.

- late_updates.py puts off the work on each bucket until something needs its result.
- guards.py notices that moment, and aside.py gives the work a thread that is free of the reader's settings.
- obstacles.py finds the reads that no guard would notice, for which the barrier stays.
- promises.py lets torch clip and clear gradients that have not arrived, and norms.py measures those.
- order.py works out in which order to send the buckets, from the timings that planning.py takes.
"""
