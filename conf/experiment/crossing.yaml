# @package _global_
# bucketed and byteps over the faster of DDP and Horovod on emulated links, and their memory over DDP's.
experiment:
  name: crossing
  quick:
    - -- crossing model=resnet18 speed=24 mbit=400 loop_steps=8
  full:
    - repeats=3 -- small_gradient hosts=8 loop_steps=20
    - repeats=3 -- slow_links hosts=8 loop_steps=10
    - repeats=3 -- crossing model=resnet18 speed=24 mbit=400 loop_steps=8
    - repeats=3 -- with_clipping model=resnet18 speed=24 mbit=400 loop_steps=8
    - repeats=3 -- with_delay model=resnet18 speed=24 mbit=400 loop_steps=8
    - -- peak_memory model=resnet18 dataset=mnist_sample mbit=400
    - -- peak_memory model=transformer dataset=text mbit=50
