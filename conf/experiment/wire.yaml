# @package _global_
# 16 MB from 4 workers, with 4 server hosts, on emulated 200 Mbit/s links.
experiment:
  name: wire
  quick:
    - -- wire mb=16 hosts=4
  full:
    - repeats=3 -- wire mb=16 hosts=4
