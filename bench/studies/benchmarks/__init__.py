"""The benchmarks: studies that measure Lockstep itself, on the CPU. Run nothing else meanwhile.

- `costs` times the harness and its checks, and `commands` times whole commands.
- `backends` and `traffic` set the tuned backends against DDP and against the wire.
- `diagnoses` and `networks` count how often Lockstep blames the right thing.
- `bare` and `stopped` are the baselines, which run without Lockstep's loop or hooks.
- `launching` starts what they all measure.

A public generator in these modules is a part: conf/experiment/ calls it by name, with its number of rounds.
"""
