# @package _global_
# 8 MB from 2 emulated nodes of 4 ranks, on 100 Mbit/s links.
defaults:
  - override /model: payload
model:
  mb: 8
dataset:
  test_samples: 0
device: cpu
launcher: emulated
link: 100mbit
nodes: 2
nproc_per_node: 4
steps: 7
experiment:
  name: within_nodes
  quick:
    - backend=ddp,bucketed
  full:
    - backend=ddp,bucketed repeats=3
