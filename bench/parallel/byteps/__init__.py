"""BytePS: the real library, in which workers push gradients to servers that sum them, and pull the sums.

- source.py names the releases and our patches, and builder.py builds them by the rules in toolchain.py.
- runtime.py describes a job's scheduler, servers and variables.
- transport.py joins that job as a worker, and drives the push-pull by hand for `backend=byteps`.
- wrappers.py has BytePS's own two backends.
"""
