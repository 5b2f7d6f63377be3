# @package _global_
# Emulated clusters of 4 to 8 hosts: those in which `network` names just the faults that are there.
experiment:
  name: network_faults
  quick:
    - -- emulated_defects
  full:
    - repeats=20 -- emulated_defects
