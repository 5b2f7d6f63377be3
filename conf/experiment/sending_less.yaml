# @package _global_
# Methods that send less, by their time to accuracy on emulated links. None is tuned: all share one recipe.
defaults:
  - override /dataset: mnist
nodes: 4
batch_size: 25
lr: 0.1
launcher: emulated
paced: true
# So slow that two cores keep up, and a method's own arithmetic therefore counts in full.
paced_speed: 500
time_scale: 1
backend:
  period: 20
experiment:
  name: sending_less
  quick:
    - backend=ddp,topk,local_sgd seed=1,2,3 link=5mbit,200mbit
      steps=200 target_accuracy=0.85 test_every=0.0333 dataset.test_samples=1000
  # An epoch has 600 steps, so every reading follows an average.
  full:
    - backend=ddp,ddp_fp16,ddp_powersgd,topk,local_sgd seed=range(1,6) link=2mbit,20mbit,200mbit
      epochs=2 target_accuracy=0.965 test_every=0.1 repeats=3
    - backend=local_sgd backend.outer_lr=0.7 backend.outer_momentum=0.9 seed=range(1,6) link=2mbit,20mbit,200mbit
      epochs=2 target_accuracy=0.965 test_every=0.1 repeats=3
