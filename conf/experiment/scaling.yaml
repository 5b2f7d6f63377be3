# @package _global_
# Weak and strong scaling efficiency, on emulated links with paced compute.
#
# Each pace and link are those of a real GPU and network, slowed down alike: see docs/measurements/backends.md.
# Where two cores could not keep that pace, both are slowed down further.
# DDP, and what is built on it, gets buckets small enough to overlap the backward pass.
# Horovod gets the fastest of the fusion sizes that were tried. ResNet-50 takes that of ResNet-18.
launcher: emulated
paced: true
repeats: 3
steps: 8
backend:
  colocate: true
experiment:
  name: scaling
  quick:
    - backend=serial nodes=1 global_batch=null,128 link=20mbit paced_speed=640
    - backend=allreduce,bucketed,byteps,byteps_optimizer,byteps_ddp,ddp_powersgd nodes=4 link=20mbit paced_speed=640
    - backend=ddp_fp16 nodes=4 link=20mbit paced_speed=640 backend.bucket_mb=0.01
    - backend=ddp nodes=2,4,8 link=20mbit paced_speed=640 backend.bucket_mb=0.01
    - backend=horovod nodes=4 link=20mbit paced_speed=640 backend.bucket_mb=128
    - backend=byteps nodes=2,8 link=20mbit paced_speed=640
    - backend=ddp nodes=2 nproc_per_node=2 global_batch=null,128 link=20mbit paced_speed=640 backend.bucket_mb=0.01
    - backend=byteps nodes=2 nproc_per_node=2 global_batch=null,128 link=20mbit paced_speed=640
    - backend=ddp nodes=2,4 global_batch=128 link=20mbit paced_speed=640 backend.bucket_mb=0.01
    - backend=byteps nodes=2,4 global_batch=128 link=20mbit paced_speed=640
  medium:
    - backend=serial nodes=1 model=convnet link=5mbit paced_speed=154
    - backend=allreduce,bucketed,byteps nodes=2,4,8 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=allreduce,bucketed,byteps nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=serial nodes=1 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=allreduce,bucketed,byteps nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=serial nodes=1 model=resnet18 link=400mbit paced_speed=24
    - backend=allreduce,bucketed,byteps nodes=4 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp,ddp_fp16 nodes=4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=byteps nodes=4 servers=8 model=resnet18 link=400mbit paced_speed=24
  full:
    - backend=serial nodes=1 model=convnet link=5mbit paced_speed=154
    - backend=allreduce,bucketed,byteps nodes=2,4,8 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=allreduce,bucketed,byteps nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=serial nodes=1 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=allreduce,bucketed,byteps nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=serial nodes=1 model=resnet18 link=400mbit paced_speed=24
    - backend=allreduce,bucketed,byteps nodes=2,4 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=allreduce,bucketed,byteps nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=serial nodes=1 model=resnet18 link=200mbit paced_speed=12
    - backend=allreduce,bucketed nodes=8 model=resnet18 link=200mbit paced_speed=12
    - backend=byteps nodes=8 model=resnet18 link=100mbit paced_speed=6
    - backend=ddp nodes=8 model=resnet18 link=200mbit paced_speed=12 backend.bucket_mb=4
    - backend=horovod nodes=8 model=resnet18 link=200mbit paced_speed=12 backend.bucket_mb=4
    - backend=ddp_fp16,zero,deepspeed nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=fsdp nodes=2,4 model=resnet18 link=200mbit paced_speed=12
    - backend=byteps nodes=2 servers=4 model=resnet18 link=400mbit paced_speed=24
    - backend=byteps nodes=4 servers=8 model=resnet18 link=400mbit paced_speed=24
    - backend=serial nodes=1 model=resnet50 link=400mbit paced_speed=14.7
    - backend=allreduce,bucketed nodes=2,4 model=resnet50 link=400mbit paced_speed=14.7
    - backend=byteps nodes=2 model=resnet50 link=400mbit paced_speed=14.7
    - backend=byteps nodes=4 model=resnet50 link=200mbit paced_speed=7.35
    - backend=ddp nodes=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=horovod nodes=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=allreduce,bucketed,byteps nodes=2 nproc_per_node=2,4 model=resnet50 link=400mbit paced_speed=14.7
    - backend=ddp nodes=2 nproc_per_node=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=horovod nodes=2 nproc_per_node=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=serial nodes=1 model=resnet50 link=200mbit paced_speed=7.35
    - backend=allreduce,bucketed nodes=8 model=resnet50 link=200mbit paced_speed=7.35
    - backend=byteps nodes=8 model=resnet50 link=100mbit paced_speed=3.675
    - backend=ddp nodes=8 model=resnet50 link=200mbit paced_speed=7.35 backend.bucket_mb=4
    - backend=horovod nodes=8 model=resnet50 link=200mbit paced_speed=7.35 backend.bucket_mb=4
    - backend=serial nodes=1 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=allreduce,bucketed,byteps nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=ddp nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=0.25
    - backend=horovod nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=128
    - backend=serial nodes=1 model=transformer dataset=text link=20mbit paced_speed=23.4
    - backend=allreduce,bucketed,byteps nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4
    - backend=ddp nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4 backend.bucket_mb=0.25
    - backend=horovod nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4 backend.bucket_mb=128
    - backend=ddp_fp16,zero,deepspeed nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=0.25
    - backend=fsdp nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=byteps nodes=2 servers=4 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=byteps nodes=4 servers=8 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=serial nodes=1 model=resnet18 link=100mbit paced_speed=6
    - backend=serial nodes=1 model=resnet50 link=100mbit paced_speed=3.675
