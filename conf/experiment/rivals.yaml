# @package _global_
# The scaling study's cells for bucketed, and some for byteps, side by side with DDP and Horovod.
#
# The paces, links and bucket sizes are those of scaling.yaml. Each cell is launched once.
launcher: emulated
paced: true
steps: 8
backend:
  colocate: true
experiment:
  name: rivals
  quick:
    - backend=serial nodes=1 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2,4,8 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154
  medium:
    - backend=serial nodes=1 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2,4,8 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154
    - backend=serial nodes=1 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=bucketed,byteps nodes=2,4 model=resnet18 link=400mbit paced_speed=24
    - backend=serial nodes=1 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=ddp nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=0.25
    - backend=horovod nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5
  full:
    - backend=serial nodes=1 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2,4,8 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2 nproc_per_node=2,4 model=convnet link=5mbit paced_speed=154
    - backend=serial nodes=1 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=ddp nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=0.01
    - backend=horovod nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154 backend.bucket_mb=128
    - backend=bucketed nodes=2,4,8 global_batch=256 model=convnet link=5mbit paced_speed=154
    - backend=serial nodes=1 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=bucketed,byteps nodes=2,4 model=resnet18 link=400mbit paced_speed=24
    - backend=ddp nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=horovod nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24 backend.bucket_mb=4
    - backend=bucketed nodes=2 nproc_per_node=2,4 model=resnet18 link=400mbit paced_speed=24
    - backend=serial nodes=1 model=resnet18 link=200mbit paced_speed=12
    - backend=ddp nodes=8 model=resnet18 link=200mbit paced_speed=12 backend.bucket_mb=4
    - backend=horovod nodes=8 model=resnet18 link=200mbit paced_speed=12 backend.bucket_mb=4
    - backend=bucketed nodes=8 model=resnet18 link=200mbit paced_speed=12
    - backend=serial nodes=1 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=ddp nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=0.25
    - backend=horovod nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5 backend.bucket_mb=128
    - backend=bucketed,byteps nodes=2,4 model=transformer dataset=text link=50mbit paced_speed=58.5
    - backend=serial nodes=1 model=transformer dataset=text link=20mbit paced_speed=23.4
    - backend=ddp nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4 backend.bucket_mb=0.25
    - backend=horovod nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4 backend.bucket_mb=128
    - backend=bucketed nodes=8 model=transformer dataset=text link=20mbit paced_speed=23.4
    - backend=serial nodes=1 model=resnet50 link=400mbit paced_speed=14.7
    - backend=ddp,horovod nodes=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=bucketed nodes=2,4 model=resnet50 link=400mbit paced_speed=14.7
    - backend=ddp,horovod nodes=2 nproc_per_node=2,4 model=resnet50 link=400mbit paced_speed=14.7 backend.bucket_mb=4
    - backend=bucketed nodes=2 nproc_per_node=2,4 model=resnet50 link=400mbit paced_speed=14.7
    - backend=serial nodes=1 model=resnet50 link=200mbit paced_speed=7.35
    - backend=ddp,horovod nodes=8 model=resnet50 link=200mbit paced_speed=7.35 backend.bucket_mb=4
    - backend=bucketed nodes=8 model=resnet50 link=200mbit paced_speed=7.35
