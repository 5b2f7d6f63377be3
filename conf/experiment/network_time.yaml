# @package _global_
# `network` as a user starts it, on emulated 200 Mbit/s links.
experiment:
  name: network_time
  quick:
    - -- network most_hosts=8
  full:
    - repeats=3 -- network most_hosts=16
