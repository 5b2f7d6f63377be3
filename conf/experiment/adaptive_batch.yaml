# @package _global_
# What gradient statistics cost (petuum/adaptdl#120), and what an adaptive batch gains.
defaults:
  - override /dataset: cifar10
batch_size: 64
lr: 0.002
optimizer:
  momentum: 0.9
  nesterov: true
  weight_decay: 1e-4
experiment:
  name: adaptive_batch
  quick:
    - label=DDP model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7
    - label='AdaptDL 0.2.11' statistics=adaptdl model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7
    - label='our statistics' statistics=always model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7
    - label='a loader process' loader_workers=1 pin_memory=true model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7
    - adaptive_batch=false,true seed=1,2 epochs=2 test_every=0.2 dataset.test_samples=1000
  medium:
    - label=DDP model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7 repeats=3
    - label='AdaptDL 0.2.11' statistics=adaptdl model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7 repeats=3
    - label='our statistics' statistics=always model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7 repeats=3
    - label='a loader process' loader_workers=1 pin_memory=true model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=7 repeats=3
    - seed=1,2,3 adaptive_batch=false,true epochs=4 test_every=0.2 dataset.test_samples=2000
    - seed=1,2,3 link=100mbit,50mbit,25mbit,10mbit adaptive_batch=false,true launcher=emulated
      epochs=4 test_every=0.2 dataset.test_samples=2000
  full:
    - label=DDP model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=200 repeats=6
    - label='AdaptDL 0.2.11' statistics=adaptdl model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=200 repeats=6
    - label='our statistics' statistics=always model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=200 repeats=6
    - label='a loader process' loader_workers=1 pin_memory=true model=vgg16 nodes=1 check=none dataset.test_samples=0 steps=200 repeats=6
    - adaptive_batch=false,true seed=1,2,3 model=vgg16 nodes=1 epochs=20 test_every=0.5
