# @package _global_
# What a run costs a plain script, and how near it comes to the harness on emulated links.
experiment:
  name: own_script
  quick:
    - -- probe model=small ranks=2 loop_steps=100
  full:
    - repeats=6 -- probe model=small ranks=2 loop_steps=400
    - repeats=6 -- probe model=resnet18 ranks=2 loop_steps=30 names=cuda
    - repeats=2 -- beside_the_harness backends=ddp+allreduce+bucketed+byteps+horovod speed=600 loop_steps=10
