# @package _global_
# python -m bench predict, for ResNet-50.
experiment:
  name: predicting
  quick:
    - -- predict
  full:
    - repeats=6 -- predict
