"""How Lockstep sees into a training loop that somebody else wrote. It knows nothing of verdicts.

Begin with `hooks`: `bench.watch` and both sides of `check` subclass its `Listener`. `models`, `shards`,
`loaders`, `generators`, `frames` and `parallelized` read what a listener hears of. The other modules serve a
script that Lockstep has launched, in whose processes `inject` starts the listener.
"""
