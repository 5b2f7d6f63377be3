# @package _global_
# BytePS's loss does not match all-reduce's (bytedance/byteps#356).
defaults:
  - override /dataset: mnist
nodes: 4
dataset:
  samples: 15000
# As in the report, every rank has one seed and reads the same images in order.
sampler: in_order
same_masks: true
expect: [duplicate_samples, shared_randomness]
experiment:
  name: byteps_loss_curve
  quick:
    - label='DDP and by hand' epochs=4 fault=double_reduce
    - label='BytePS 0.2.5.post1' epochs=4 backend=byteps_ddp backend.release=0.2.5.post1
    - label='BytePS 0.2.5.post15' epochs=4 backend=byteps_ddp
    - label='no exchange' epochs=4 fault=skip_reduce
  medium:
    - label='DDP and by hand' epochs=8 fault=double_reduce
    - label='BytePS 0.2.5.post1' epochs=8 backend=byteps_ddp backend.release=0.2.5.post1
    - label='BytePS 0.2.5.post15' epochs=8 backend=byteps_ddp
    - label='no exchange' epochs=8 fault=skip_reduce
  full:
    - label='DDP and by hand' epochs=30 fault=double_reduce
    - label='BytePS 0.2.5.post1' epochs=30 backend=byteps_ddp backend.release=0.2.5.post1
    - label='BytePS 0.2.5.post15' epochs=30 backend=byteps_ddp
    - label='no exchange' epochs=30 fault=skip_reduce
