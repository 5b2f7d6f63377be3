"""Starts processes, watches them, and writes their record.

A run goes through these modules, in this order:

- `prepare` turns a config into a `RunSpec` (`spec`), with help from `placement`, `pacing` and `barrier`.
- `deployment` says which processes the run has and where they meet: on loopback, on the hosts of
  `emulation`, or on the members of a `cluster`.
- `run` takes a `folder`, trains, and writes the record that `recording` composes.
- `processes` forks the workers, `log` masks their output, and `supervision` names the one that goes wrong.
- `worker` is what each rank does, with the `callbacks` that the launcher adds to the trainer's.

The commands `contract`, `doctor` and `network_test` put the same machinery to other uses. A user's own script
is started by `script`, and `check` judges it.
"""

LOOPBACK = "127.0.0.1"
