# @package _global_
# Step time over DDP's at its best bucket size, two ranks on loopback.
# convnet fills one bucket of any size.
experiment:
  name: loopback
  quick:
    - repeats=6 -- loopback model=convnet steps=100 bucket_sizes=1
  full:
    - repeats=15 -- loopback model=convnet steps=100 bucket_sizes=1
    - repeats=6 -- loopback model=resnet18 steps=14 bucket_sizes=2
