# @package _global_
# Weak and strong scaling efficiency, on emulated links with paced compute.
launcher: emulated
paced: true
repeats: 3
backend:
  colocate: true
  bucket_mb: 4  # DDP gets the same overlap as the tuned backends
experiment:
  name: scaling
  # convnet's 87 kB take about as long on this link as its paced forward and backward passes.
  quick:
    - backend=serial nodes=1 global_batch=null,128 link=20mbit paced_speed=640 steps=9
    - backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp nodes=4
      link=20mbit paced_speed=640 steps=9
    - backend=ddp,byteps nodes=2,8 link=20mbit paced_speed=640 steps=9
    - backend=ddp,byteps nodes=2 nproc_per_node=2 global_batch=null,128 link=20mbit paced_speed=640 steps=9
    - backend=ddp,byteps nodes=2,4 global_batch=128 link=20mbit paced_speed=640 steps=9
  medium:
    - backend=serial nodes=1 global_batch=null,128 link=20mbit paced_speed=640 steps=9
    - backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp nodes=4
      link=20mbit paced_speed=640 steps=9
    - backend=ddp,byteps nodes=2,8 link=20mbit paced_speed=640 steps=9
    - backend=ddp,byteps nodes=2,4 global_batch=128 link=20mbit paced_speed=640 steps=9
    - backend=serial nodes=1 model=resnet18 link=400mbit paced_speed=24 steps=7
    - backend=allreduce,bucketed,ddp,ddp_fp16,byteps nodes=4 model=resnet18 link=400mbit paced_speed=24 steps=7
  full:
    - backend=serial nodes=1 global_batch=null,256 model=resnet18 link=400mbit paced_speed=16 steps=9 repeats=6
    - backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp nodes=2,4,8
      global_batch=null,256 model=resnet18 link=400mbit paced_speed=16 steps=9 repeats=6
    - backend=allreduce,bucketed,ddp,ddp_fp16,ddp_powersgd,byteps,byteps_optimizer,byteps_ddp nodes=2
      nproc_per_node=2,4 global_batch=null,256 model=resnet18 link=400mbit paced_speed=16 steps=9 repeats=6
