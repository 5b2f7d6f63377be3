"""The rules. Each is a function from all ranks' evidence of one step to observations.

A rule that remembers earlier steps is an object. The modules go by the evidence that they need:

- `replicas`: any loop's, since they only hold the ranks against each other;
- `run` and `checksums`: our own loop's, whose plan and exchange are declared;
- `scale`: a watched script's, which may mean to rescale its gradient;
- `twin`, `loaders` and `coverage`: a checked script's, with its twin and its loaders' epochs.
"""
