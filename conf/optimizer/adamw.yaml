# @package _global_
# Adam with decoupled weight decay.
lr: 0.001
optimizer:
  name: adamw
  weight_decay: 0.01
