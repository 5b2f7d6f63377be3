# @package _global_
# compare on consecutive launches of one config: the share of comparisons with a false alarm.
experiment:
  name: alarms
  quick:
    - -- false_alarms launches=40
  full:
    - repeats=6 -- false_alarms launches=40
