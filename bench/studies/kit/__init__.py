"""The GPU kit tests Lockstep on a machine that has GPUs but no network, within nine minutes.

- `build` gathers the wheels that such a machine lacks into gpu-kit/, beside the script `run`.
- `run` unpacks them there and calls `running`, which works through `cases` against the clock.
- `costs` is the one case that is no ordinary command.
- `archive` packs what the cases leave, and later unpacks it into results/, where it is a study like any.
"""
