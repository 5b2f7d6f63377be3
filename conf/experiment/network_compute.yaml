# @package _global_
# Two ranks that really compute, each on a core of its own.
experiment:
  name: network_compute
  quick:
    - repeats=2 -- slowed_core
  full:
    - repeats=20 -- slowed_core
