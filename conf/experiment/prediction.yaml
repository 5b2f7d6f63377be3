# @package _global_
# Calibrate `predict` on up to 4 hosts, and validate it on other models, rates and 6 to 12 hosts.
launcher: emulated
paced: true
steps: 10
experiment:
  name: prediction
  quick:
    # One rank, for the optimizer's time.
    - backend=serial nodes=1 link=100mbit paced_speed=3200
      model=payload,convnet,branchnet,shufflenet_v2_x0_5,squeezenet1_1,mobilenet_v3_small,resnet18
    # To fit on.
    - model=payload model.mb=4 paced_speed=160 link=100mbit nodes=4 backend=allreduce,ddp,byteps,byteps_ddp
      backend.colocate=true
    - model=payload model.mb=4 paced_speed=320 link=100mbit nodes=3 backend=byteps backend.colocate=true servers=4
    - model=payload model.mb=4 paced_speed=320 link=100mbit nodes=2 backend=byteps servers=2
    - model=payload model.mb=1 paced_speed=320 link=100mbit link_delay=4ms nodes=4 backend=allreduce,ddp,byteps
      backend.colocate=true
    - model=convnet paced_speed=640 link=5mbit nodes=4 backend=allreduce,bucketed,byteps backend.colocate=true
    # To validate on.
    - model=branchnet paced_speed=160 link=4mbit nodes=6,12 backend=allreduce,ddp,byteps backend.colocate=true
    - model=shufflenet_v2_x0_5 paced_speed=64 link=30mbit nodes=8 backend=bucketed,ddp,ddp_fp16,byteps
      backend.colocate=true backend.bucket_mb=0.25
    - model=shufflenet_v2_x0_5 paced_speed=128 link=30mbit nodes=6 nproc_per_node=2 backend=ddp,byteps
      backend.colocate=true
    - model=squeezenet1_1 paced_speed=80 link=60mbit nodes=10 backend=allreduce,bucketed,byteps
      backend.colocate=true backend.bucket_mb=1
    - model=squeezenet1_1 paced_speed=160 link=60mbit link_delay=2ms nodes=6 backend=ddp,byteps
      backend.colocate=true accumulate=2
    - model=mobilenet_v3_small paced_speed=80 link=80mbit nodes=6 backend=byteps backend.colocate=true servers=9,12
    - model=mobilenet_v3_small paced_speed=80 link=80mbit nodes=7 backend=ddp,ddp_fp16
    - model=resnet18 paced_speed=24 link=300mbit nodes=6 backend=ddp,bucketed,byteps backend.colocate=true steps=9
    - model=resnet18 paced_speed=12 link=200mbit nodes=5 backend=zero,fsdp,deepspeed steps=6
