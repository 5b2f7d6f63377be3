# @package _global_
# Stochastic gradient descent.
lr: 0.05
optimizer:
  name: sgd
