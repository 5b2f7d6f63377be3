# @package _global_
# Healthy local runs of 189 steps, alone and beside a busy process: those that name a cause.
experiment:
  name: diagnoses
  quick:
    - -- healthy_runs steps=189
    - repeats=2 -- slow_rank
  full:
    - repeats=6 -- healthy_runs steps=189
    - repeats=12 -- slow_rank
