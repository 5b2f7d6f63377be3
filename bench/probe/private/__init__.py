"""The one place for torch's private names, with a module for each area of torch.

Any release of torch may rename these, so each has a test in tests/unit/probe/private/ of what we rely on.
They are read without a default wherever torch allows it, so that a rename raises. A constant in capitals
names a function to wrap, by its owner and its name. The package imports nothing of bench, and no more of
torch than `import torch` does.
"""
