# @package _global_
# The memory and disk of check, for ten times the steps.
experiment:
  name: long_check
  quick:
    - -- longer_check script=resnet18.py steps=5
  full:
    - -- longer_check script=distilgpt2.py steps=30 network=true
