# @package _global_
# check=auto over check=none: convnet on two DDP ranks.
experiment:
  name: checking
  quick:
    - -- checks_in_a_command steps=1000
    - repeats=6 -- checks_in_a_step steps=100
  full:
    - repeats=6 -- checks_in_a_command steps=1000
    - repeats=30 -- checks_in_a_step steps=100
