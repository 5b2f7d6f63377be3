# @package _global_
# check on simulated GPUs: how long a small script takes, and a real model beside the same check on the CPU.
experiment:
  name: simulator
  quick:
    - -- small_check script=spawned_on_cuda.py
    - -- simulated_over_cpu script=resnet18.py steps=4
  full:
    - repeats=3 -- small_check script=spawned_on_cuda.py
    - repeats=3 -- small_check script=lightning_gpus.py
    - repeats=3 -- simulated_over_cpu script=resnet18.py steps=12
    - repeats=2 -- simulated_over_cpu script=distilgpt2.py steps=10
