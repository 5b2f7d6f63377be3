# @package _global_
# 8 MB from 2 emulated nodes of 4 ranks, on 100 Mbit/s links.
experiment:
  name: within_nodes
  quick:
    - -- within_nodes mb=8 ranks=4
  full:
    - repeats=3 -- within_nodes mb=8 ranks=4
