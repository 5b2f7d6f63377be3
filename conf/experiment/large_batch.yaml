# @package _global_
# Scaling the rate for a large batch: linear, AdaScale and LENA (WWW 2022).
defaults:
  - override /backend: allreduce
  - override /dataset: cifar10
epochs: 10
decay: exponential
drop_last: true
test_every: 1
optimizer:
  momentum: 0.9
  weight_decay: 5e-4
experiment:
  name: large_batch
  # Below the full size: convnet on a subset, at a lower rate, since it has no batch norm.
  quick:
    - lr_scaling=linear,adascale,lena warmup=none,fixed,adaptive accumulate=2,32 seed=1,2
      batch_size=16 lr=0.03 epochs=5 dataset.samples=4096 dataset.test_samples=500
    - lr_scaling=none accumulate=2,32 seed=1,2
      batch_size=16 lr=0.03 epochs=5 dataset.samples=4096 dataset.test_samples=500
  medium:
    - lr_scaling=linear,adascale,lena warmup=none,fixed,adaptive accumulate=2,32 seed=1,2,3
      batch_size=16 lr=0.03 dataset.samples=6144 dataset.test_samples=1000
    # The arms that a claim compares have twenty seeds.
    - lr_scaling=none accumulate=2,32 seed=range(1,21)
      batch_size=16 lr=0.03 dataset.samples=6144 dataset.test_samples=1000
    - lr_scaling=linear,adascale warmup=none accumulate=32 seed=range(4,21)
      batch_size=16 lr=0.03 dataset.samples=6144 dataset.test_samples=1000
    - lr_scaling=lena warmup=adaptive accumulate=32 seed=range(4,21)
      batch_size=16 lr=0.03 dataset.samples=6144 dataset.test_samples=1000
    - model=resnet18,resnet50 lr_scaling=lena warmup=adaptive accumulate=2 seed=1
      batch_size=32 lr=0.01 epochs=1 dataset.samples=1024 dataset.test_samples=200
  full:
    - model=resnet18,resnet50 lr_scaling=linear,adascale,lena warmup=none,fixed,adaptive accumulate=2,16
      seed=1,2,3 batch_size=128 lr=0.1
    - model=resnet18,resnet50 lr_scaling=none accumulate=2,16 seed=1,2,3 batch_size=128 lr=0.1
