"""Checks our own loop, where the plan, the recipe and the exchange are all declared.

`verifier` is a callback of the trainer. On every step its `probe` gathers cheap evidence, in the form of the
hashes and checksums of `digests`. Some steps are also replayed, which is to compute them again by plain code
from the run's own weights: `gradient` replays the passes, `exchange` forms the mean again, and `update`
repeats the optimizer's step. `traffic` counts the bytes that the backend sends.

The checks know no fault, and of a backend only the `Engine` protocol and the declared `Reduction`.
"""
