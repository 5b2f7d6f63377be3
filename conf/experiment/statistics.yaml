# @package _global_
# VGG-16 at batch 64: a step's time over the same step's outside the statistics.
experiment:
  name: statistics
  quick:
    - -- gradient_statistics
  full:
    - repeats=3 -- gradient_statistics
