"""The benchmarks are studies that measure Lockstep itself, on the CPU. Run nothing else meanwhile.

`costs`, `backends` with `crossing`, and `diagnoses` each hold those of one page in docs/measurements/. A
public generator in them is a part: conf/experiment/ calls it by name, with its number of rounds. `launching`
starts what they measure, and `contest` sets a backend against its rivals. `bare`, `plain` and `stopped` are
scripts that run without Lockstep's loop or hooks.
"""
