# @package _global_
# A run with its default checks over a bare script, on two ranks on loopback.
# Many short launches, because a shared machine's speed drifts within seconds.
experiment:
  name: overhead
  quick:
    - repeats=6 -- step_over_bare backend=ddp model=convnet steps=100
    - repeats=6 -- step_over_bare backend=fsdp model=convnet steps=100
    - -- memory_over_bare model=convnet steps=100
  full:
    - repeats=20 -- step_over_bare backend=ddp model=convnet steps=100
    - repeats=16 -- step_over_bare backend=ddp model=transformer steps=20
    - repeats=8 -- step_over_bare backend=ddp model=resnet18 steps=14
    - repeats=20 -- step_over_bare backend=fsdp model=convnet steps=100
    - repeats=16 -- step_over_bare backend=fsdp model=transformer steps=20
    - repeats=8 -- step_over_bare backend=fsdp model=resnet18 steps=14
    - -- memory_over_bare model=convnet steps=100
    - -- memory_over_bare model=resnet18 steps=14
