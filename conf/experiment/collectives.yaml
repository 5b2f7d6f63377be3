# @package _global_
# The exchange alone, by message size, on emulated links.
defaults:
  - override /model: payload
launcher: emulated
link: 200mbit
nodes: 4
servers: 4
steps: 7
experiment:
  name: collectives
  quick:
    - model.mb=0.001,0.016,0.256,4,16 backend=bucketed,byteps,byteps_optimizer
  medium:
    - model.mb=0.001,0.016,0.256,4,16 backend=bucketed,byteps,byteps_optimizer repeats=3
    - model.mb=256 backend=bucketed,byteps steps=5 repeats=3
  full:
    - model.mb=0.001,0.004,0.016,0.064,0.256,1,4,16,64,256 backend=allreduce,bucketed,ddp,byteps,byteps_optimizer
      repeats=3
