# @package _global_
# reduction=exact: one set of weights at every world size, and its cost.
batch_size: 8
experiment:
  name: exact
  quick:
    - reduction=exact backend=serial,allreduce,ddp,byteps nodes=1,2,3,4,7 global_batch=96 steps=60
    - reduction=native backend=ddp nodes=1,2,3,4,7 global_batch=96 steps=60
    - reduction=exact backend=serial,allreduce,ddp,byteps nodes=3
      model=resnet18 global_batch=32 steps=6 dataset.test_samples=200
    - reduction=exact,native backend=ddp nodes=2
      model=resnet18 global_batch=32 steps=6 dataset.test_samples=200
  full:
    - reduction=exact backend=serial,allreduce,ddp,byteps nodes=1,2,3,4,7 global_batch=96 steps=150
    - reduction=native backend=ddp,byteps nodes=1,2,3,4,7 global_batch=96 steps=150
    - reduction=exact backend=serial,allreduce,ddp,byteps nodes=1,2,3,4,7
      model=resnet18 global_batch=56 steps=6 lr=0.01
    - reduction=native backend=ddp nodes=1,2,3,4,7 model=resnet18 global_batch=56 steps=6 lr=0.01
