# @package _global_
# Memory and disk, with check=auto.
experiment:
  name: growth
  quick:
    - -- more_steps backend=ddp steps=400
  full:
    - -- more_steps backend=ddp steps=400
    - -- more_steps backend=byteps steps=400
    - -- more_ranks
    - -- every_step_replayed
