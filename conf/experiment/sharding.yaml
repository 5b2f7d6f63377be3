# @package _global_
# Memory, bytes sent and speed under DDP, ZeRO, FSDP and DeepSpeed.
defaults:
  - override /optimizer: adamw
nodes: 4
experiment:
  name: sharding
  quick:
    - backend=ddp,zero,fsdp model=transformer dataset=text batch_size=4 steps=5
    - backend=fsdp backend.shard=2 model=transformer dataset=text batch_size=4 steps=5
    - backend=ddp,zero,fsdp model=transformer dataset=text launcher=emulated link=100mbit paced=true paced_speed=80 steps=8
  medium:
    - backend=ddp,zero,fsdp model=resnet18 batch_size=8 steps=4
    - backend=fsdp backend.shard=2 model=resnet18 batch_size=8 steps=4
    - backend=deepspeed backend.stage=1,2,3 model=resnet18 batch_size=8 steps=4
    - backend=ddp,zero,fsdp model=transformer dataset=text batch_size=4 steps=4
    - backend=fsdp backend.shard=2 model=transformer dataset=text batch_size=4 steps=4
    - backend=deepspeed backend.stage=1,2,3 model=transformer dataset=text batch_size=4 steps=4
    # The transformer's 3.3 MB take about as long on this link as its paced forward and backward passes.
    - backend=ddp,zero,fsdp model=transformer dataset=text launcher=emulated link=50mbit paced=true paced_speed=40
      steps=8 repeats=3
    - backend=fsdp backend.shard=2 model=transformer dataset=text launcher=emulated link=50mbit paced=true
      paced_speed=40 steps=8 repeats=3
    - backend=deepspeed backend.stage=1,2,3 model=transformer dataset=text launcher=emulated link=50mbit paced=true
      paced_speed=40 steps=8 repeats=3
