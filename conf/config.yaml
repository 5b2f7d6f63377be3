# `schema` is bench/config/schema.py: each key's type, default and meaning.
defaults:
  - schema
  - _self_
  - backend: ddp
  - model: convnet
  - dataset: mnist_sample
  - loss: cross_entropy
  - optimizer: sgd
  - scheduler: null
  - experiment: null
