# @package _global_
# reduction=exact over reduction=native, on two DDP ranks.
experiment:
  name: exact_reduction
  quick:
    - repeats=3 -- exact_over_native model=convnet global_batch=96 steps=100
  full:
    - repeats=6 -- exact_over_native model=convnet global_batch=96 steps=100
    - repeats=6 -- exact_over_native model=resnet18 global_batch=56 steps=8
