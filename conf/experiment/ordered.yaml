# @package _global_
# Sums in rank order: serial's weights in every bit, on 3, 5 and 2x2 ranks.
batch_size: 8
global_batch: 120
steps: 20
dataset:
  test_samples: 0
experiment:
  name: ordered
  quick:
    - backend=serial,bucketed,byteps,ddp nodes=3
    - backend=ddp reduction=ordered nodes=3
  full:
    - backend=serial,bucketed,byteps,ddp nodes=3,5
    - backend=serial,bucketed,byteps,ddp nodes=2 nproc_per_node=2
    - backend=allreduce,ddp,zero,fsdp reduction=ordered nodes=3,5
    - backend=allreduce,ddp,zero,fsdp reduction=ordered nodes=2 nproc_per_node=2
    - backend=serial,bucketed,byteps,ddp nodes=3 model=resnet18 global_batch=24 steps=6
    - backend=ddp reduction=ordered nodes=3 model=resnet18 global_batch=24 steps=6
