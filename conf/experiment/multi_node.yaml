# @package _global_
# More GPUs, slower training (k2-fsa/icefall#63), on emulated hosts.
defaults:
  - override /model: payload
  - override /dataset: synthetic
dataset:
  samples: 100000
  shape: [1, 4, 4]
launcher: emulated
link: 1gbit
paced: true
nproc_per_node: [4, 3]
steps: 8
backend:
  bucket_mb: 0.25  # less than a layer, so that each leaves at once
experiment:
  name: multi_node
  # A third of the reported 0.75 s a batch, and a third of the bytes.
  quick:
    - label='one node' nodes=1 nproc_per_node=3,4 model.mb=4 paced_speed=128
    - label='two nodes' link=1gbit,400mbit,200mbit,100mbit,50mbit model.mb=4 paced_speed=128
    - label='two nodes' link=50mbit accumulate=2,4,8 steps=6 model.mb=4 paced_speed=128
    - label='two regions' link=8mbit link_delay=25ms steps=6 model.mb=4 paced_speed=128
    - label='link throttled' link_changes=[{step:12,host:1,link:100mbit}] steps=22 model.mb=4 paced_speed=128
    - label='rank slowed' pace_changes=[{step:12,rank:5,times:2.5}] steps=22 model.mb=4 paced_speed=128
  full:
    - label='one node' nodes=1 nproc_per_node=3,4 model.mb=12 paced_speed=42.67 repeats=3
    - label='two nodes' link=1gbit,400mbit,200mbit,100mbit,50mbit model.mb=12 paced_speed=42.67 repeats=3
    - label='two nodes' link=50mbit accumulate=2,4,8 steps=6 model.mb=12 paced_speed=42.67 repeats=3
    - label='two regions' link=8mbit link_delay=25ms steps=6 model.mb=12 paced_speed=42.67 repeats=3
    - label='link throttled' link_changes=[{step:12,host:1,link:100mbit}] steps=22 model.mb=12 paced_speed=42.67 repeats=3
    - label='rank slowed' pace_changes=[{step:12,rank:5,times:2.5}] steps=22 model.mb=12 paced_speed=42.67 repeats=3
