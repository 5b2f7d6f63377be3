# @package _global_
# Your own, from optimizer.factory.
lr: null
optimizer:
  name: custom
