# @package _global_
# ResNet-18 paced at 24 samples/s on 4 emulated hosts with 400 Mbit/s links.
experiment:
  name: crossing
  quick:
    - -- crossing model=resnet18 speed=24 mbit=400 loop_steps=12
  full:
    - repeats=3 -- crossing model=resnet18 speed=24 mbit=400 loop_steps=30
