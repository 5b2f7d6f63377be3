"""BytePS: the real library, in which workers push gradients to servers that sum them, and pull the sums.

- source.py names the releases and our patches, and builder.py builds them by the rules in toolchain.py.
- runtime.py describes a job's scheduler, servers and variables.
- transport.py is `backend=byteps`. Its worker (worker.py) pushes the pieces that pieces.py cuts.
- serving.py gives a user's script its services, which keeper.py runs. lookout.py and notices.py make a lost
  rank an error there.
- wrappers.py has BytePS's own two backends.
"""
