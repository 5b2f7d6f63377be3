# @package _global_
# 16 MB from 4 workers, with 4 server hosts, on emulated 200 Mbit/s links.
defaults:
  - override /model: payload
model:
  mb: 16
dataset:
  test_samples: 0
device: cpu
launcher: emulated
link: 200mbit
nodes: 4
servers: 4
steps: 7
experiment:
  name: wire
  quick:
    - backend=byteps,allreduce,byteps_optimizer
  full:
    - backend=byteps,allreduce,byteps_optimizer repeats=3
