"""Starts processes, watches them, and writes their record.

`prepare` turns a config into a `RunSpec`, and a `deployment` says where its processes run and meet: on
loopback, on the hosts of `emulation`, or on a `cluster`. `run` then has each rank be a `worker`, and writes
the record. The commands `contract`, `doctor` and `network_test` put the same machinery to other uses.
A user's own script is started by `script`. `check` judges it, and `script_run` makes a run of it.
"""
