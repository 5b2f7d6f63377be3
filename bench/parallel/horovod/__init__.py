"""Horovod: the real library, whose ranks agree on the gradients that are ready, fuse them and sum on a ring.

- builder.py builds it from its release and our patches.
- runtime.py gives each rank the variables that `horovodrun` would.
- engine.py joins the job, and holds Horovod's `DistributedOptimizer` to the contract.
"""
