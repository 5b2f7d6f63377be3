# @package _global_
# ResNet-18, really computed, on 2 emulated hosts whose link takes as long as the compute.
experiment:
  name: computing
  quick:
    - -- computing model=resnet18 batch_size=128 loop_steps=14
  full:
    - repeats=3 -- computing model=resnet18 batch_size=128 loop_steps=30
