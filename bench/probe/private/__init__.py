"""The one place for torch's private names, with a module for each area of torch.

Any release of torch may rename these, so each has a test of what we rely on: in tests/unit/probe/private/,
or in tests/integration/probe/ if it takes a process group. They are read without a default wherever torch
allows it, so that a rename raises. A pair in capitals names a function to wrap, by its owner and its name.
The package imports nothing of bench, and at first no more of torch than `import torch` does.
"""
