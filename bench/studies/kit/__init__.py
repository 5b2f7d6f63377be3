"""The GPU kit tests Lockstep on a machine that has GPUs but no network, within nine minutes.

`build` gathers the wheels that such a machine lacks into gpu-kit/, beside the script `run`. That unpacks them
there and calls `running`, which works through `cases` against the clock and leaves an `archive` to publish.
"""
