"""BytePS: the real library, in which workers push gradients to servers that sum them, and pull the sums.

- source.py fetches and patches a release, and builder.py builds it once, by the rules in toolchain.py.
- runtime.py describes a job's scheduler, servers and variables, and session.py joins that job as a worker.
- transport.py is `backend=byteps`, which drives the push-pull by hand. wrappers.py has BytePS's own two.
"""
