# @package _global_
# bench.watch around a plain DDP loop: convnet on two ranks.
experiment:
  name: watching
  quick:
    - repeats=3 -- watched_loop
  full:
    - repeats=24 -- watched_loop
